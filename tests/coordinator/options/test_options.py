import argparse
import contextlib
import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet import Control, Lora, Options, SdnetError
from sdnet.cli import flags
from sdnet.options import FIELDS, OPTION_NAMES, FieldKind


def typed(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_picture_flags(parser)
    flags.add_cluster_flags(parser)
    return parser.parse_args(shlex.split(line))


def read(line):
    return flags.read_options(typed(line))


def test_flags_become_options():
    options = read("'a cat' -n dog -m x.ckpt -W 640 -H 448 --steps 3 --cfg-scale 7,5 -s -1 -b 2 --type FP16")
    assert options == Options(
        prompt="a cat",
        negative_prompt="dog",
        model="x.ckpt",
        width=640,
        height=448,
        steps=3,
        cfg_scale=7.5,
        seed=-1,
        batch_count=2,
        type="f16",
    )


def test_a_lora_weight_is_told_from_a_drive_letter():
    options = read(r"--lora 'C:\loras\a.safetensors' --lora 'C:\b.safetensors:-0.5'")
    assert options.lora == (Lora(r"C:\loras\a.safetensors"), Lora(r"C:\b.safetensors", -0.5))


def test_a_control_setting_belongs_to_the_net_before_it():
    options = read("--control-net a --control-image a.png --control-net b --control-image b.png --canny")
    assert options.controls == (Control("a", "a.png"), Control("b", "b.png", canny=True))
    options = read("--control-strength 0.5 --control-image a.png --control-net a")
    assert options.controls == (Control("a", "a.png", strength=0.5),)


def test_preprocess_belongs_to_the_controlnet_or_the_reference_before_it():
    options = read("-r a -r b --preprocess depth --control-net m --control-image c --preprocess pose -r d")
    assert options.ref_preprocess == ("none", "depth", "none") and options.controls[0].detector == "pose"
    assert read("--preprocess pose -r a").ref_preprocess == ("pose",)
    assert Options.from_dict({"ref-image": "a|b", "preprocess": "|canny"}).ref_preprocess == ("none", "canny")
    defaults = read("--preprocess pose")  # of a farm, whose rows have the pictures
    assert defaults.updated({"ref-image": "a"}).ref_preprocess == ("pose",)
    row = defaults.updated({"control-net": "m", "control-image": "c"})
    assert (row.controls[0].preprocess, row.ref_preprocess) == ("pose", ())
    edges = read("--control-net m --control-image c --canny")
    assert edges.controls[0].detector == "canny"
    assert edges.updated({"preprocess": "depth"}).controls[0].detector == "depth"


def test_pictures_and_strengths_belong_to_the_ip_adapter_before_them():
    def uses(line):
        return [
            tuple(use)
            for use in read(line.replace("-A", "--ip-adapter").replace("-I", "--ip-adapter-image")).ip_adapters
        ]

    assert uses("-A a -I 1 -I 2 -A b -I 3 -A-strength 0.5") == [("a", ("1", "2"), 1), ("b", ("3",), 0.5)]
    assert uses("-A a -A b -I 1") == [("a", ("1",), 1), ("b", ("1",), 1)]
    assert uses("-I 1 -I 2 -A a -A-strength 0.2 -A-strength 0.7") == [("a", ("1", "2"), 0.7)]
    with pytest.raises(SdnetError, match="unclear which"):
        uses("-A a -A b -I 1 -I 2 -I 3")


def test_what_earlier_releases_could_say_is_stored_as_they_stored_it():
    """The keys in a farm's journal are hashes of this form."""
    options = read("--ip-adapter a --ip-adapter-strength 0.5 --clip_vision v --control-net m --control-image c")
    assert options.to_dict() == {
        **{"ip-adapter": "a", "clip-vision": "v", "ip-adapter-strength": 0.5, "control-net": ["m"]},
        **{"control-image": ["c"], "control-strength": [1], "control-start": [0], "control-end": [1], "canny": [False]},
    }


def test_remove_background_does_not_take_the_prompt_for_its_value():
    assert (read("--remove-background mask").prompt, read("--remove-background").remove_background) == ("mask", True)
    assert read("--remove-background=mask").remove_background == "mask"


def test_a_photo_is_only_cut_out_if_nothing_asks_for_drawing():
    assert read("-i a --remove-background").only_cuts_out
    for more in ("-p boat", "--strength 0.3", "--ad-model y", "--ad-model-2 y", "-M adetailer"):
        assert not read(f"-i a --remove-background {more}").only_cuts_out


def test_the_last_repeat_of_a_kernel_mode_wins():
    options = read("--conv-direct on,vae=on --conv-direct auto,VAE=off --diffusion-fa --flash-attn te=off")
    assert (options.conv_direct, options.flash_attn) == ("auto,vae=off", "clip=off,unet=on")


def test_stable_diffusion_cpp_spellings():
    options = read(
        "-M img_gen --schedule karras --clip-skip -1 --backend diffusion=cuda0 --vae-on-cpu --mmap --tae t --type q8_0"
    )
    assert options == Options(scheduler="karras", place="diffusion=cuda:0,vae=cpu", taesd="t", type="q8_0")
    assert flags.cluster_settings(typed("-t -1 --max-memory 1.5G --worker a:1,b:2")) == {
        "addresses": ("a:1", "b:2"),
        "threads": None,
        "max_memory": 3 << 29,
        "max_alloc": None,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompt_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("a café\r\n".encode(encoding))
    assert read(f"--prompt-file '{tmp_path / 'p.txt'}'").prompt == "a café"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-W 0", "--width must be a whole number from 1 to 8192"),
        ("-W 8192 -H 8192", "too large"),
        ("--steps 0", "--steps must be a whole number from 1"),
        ("--cfg-scale nan", "--cfg-scale must be a number"),
        ("--control-net a", "needs a --control-image"),
        ("--control-image a.png", "needs a --control-net"),
        ("--control-net a --control-image b --control-start 0.8 --control-end 0.2", "comes after"),
        ("--conv-direct unit=on", "the modules are"),
        ("cat -p dog", "two prompts"),
        ("-M vid_gen", "only draws pictures"),
        ("--prompt-file /no/such/file", "No such file"),
    ],
)
def test_a_mistake_is_named(line, cause):
    with pytest.raises(SdnetError, match=cause):
        read(line)


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"cfg": "x"}, "cfg_scale"),
        ({"hires-width": 9000}, "hires_width"),
        ({"lora": "a:200"}, "lora"),
        ({"seed": 2**63 - 1, "batch-count": 2}, "seed"),
        ({"control-net": "a"}, "control_image"),
        ({"control-image": "a"}, "control_image"),
        ({"control-net": "a", "control-image": "b", "control-end": 2}, "control_end"),
        ({"control-net": "a|b|c", "control-image": "a|b|c", "canny": "on|off"}, "canny"),
    ],
)
def test_a_refusal_carries_its_field_and_spells_no_flag(given, field):
    with pytest.raises(SdnetError) as refusal:
        Options.from_dict(given)
    problem = refusal.value.problem
    assert problem.field == field
    assert not any("--" in part for part in (*problem.cause, problem.remedy) if isinstance(part, str))


