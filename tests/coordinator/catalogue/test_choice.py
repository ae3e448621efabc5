"""The catalogue's data, the names of types, and the rule that chooses one from the planner's answers."""

import re
import tomllib
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.catalogue import entries
from sdnet.catalogue.choice import QuantChooser, ladder_of
from sdnet.catalogue.local_files import safe_name
from sdnet.catalogue.offers import Offer
from sdnet.catalogue.quant_names import quant_in, without_quant
from sdnet.families import families
from sdnet.files.addresses import HubReference
from sdnet.files.listings import Listing, RemoteFile
from sdnet.lookup.models_folder import FILE_KINDS
from sdnet.lookup.pulls import as_if_pulled
from sdnet.planning import Plan, search
from sdnet.text.files import SUFFIXES
from support.invented import device, transformer

SIZES = {"F32": 320, "BF16": 160, "Q8_0": 85, "FP8": 80, "Q6_K": 66, "Q4_K_M": 49, "Q4_0": 45, "IQ4_XS": 42, "Q2_K": 28}


def offer(quant, gated=False):
    name = f"model-{quant}.gguf"
    return Offer(name, (RemoteFile(name, SIZES[quant], "", ""),), Listing("a/b", "", "", gated, (), ""), quant)


def test_every_address_names_its_listing_and_every_family_has_an_entry():
    listings = tomllib.loads((files("sdnet") / "data/catalogue.toml").read_text())["listings"]
    manual = (Path(__file__).parents[3] / "docs/pull.md").read_text()
    for entry in entries():
        assert entry.kind in FILE_KINDS and entry.licence and f"`{entry.name}`" in manual
        for source in (*entry.sources, *(source for part in entry.needs.values() for source in part.sources)):
            assert source.listing in listings and HubReference.parse(source.address)
            assert re.fullmatch(r"([0-9a-f]{64})?", source.sha256)
    for family in (family for family in families() if family.signs and family.__module__.startswith("sdnet.")):
        assert any(entry.family.startswith(family.names[0]) for entry in entries()), family.names


@pytest.mark.parametrize(
    ("name", "quant", "sibling"),
    [
        ("flux-2-klein-4b-Q4_K_M.gguf", "Q4_K_M", "flux-2-klein-4b.safetensors"),
        ("Qwen3-4B-UD-Q4_K_XL.gguf", "UD_Q4_K_XL", "Qwen3-4B-BF16.gguf"),
        ("Qwen3-0.6B-Base.q8_0.gguf", "Q8_0", "Qwen3-0.6B-Base.f16.gguf"),
        ("krea2_turbo_fp8_scaled.safetensors", "FP8_SCALED", "krea2_turbo_nvfp4.safetensors"),
        ("anima-turbo-v1.1-int8convrot.safetensors", "INT8_CONVROT", "anima-turbo-v1.1-IQ4_XS.gguf"),
        ("qwen_3_8b_fp8mixed.safetensors", "FP8_MIXED", "qwen_3_8b.safetensors"),
        ("sd_xl_turbo_1.0_fp16.safetensors", "F16", "sd_xl_turbo_1.0.safetensors"),
        ("elf16-seq4_0.safetensors", "", "elf16-seq4_0.ckpt"),
    ],
)
def test_a_name_gives_its_type_and_its_model(name, quant, sibling):
    assert quant_in(name) == quant and without_quant(name) == without_quant(sibling)
    assert without_quant(name) != without_quant(name.replace(".", "-base.", 1))


@given(st.text(max_size=300) | st.sampled_from(["../../x.gguf", ".hidden.pt", "-rf.ckpt", "NUL.bin", "a:1>.sft"]))
def test_any_name_from_a_host_becomes_one_that_is_listed(name):
    stem, suffix = safe_name(name, False)
    assert re.fullmatch(r"[\w+][\w.+ -]*", stem) and len(stem.encode()) < 200 and suffix in SUFFIXES


def test_the_ladder_has_the_best_of_each_size_that_is_open_and_stays_quantised():
    offers = [offer(quant, gated=quant == "Q6_K") for quant in SIZES]
    assert [each.quant for each in ladder_of(offers)] == ["Q2_K", "Q4_0", "Q4_K_M", "Q8_0", "BF16"]
    assert [each.quant for each in ladder_of([offer("F32", gated=True)])] == ["F32"]


@pytest.mark.parametrize(
    ("card", "processor", "present", "quant", "why"),
    [
        (200, 0, [], "BF16", "fits on card; there is no better type"),
        (70, 0, [], "Q6_K", "Q8_0 (85 B) does not fit without streaming"),
        (70, 200, [], "Q6_K", "would go to processor, and take 60.0 s a picture in place of 2.0 s"),
        (20, 100, [], "Q8_0", "fits on processor"),
        (30, 0, [], "Q2_K", "Q4_0 draws better pictures, but does not fit"),
        (20, 0, [], "Q4_0", "does not fit on card; no type fits"),
        (200, 0, ["Q4_0"], "Q4_0", "it is here already"),
        (70, 200, ["BF16"], "Q6_K", "would go to processor"),
        (20, 0, ["Q8_0"], "Q8_0", "this one is here"),
    ],
)
def test_the_best_type_that_is_neither_streamed_nor_much_slower(card, processor, present, quant, why):
    asked = set()

    def plan(each):
        asked.add(each.quant)
        if card < each.size <= processor:
            return Plan({"unet": ("processor",)}, seconds=60.0)
        return Plan({"unet": ("card",)}, seconds=2.0, streamed=frozenset(["unet"] * (each.size > card)))

    choice = QuantChooser("unet", "denoiser", plan).best(ladder_of([*map(offer, SIZES)]), [*map(offer, present)])
    assert choice.offer.quant == quant and why in choice.why
    assert len(asked) <= 4 + len(present)


def test_devices_are_pooled_for_8_bits_and_not_for_16():
    def plan(each):
        return Plan({"unet": ("phone", "tablet")[: 1 + (each.size > 50)]}, seconds=2.0)

    choice = QuantChooser("unet", "denoiser", plan).best(ladder_of([*map(offer, SIZES)]))
    assert choice.why.startswith("The denoiser in Q8_0 fits on phone and tablet together; BF16")


def test_fast_devices_are_pooled_for_a_pulled_model_that_one_would_stream_as_quickly():
    fast = [device(name, 60, gib=1.95, mbit=4000) for name in ("phone1", "phone2", "phone3")]
    fast = [replace(each, speed=replace(each.speed, load_bytes_per_second=40e9)) for each in fast]
    assert "unet" in search.plan(transformer("klein", "q8_0", side=1024), fast).streamed
    with as_if_pulled():
        pulled = transformer("klein", "q8_0", side=1024)
    pooled = search.plan(pulled, fast)
    assert len(pooled.placement["unet"]) == 3 and not pooled.streamed

    beside_a_processor = search.plan(pulled, [fast[0], device("processor", 1, gib=16)])
    assert beside_a_processor.placement["unet"] == ("phone1",), "a far slower device is no way out of streaming"
