"""Every command line in stable-diffusion.cpp's README and docs, on small stand-ins for the files that it names.

    SDNET_TEST_SD_CPP=stable-diffusion.cpp pytest -m full_size -s tests/system/test_sd_cpp_docs.py

A stand-in for a model that sdnet lacks has only the tensors by which that tool tells what it is.
"""

import os
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdnet.cli.main import main
from sdnet.families import load_model
from support import ip_adapters, onnx_faces, small_models, small_transformers, upscalers
from support.server import Server
from support.workers import KEY

pytestmark = [
    pytest.mark.full_size,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("SDNET_TEST_SD_CPP" not in os.environ, reason="needs a checkout of stable-diffusion.cpp"),
]

TRANSFORMERS = ("klein", "z-image", "krea2", "anima")
# By a part of the file's name: what sdnet must call it, and its telling tensors.
LACKED = {
    "boogu": ("Boogu", {"double_stream_layers.0.img_instruct_attn.processor.img_to_q.weight": 2}),
    "ernie": ("ERNIE", {"layers.0.adaLN_sa_ln.weight": 2}),
    "hidream": (
        "HiDream",
        {"model.x_embedder.proj1.weight": 2, "model.language_model.layers.0.self_attn.q_norm.weight": 2},
    ),
    "lens": ("Lens", {"transformer_blocks.0.img_mlp.w1.weight": 2, "transformer_blocks.0.img_mod.1.weight": 2}),
    "longcat": ("LongCat", {"double_blocks.0.img_attn.qkv.weight": 2, "txt_in.weight": 3584}),
    "mage": ("Mage", {"transformer_blocks.0.img_mod.1.weight": 2, "img_in.weight": 128}),
    "ovis": ("Ovis", {"double_blocks.0.img_mlp.gate_proj.weight": 2}),
    "qwen": ("Qwen-Image", {"transformer_blocks.0.img_mod.1.weight": 2, "img_in.weight": 64}),
    "sd3": ("SD3", {"model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight": 2}),
    "sefi": (
        "SeFi",
        {"double_stream_modulation_img.lin.weight": 2, "dual_time_embed.semantic_embedder.linear_1.weight": 2},
    ),
    "flux1": ("FLUX.1", {"double_blocks.0.img_attn.qkv.weight": 2}),
    "flux2-dev": ("FLUX.2 dev", {"double_stream_modulation_img.lin.weight": 2, "guidance_in.in_layer.weight": 2}),
}


def command_lines(checkout):
    for page in (checkout / "README.md", *sorted(checkout.glob("docs/*.md")), *checkout.glob("examples/*/README.md")):
        text = re.sub(r"\s+[\\`^]\s*\n", " ", page.read_text())
        for found in re.finditer(
            r"(?<![\w-])sd(-cli|-server)?(?:\.exe)? +(-(?:'[^']*'|\"(?:\\.|[^\"\\])*\"|[^\n`#])*)", text
        ):
            line = re.sub(r"\[[^\]\"']*\]\s*(?=--|$)|(?<=\s)\.\.\.(?=\s|$)", "", found[2].replace('\\"', ""))
            lexer = shlex.shlex(line, posix=True)
            lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
            yield page.name, "serve" if found[1] == "-server" else "generate", list(lexer)


def stand_ins(folder):
    files = {family: small_transformers.write_files(folder, family) for family in TRANSFORMERS}
    for version in ("sd1", "sdxl"):
        checkpoint = small_models.write_checkpoint(folder / f"{version}.safetensors", version)
        files[version] = {
            "model": checkpoint,
            "vae": small_models.write_vae(folder / f"{version}-vae", version),
            "taesd": small_models.write_taesd(folder / "taesd"),
            "control_net": small_models.write_controlnet(folder / f"{version}-control", version),
            "ip_adapter": ip_adapters.write_adapter(folder / f"{version}-adapter.safetensors", version),
            "clip_vision": ip_adapters.write_encoder(folder / "encoder"),
            "upscale_model": upscalers.write_upscaler(folder / "esrgan.safetensors"),
            "ad_model": onnx_faces.write_fixed_yolo(folder / "faces.onnx", [(8, 8, 40, 40)]),
            "lora_model_dir": small_models.write_lora(
                folder / version / "lora.safetensors", load_model(checkpoint)
            ).parent,
        }
    Image.new("RGB", (64, 64), "grey").save(folder / "picture.png")
    return files


def with_stand_ins(words, files, folder):
    """The words, and the name of the model if sdnet lacks it."""
    names = {"-m": "model", "-i": "init_img", "-r": "ref_image", "-W": "width", "-H": "height", "-o": "output"}
    keys = [names.get(word, word.lstrip("-").replace("-", "_")) for word in ["", *words[:-1]]]
    given = dict(zip(keys, words, strict=True))
    main_file = re.split(r"[/\\]", given.get("diffusion_model") or given.get("model") or "")[-1].lower()
    spelt = main_file.replace("z_", "z-").replace("sd_xl", "sdxl").replace("krea-2", "krea2")
    own = files[next((family for family in (*TRANSFORMERS, "sdxl") if family in spelt), "sd1")]
    lacked, tensors = next((each for part, each in LACKED.items() if main_file.startswith(part)), (None, {}))
    if lacked:
        state = {name: np.ones((2, width), "f4") for name, width in tensors.items()} | {"other": np.ones((2, 2), "f4")}
        own = dict.fromkeys(("model", "diffusion_model"), small_models.save(folder / "lacked.safetensors", state))
    for name in re.findall(r"<lora:([^:>]+)", " ".join(words)) if "lora_model_dir" in own else ():
        shutil.copy(own["lora_model_dir"] / "lora.safetensors", own["lora_model_dir"] / f"{name}.safetensors")
    own = own | dict.fromkeys(("init_img", "ref_image", "control_image", "ip_adapter_image"), folder / "picture.png")
    own |= {"width": 64, "height": 64, "steps": 2, "output": folder / "out.png"}
    words = [str(own.get(key, word)) for key, word in zip(keys, words, strict=True)]
    if not main_file:
        words += ["-m", str(files["sd1"]["model"])]
    return words, lacked


def test_each_line_runs_or_names_what_sdnet_lacks(tmp_path, monkeypatch, capsys, desk_and_phone):
    monkeypatch.setenv("SDNET_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    files, outcomes, wrong = stand_ins(tmp_path), Counter(), []
    for page, command, words in command_lines(Path(os.environ["SDNET_TEST_SD_CPP"])):
        words, lacked = with_stand_ins(words, files, tmp_path)
        if command == "serve" and "-h" not in words:
            with Server(*words, workers=desk_and_phone[:1]):
                outcomes["ran"] += 1
            continue
        try:
            code = main(
                [command, "-W", "64", "-H", "64", "--steps", "2", "--worker", desk_and_phone[0].address, *words]
            )
        except SystemExit as ending:
            code = ending.code
        error = capsys.readouterr().err.partition("error: ")[2].strip()
        if code == 0 and not lacked:
            outcomes["ran"] += 1
        elif "sdnet lacks" in error and (error.startswith("--") or (lacked and lacked in error)):
            outcomes["refused by name"] += 1
        elif "there is no place 'cuda" in error:
            outcomes["need a CUDA card"] += 1
        else:
            wrong.append((page, " ".join(words)[-200:], error))
    with capsys.disabled():
        print(dict(outcomes), *wrong, sep="\n")
    assert not wrong and outcomes["ran"] > 20