def test_the_rows_of_the_table_agree():
    for field in FIELDS.values():
        assert field.label and field.help and {field.needs, field.goes_with} <= {"", *FIELDS}
        assert field.file_kind or field.kind is not FieldKind.MODEL_FILE
        assert field.default is None or field.read(field.default) == field.default
    assert len({field.label for field in FIELDS.values()}) == len(FIELDS)


def test_each_switch_can_be_typed_on_and_off():
    assert read("--vae-tiling --no-vae-tiling --no-failover --failover --no-pad-prompts --pad-prompts") == Options()
    assert read("--no-failover --no-tiled --hires-steps 3 --no-hires") == Options(
        failover=False, tiled=False, hires_steps=3
    )


def test_the_options_and_their_flags_import_no_heavy_library():
    script = "import sys, sdnet.options.serialise, sdnet.cli.generate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "PIL", "grpc"} & set(loaded)


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(SdnetError, match="did you mean 'negative-prompt'"):
        Options.from_dict({"Negativ Prompt": "x"})


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=12)
    | st.sampled_from(["1", "0,5", "64"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(st.tuples(st.sampled_from(sorted(OPTION_NAMES)), anything), min_size=10, max_size=30))
def test_any_value_is_refused_clearly_or_survives_json(changes):
    options = Options()
    for name, value in changes:
        with contextlib.suppress(SdnetError):
            options = options.updated({name: value})
    assert Options.from_dict(json.loads(json.dumps(options.to_dict()))) == options
