"""Whole pictures from small random transformers, against diffusers' own pipelines."""

import base64
import copy
import io
import json
import shutil
from functools import cache, partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from sdnet import Options, options_from_picture
from sdnet.cli.main import main
from sdnet.context import Events
from sdnet.families.qwen_image import model as qwen_image
from support import small_transformers
from support.gguf_files import rounded
from support.pixels import blotches, psnr
from support.server import Server
from support.small_models import draw, save
from support.small_transformers import FAMILIES, changed, state, write_files
from support.workers import KEY

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # diffusers' own

PROMPT = 'a (lighthouse:1.3) at [dusk] # {"sign": "Café 灯台"} BREAK'
LONG = "blurry, " * 45
WIDTH, HEIGHT, STEPS, SEED, AGREES = 96, 64, 3, 7, 70
REFERENCE_SIDE = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: small_transformers.write_folder(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def small_references(monkeypatch):
    monkeypatch.setattr(qwen_image, "REFERENCE_SIDE", REFERENCE_SIDE)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def generate(pipeline, folder):
    base = {"prompt": PROMPT, "width": WIDTH, "height": HEIGHT, "steps": STEPS, "seed": SEED, "rng": "cpu"}
    base |= {"type": "f32", "place": "desk"}

    def drawn(family, events=None, **changes):
        model = {} if "diffusion_model" in changes else {"model": folder(family)}
        as_the_others = {"cfg_scale": 1, "prompt_syntax": "plain"} if family == "anima" else {}
        return pipeline.generate(Options(**base | model | as_the_others | changes), events)

    return drawn


@pytest.fixture(scope="module")
def ours(generate):
    return lambda family, **changes: generate(family, **changes).image


def theirs(family, **call):
    call = {"width": WIDTH, "height": HEIGHT, "num_inference_steps": STEPS} | call
    call |= {"output_resolution": REFERENCE_SIDE} if family == "qwen-image" else {}
    return small_transformers.reference(family, PROMPT, seed=SEED, **call)


@pytest.mark.parametrize("family", ["klein", "qwen-image"])  # they take multiples of 16 and of 32
def test_any_size_is_cropped_from_the_next_that_the_model_takes(ours, family):
    assert ours(family, width=WIDTH - 7, steps=1) == ours(family, steps=1).crop((3, 0, WIDTH - 4, HEIGHT))


def test_a_reference_of_the_results_size_lines_up_with_it(generate, pipeline):
    reference = blotches(1, (WIDTH - 7, HEIGHT))
    result = generate("klein", ref_image=[reference], width=WIDTH - 7, height=None, steps=1)
    assert result.image.size == reference.size
    assert result.options.ref_image[0].crop((3, 0, WIDTH - 4, HEIGHT)).tobytes() == reference.tobytes()
    assert pipeline.generate(options_from_picture(result.pictures[0].png(), {"place": "desk"})).image == result.image


@pytest.mark.parametrize("family", FAMILIES)
def test_text_to_picture(ours, family):
    expected = theirs(family)
    assert psnr(ours(family), expected) >= AGREES
    assert psnr(ours(family, place="phone,vae=desk"), expected) >= AGREES
    assert psnr(ours(family, prompt="a boat"), expected) < AGREES - 10


@pytest.mark.parametrize("family", ["klein", "z-image", "flux3-base", "qwen-image", "krea2", "anima"])
def test_guidance_with_prompts_of_uneven_length(ours, family):
    negative = "" if family == "klein" else LONG  # diffusers gives klein no other
    expected = theirs(family, guidance=3, negative=negative)
    guided = partial(ours, family, cfg_scale=3, negative_prompt=negative, preset="base" if family == "krea2" else None)
    assert psnr(guided(), expected) >= AGREES
    assert psnr(guided(place="desk,unet=desk+phone"), expected) >= AGREES


@pytest.mark.parametrize("family", ["klein", "flux3", "qwen-image"])
def test_references(ours, family):
    references = [blotches(1, (128, 64)), blotches(2, (64, 96))]
    expected = theirs(family, references=references)
    assert psnr(ours(family, ref_image=references), expected) >= AGREES
    assert psnr(ours(family, ref_image=references[::-1]), expected) < AGREES - 10


@pytest.mark.parametrize("splits", [(), pytest.param(("tokens", "layers"), marks=pytest.mark.full_size)])
def test_klein_kv_by_its_name_or_its_pipeline_class(ours, folder, tmp_path, splits):
    references, parts = [blotches(1, (128, 64)), blotches(2, (64, 96))], small_transformers.parts("klein")
    parts = parts | {"transformer": copy.deepcopy(parts["transformer"])}  # the pipeline swaps its attention
    pipeline = diffusers.Flux2KleinKVPipeline(**parts, tokenizer=small_transformers.tokenizer())
    pipeline.set_progress_bar_config(disable=True)
    call = {"width": WIDTH, "height": HEIGHT, "num_inference_steps": STEPS}
    expected = pipeline(references, PROMPT, generator=torch.Generator().manual_seed(SEED), **call).images[0]

    own = shutil.copytree(folder("klein"), tmp_path / "mine")
    (own / "model_index.json").write_text(json.dumps({"_class_name": "Flux2KleinKVPipeline"}))
    kv = partial(ours, "klein", model=own, ref_image=references)
    assert psnr(kv(), expected) >= AGREES
    named = save(tmp_path / "flux-2-klein-9b-kv.safetensors", state("klein", "transformer"))
    assert psnr(kv(model=folder("klein"), diffusion_model=named), expected) >= AGREES
    assert psnr(kv(model=folder("klein")), expected) < AGREES - 10
    assert psnr(kv(cfg_scale=3, negative_prompt=PROMPT), expected) >= AGREES  # equal prompts guide nowhere
    for split in splits:
        assert psnr(kv(place="desk,unet=desk+phone", split=split), expected) >= AGREES


def test_picture_to_picture(ours, monkeypatch):
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode())
    expected = theirs("z-image", references=[blotches(0)], strength=0.6, num_inference_steps=5)
    assert psnr(ours("z-image", init_img=blotches(0), strength=0.6, steps=5), expected) >= AGREES


def test_picture_to_picture_through_wans_vae(ours):
    expected = theirs("anima", references=[blotches(0)], strength=0.6, num_inference_steps=5)
    assert psnr(ours("anima", init_img=blotches(0), strength=0.6, steps=5), expected) >= AGREES


@pytest.mark.parametrize("family", ["krea2", "anima"])
def test_files_with_their_makers_names(ours, folder, family, tmp_path):
    files = {
        "diffusion_model": save(tmp_path / "model.safetensors", small_transformers.makers_state(family, "transformer")),
        "vae": save(tmp_path / "vae.safetensors", small_transformers.makers_state(family, "vae")),
        "llm": folder(family) / "text_encoder",
    }
    drawn = partial(ours, family, init_img=blotches(0), strength=0.7)
    assert drawn(**files).tobytes() == drawn().tobytes()


def test_anima_follows_weights_and_an_empty_negative_prompt(ours):
    guided = partial(ours, "anima", cfg_scale=4)
    assert psnr(guided(), theirs("anima", guidance=4)) >= AGREES

    def weighted(module, inputs, output):
        """As ComfyUI does, on the adapter's result. Qwen and T5 cut this prompt where its brackets are."""
        output[:, 2:4] *= 1.5

    adapter = copy.deepcopy(small_transformers.parts("anima")["text_conditioner"])
    adapter.register_forward_hook(weighted)
    assert small_transformers.t5_tokenizer().tokenize("red car blue sky at dusk")[2:4] == ["▁blue", "▁sky"]
    call = {"width": WIDTH, "height": HEIGHT, "num_inference_steps": STEPS, "replaced": {"text_conditioner": adapter}}
    expected = small_transformers.reference("anima", "red car blue sky at dusk", seed=SEED, **call)
    assert psnr(ours("anima", prompt="red car( blue sky:1.5) at dusk", prompt_syntax=None), expected) >= AGREES
    assert psnr(ours("anima", prompt="red car blue sky at dusk"), expected) < AGREES - 5


class Previews(Events):
    def __init__(self):
        self.seen = []

    def step(self, step):
        self.seen.append(step.preview())


@pytest.mark.parametrize("family", FAMILIES)
def test_inpainting_hires_fix_previews_and_drawing_again(pipeline, generate, family, tmp_path):
    mask, previews = Image.new("L", (WIDTH, HEIGHT)), Previews()
    mask.paste(255, (32, 0, 64, 32))
    painted = np.asarray(generate(family, init_img=blotches(0), mask=mask).image.convert("RGB"))
    assert np.array_equal((painted != np.asarray(blotches(0))).any(-1)[:, 64:], np.zeros((HEIGHT, 32), bool))
    assert psnr(Image.fromarray(painted), blotches(0)) < 30

    references = [] if family in ("z-image", "krea2", "anima") else [blotches(1)]
    result = generate(family, previews, hires=True, ref_image=references, output=tmp_path / "a.png")
    assert result.image.size == (2 * WIDTH, 2 * HEIGHT)
    assert len(previews.seen) == 2 * STEPS and np.asarray(previews.seen[-1]).std() > 1
    again = pipeline.generate(options_from_picture(tmp_path / "a.png", {"place": "desk"}))
    assert again.image.tobytes() == result.image.tobytes()


def test_a_sampler_that_adds_noise(ours):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)
    step, generator = scheduler.step, torch.Generator().manual_seed(SEED)
    torch.randn(8, HEIGHT // 8, WIDTH // 8, generator=generator)  # the start's noise, which diffusers draws apart
    scheduler.step = partial(step, generator=generator)
    assert psnr(ours("z-image", sampling_method="lcm"), theirs("z-image", replaced={"scheduler": scheduler})) >= AGREES


def lora_factors(family):
    """diffusers' names. The queries, keys and values are apart."""
    matrices = {name: value.shape for name, value in state(family, "transformer").items() if value.ndim == 2}
    return {
        name.removesuffix(".weight"): (draw(f"{name} up", (rows, 4)) / 2, draw(f"{name} down", (4, columns)))
        for name, (rows, columns) in matrices.items()
        if name.endswith(".weight") and not name.endswith(".embed.weight")
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_runs_beside_quantised_weights(generate, folder, family, tmp_path):
    files, factors = write_files(tmp_path, family, "Q4_0"), lora_factors(family)
    halves = {"A": 1, "B": 0}
    lora = {f"transformer.{n}.lora_{half}.weight": pair[i] for n, pair in factors.items() for half, i in halves.items()}

    def merged(name, value):
        up, down = factors.get(name.removesuffix(".weight"), (np.zeros((1, 1)),) * 2)
        return (
            torch.tensor(rounded(value.numpy(), "Q4_0"))
            + torch.tensor(0.5 * up.astype(np.float32) @ down).squeeze().float()
        )

    replaced = {"transformer": changed(family, "transformer", merged)}
    if family == "anima":
        replaced["text_conditioner"] = changed(
            family, "text_conditioner", lambda name, value: merged(f"llm_adapter.{name}", value)
        )
    if family == "qwen-image":  # a single file does not hold its latents' statistics
        files["vae"] = folder(family) / "vae"
    if family in ("flux3", "qwen-image", "krea2"):  # nor these small encoders' rotary sections
        files["llm"] = folder(family) / "text_encoder"
    else:
        replaced["text_encoder"] = changed(family, "text_encoder", lambda _, value: rounded(value.numpy(), "Q4_0"))
    expected, weight = theirs(family, replaced=replaced), [(save(tmp_path / "style.safetensors", lora), 0.5)]
    for place in ("desk", "phone,vae=desk") if family == "z-image" else ("desk",):
        assert psnr(generate(family, **files, lora=weight, place=place).image, expected) >= AGREES
    assert psnr(generate(family, **files).image, expected) < 40


def test_type_quantises_a_plain_file(generate):
    plain, quantised = generate("klein"), generate("klein", type="q8_0")
    assert 25 < psnr(quantised.image, plain.image) < AGREES


class Decisions(Events):
    def __init__(self):
        self.said = []

    def decision(self, worker, text, warning=False):
        self.said.append(text)


@pytest.mark.parametrize(("factor", "rescaled"), [(2**9, False), (2**13, True)])
def test_values_beyond_the_range_of_f16_are_scaled_and_stay_in_f16(generate, tmp_path, factor, rescaled):
    """As in the published Z-Image, the feed-forward network's product and output overflow."""
    large = {
        name: value * np.float16(factor if ".w2." in name or ".w3." in name else 1)
        for name, value in state("z-image", "transformer").items()
    }
    files = write_files(tmp_path, "z-image") | {"diffusion_model": save(tmp_path / "large.safetensors", large)}
    decisions = Decisions()
    half = generate("z-image", decisions, **files, type="f16", place="desk,unet=phone").image
    assert psnr(half, generate("z-image", **files).image) > 45
    assert not [text for text in decisions.said if "now runs in" in text]
    assert any("scaled further down" in text for text in decisions.said) == rescaled


@pytest.mark.parametrize(
    ("family", "large"),
    [
        ("krea2", ("ff.up.", "ff.down.", "to_out.", "img_in.", "txt_in.linear_2.")),
        ("anima", ("ff.net.", "to_out.", ".mlp.", "patch_embed.")),
    ],
)
def test_a_residual_stream_beyond_the_range_of_f16_stays_in_f16(generate, folder, tmp_path, family, large):
    """Each layer that writes to the stream is made larger, and so is the text's."""
    tensors = {
        name: value * np.float16(2**10 if any(part in name for part in large) else 1)
        for name, value in state(family, "transformer").items()
    }
    files = {"model": folder(family), "diffusion_model": save(tmp_path / "large.safetensors", tensors)}
    overflowing = changed(family, "transformer", lambda name, _: tensors[name])
    largest = []
    overflowing.transformer_blocks[-1].register_forward_hook(lambda *call: largest.append(call[2].abs().max()))
    theirs(family, replaced={"transformer": overflowing})
    assert max(largest) > np.finfo(np.float16).max

    decisions = Decisions()
    half = generate(family, decisions, **files, type="f16", place="phone,vae=desk").image
    assert psnr(half, generate(family, **files).image) > 45
    assert not [text for text in decisions.said if "now runs in" in text]


def test_the_server_finds_each_familys_files_and_takes_references(generate, desk_and_phone, tmp_path):
    for family in ("z-image", "klein"):
        files = write_files(tmp_path / "all", family, "Q8_0")
        for option, folder in {"diffusion_model": "diffusion_models", "llm": "text_encoders", "vae": "vae"}.items():
            (tmp_path / "models" / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / "models" / folder / files[option].name).symlink_to(files[option])
    blotches(1).save(tmp_path / "reference.png")
    body = {"prompt": PROMPT, "seed": SEED, "width": WIDTH + 8, "height": HEIGHT, "steps": STEPS}
    flags = [
        "--models-dir",
        tmp_path / "models",
        "-m",
        tmp_path / "models/diffusion_models/klein.gguf",
        "--place",
        "desk",
        "--type",
        "f32",
    ]
    with Server(*flags, workers=desk_and_phone) as server:
        assert server.get("/page/placeholders", params={"model": "z-image"}).json()["steps"] == 8
        reference = base64.b64encode((tmp_path / "reference.png").read_bytes()).decode()
        answer = server.post("/sdapi/v1/txt2img", body | {"ref_images": [reference]})
        assert answer.ok, answer.text
        [edited] = answer.json()["images"]
        for model in ("z-image", "demo", "klein"):  # as clients do, with all the options posted back
            server.post("/sdapi/v1/options", server.get("/sdapi/v1/options").json() | {"sd_model_checkpoint": model})
            info = json.loads(server.post("/sdapi/v1/txt2img", body).json()["info"])
            assert (info["sd_model_name"], info["width"]) == (model, WIDTH + 8)
    expected = generate("klein", **files, ref_image=[blotches(1)], width=WIDTH + 8).image
    assert Image.open(io.BytesIO(base64.b64decode(edited))).tobytes() == expected.tobytes()


def test_a_farm_row_names_its_own_files_and_references(generate, served, tmp_path, monkeypatch):
    files = write_files(tmp_path / "jobs", "klein", "Q4_0")
    blotches(1).save(tmp_path / "jobs/reference.png")
    row = {option: path.name for option, path in files.items()} | {"ref-image": ["reference.png"], "output": "edit"}
    (tmp_path / "jobs/rows.jsonl").write_text(json.dumps(row | {"prompt": PROMPT, "seed": SEED, "steps": STEPS}))
    monkeypatch.setenv("SDNET_KEY", KEY)
    words = ["farm", tmp_path / "jobs/rows.jsonl", "-o", tmp_path / "out", "--type", "f32", "--place", "desk"]
    assert main([*map(str, words), "--worker", served.workers[0].address]) == 0
    expected = generate("klein", **files, ref_image=[blotches(1)]).image
    assert Image.open(tmp_path / "out/edit.png").tobytes() == expected.tobytes()
