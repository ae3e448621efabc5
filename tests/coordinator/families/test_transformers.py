"""The transformers' files: their layouts, what is refused, and what is read from them. No worker is involved."""

import json
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sdnet.families import ModelError, load_model
from sdnet.families.describing import describe
from sdnet.families.dit.model import DitModel
from sdnet.families.loading import find_companions
from sdnet.runs import graph_of
from sdnet.text import qwen
from sdnet_proto.evaluate import evaluate
from sdnet_proto.fusion import fuse
from support import small_models, small_transformers
from support.preparing import first_task
from support.small_models import draw, save
from support.small_transformers import state
from support.torch_oracle import relative_error, run_graph, run_nodes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    written = cache(lambda family, kind="Q8_0": small_transformers.write_files(folder / kind, family, kind))
    return lambda *arguments: dict(written(*arguments))


def test_a_missing_swapped_or_mismatched_file_is_named(files, tmp_path):
    klein, z_image, flux3 = map(files, ("klein", "z-image", "flux3"))
    names = ("conv_in", "mid.block_1.conv1", "up.0.block.0.conv1")
    bare = save(tmp_path / "small.safetensors", {f"{name}.weight": draw(name, (4, 4, 3, 3)) for name in names})
    sd_vae = small_models.write_vae(tmp_path / "vae")
    for changes, message in [
        (
            {"llm": None},
            "klein.gguf is FLUX.2 klein, which also needs Qwen3 of width 32; give --llm FILE, or run `sdnet pull ",
        ),
        ({"llm": None, "vae": None}, "of width 32 and FLUX.2's VAE; give --llm FILE and --vae FILE"),
        ({"llm": klein["vae"]}, "is a VAE, not a Qwen3 text encoder; give it with --vae"),
        ({"vae": klein["llm"]}, "is a Qwen3 text encoder, not a VAE; give it with --llm"),
        ({"diffusion_model": klein["llm"]}, "is a Qwen3 text encoder, not a denoiser"),
        ({"vae": z_image["vae"]}, "is FLUX.1's VAE, but .* needs FLUX.2's VAE"),
        ({"vae": bare}, "is only the decoder of a VAE"),
        ({"vae": sd_vae}, "is Stable Diffusion's VAE, but"),
        ({"llm": z_image["llm"]}, "has only 4 layers, but .* with 27 or more"),
        ({"llm": flux3["llm"]}, "is Qwen3-VL of width 32, but .* needs Qwen3 of"),
        ({"clip_l": klein["llm"]}, "takes no --clip-l"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model(**klein | changes)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("FLUX.1", "double_blocks.0.img_mod.lin.weight"),
        ("SD3", "joint_blocks.0.x_block.attn.qkv.weight"),
    ],
)
def test_other_transformers_are_refused_by_name(tmp_path, name, tensor):
    path = save(tmp_path / "other.safetensors", {tensor: np.ones((4, 4), np.float16), "bias": np.ones(4, np.float16)})
    with pytest.raises(ModelError, match=f"a model of {name}, an architecture that sdnet lacks; .*Z-Image"):
        load_model(diffusion_model=path)


def test_the_files_that_suit_a_denoiser_are_found_among_others(files):
    offered = [str(files(family)[part]) for family in ("z-image", "flux3", "klein") for part in ("llm", "vae")]
    assert find_companions(files("klein")["diffusion_model"], offered) == {"llm": offered[4], "vae": offered[3]}


@pytest.mark.parametrize(
    ("family", "steps", "base"), [("klein", 4, (50, 4)), ("z-image", 8, (50, 5)), ("flux3", 16, (50, 3.5))]
)
def test_defaults_go_by_family(files, family, steps, base):
    options = first_task(**files(family)).options
    assert (options.width, options.steps, options.cfg_scale, options.sampling_method) == (1024, steps, 1, "euler")
    options = first_task(**files(family), preset="base").options
    assert (options.steps, options.cfg_scale) == base


@pytest.mark.parametrize(
    ("family", "name", "steps", "guidance", "shift"),
    [
        ("krea2", "krea2_turbo_fp8_scaled", 8, 1, np.exp(1.15)),
        ("krea2", "someones_krea", 8, 1, np.exp(1.15)),
        ("krea2", "Krea-2-Raw-Q8_0", 28, 5.5, np.exp(0.90625)),
        ("krea2", "raw", 28, 5.5, np.exp(0.90625)),
        ("anima", "anima-base-v1.0", 30, 4, 3),
        ("anima", "waiANIMA_v10", 30, 4, 3),
        ("anima", "anima-turbo-v1.0", 8, 1, 3),
    ],
)
def test_krea_and_anima_go_by_their_published_names(files, tmp_path, family, name, steps, guidance, shift):
    given = files(family)
    (tmp_path / f"{name}.gguf").symlink_to(given["diffusion_model"])
    given["diffusion_model"] = tmp_path / f"{name}.gguf"
    options = first_task(**given).options
    assert (options.width, options.steps, options.cfg_scale) == (1024, steps, guidance)
    assert load_model(**given).for_preset(options.preset).noise_for(128, 128, steps, None).shift == pytest.approx(shift)


@pytest.mark.parametrize(
    ("family", "blocks", "name", "steps"),
    [
        ("anima", "AnimaAutoBlocks", "Anima", 30),
        ("krea2", "Krea2AutoBlocks", "Krea 2", 28),
        ("krea2", "Krea2TurboAutoBlocks", "Krea 2", 8),
    ],
)
def test_a_modular_pipeline_as_diffusers_saves_it(tmp_path, family, blocks, name, steps):
    pipeline = getattr(diffusers, blocks)().init_pipeline()
    pipeline.update_components(**small_transformers.parts(family))
    pipeline.save_pretrained(str(tmp_path / "saved"))
    assert describe(str(tmp_path / "saved"), "model")[:2] == (name, "")
    assert first_task(model=tmp_path / "saved").options.steps == steps


def test_animas_relatives_and_other_vaes_are_named(files, tmp_path):
    anima, whole = files("anima"), state("anima", "transformer")
    larger = whole | {"anima_v2_connector.v2_attentions.0.k_norm.weight": draw("k", (64,))}
    cosmos = {name: value for name, value in whole.items() if not name.startswith("llm_adapter.")}
    wan_2_2 = {name.replace("upsamplers.0", "upsampler"): value for name, value in state("anima", "vae").items()}
    for changes, message in [
        ({"diffusion_model": save(tmp_path / "larger.safetensors", larger)}, "is Anima-3.8B, which reads Qwen3.5"),
        ({"diffusion_model": save(tmp_path / "cosmos.safetensors", cosmos)}, "is Cosmos, .* its text_conditioner"),
        ({"vae": save(tmp_path / "wan.safetensors", wan_2_2)}, "is Wan 2.2's VAE, but .* needs Wan 2.1's VAE"),
        ({"vae": files("qwen-image")["vae"]}, "is Qwen-Image 2.1's VAE, but .* needs Wan 2.1's VAE"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model(**anima | changes)


def test_a_prompt_is_taken_as_typed_but_for_its_lora_tags(files, tmp_path, monkeypatch):
    lora = {"diffusion_model.layers.0.attention.qkv.lora_A.weight": draw("a", (2, 96))}
    save(tmp_path / "ink.safetensors", lora | {next(iter(lora)).replace("_A", "_B"): draw("b", (288, 2))})
    typed = '(a:1.2) [b] \\( # {"c": "d"}  BREAK\n'
    texts, parse = [], DitModel.parse
    monkeypatch.setattr(DitModel, "parse", lambda *arguments: texts.append(parse(*arguments)) or texts[-1])
    first_task(**files("z-image"), prompt=f"{typed}<lora:ink:1>", lora_model_dir=tmp_path)
    [text] = texts
    assert text.tokens == (qwen.tokenize(f"<|im_start|>user\n{typed}<|im_end|>\n<|im_start|>assistant\n"),)


def test_only_what_is_run_is_sent(files):
    """The table of embeddings and the last layer stay behind, and the rest keeps its bytes."""
    given = files("klein", "Q4_0")
    text, step, _ = (graph_of(phase.runs[0].blueprint) for phase in first_task(**given).workload.phases)
    assert sum(weight.stored_bytes for weight in step.stored.values()) < given["diffusion_model"].stat().st_size
    assert {weight.quant for graph in (text, step) for weight in graph.weights if weight.shape[2:]} == {"q4_0"}
    assert sum(bool(weight.quant) for weight in text.weights) == 27 * 7
    assert max(weight.shape[0] for weight in text.weights) < 1000


def test_a_lora_patches_the_rows_of_a_fused_weight_and_the_reverse(files, tmp_path):
    up, down, model = draw("up", (288, 2)), draw("down", (2, 96)), load_model(**files("z-image"))
    fused = {
        "lora_unet_layers_1_attention_qkv.lora_up.weight": up,
        "lora_unet_layers_1_attention_qkv.lora_down.weight": down,
    }
    apart = {
        f"transformer.layers.1.attention.to_{name}.lora_{half}.weight": value
        for name, rows in zip("qkv", np.split(up, 3), strict=True)
        for half, value in (("A", down), ("B", rows))
    }
    for lora in (fused, apart):
        patched = model.with_loras([(save(tmp_path / f"{len(lora)}.safetensors", lora), 1.0)])
        before, after = (evaluate(each.denoiser.weights["layers.1.k.weight"]).floats() for each in (model, patched))
        assert relative_error((after - before)[..., 0, 0], up[96:192].astype(np.float32) @ down) < 1e-5


def hadamard(size):
    """ComfyUI's: a power of the regular matrix of order 4, normalised."""
    four = torch.ones(4, 4) - 2 * torch.eye(4).flip(0)
    return (four if size == 4 else torch.kron(hadamard(size // 4) * (size // 4) ** 0.5, four)) / size**0.5


def comfy_tensors(name, value, kind):
    module = name.removesuffix(".weight")
    if kind == "fp8":
        scale = value.abs().max() / 448
        return {name: (value / scale).to(torch.float8_e4m3fn), f"{module}.weight_scale": scale}
    rotated = (value.unflatten(1, (-1, 16)) @ hadamard(16).T).flatten(1)
    scale = rotated.abs().amax(1, keepdim=True) / 127
    description = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}).encode()
    tensors = {name: (rotated / scale).round().to(torch.int8), f"{module}.weight_scale": scale}
    return tensors | {f"{module}.comfy_quant": torch.tensor(list(description), dtype=torch.uint8)}


@pytest.mark.parametrize(("kind", "quant", "rounding"), [("fp8", "f8e4m3", 0.15), ("int8", "i8", 0.03)])
def test_comfyui_files_stay_in_eight_bits_also_under_a_lokr(files, tmp_path, kind, quant, rounding):
    tensors = {}
    for name, value in state("klein", "transformer").items():
        value = torch.tensor(value).float()
        tensors |= comfy_tensors(name, value, kind) if "blocks" in name and value.ndim == 2 else {name: value}
    save_file(tensors, tmp_path / "comfy.safetensors")
    module = "transformer.single_transformer_blocks.1.attn.to_qkv_mlp_proj"
    lokr = save(
        tmp_path / "lokr.safetensors",
        {f"{module}.lokr_w1": draw("1", (8, 4)), f"{module}.lokr_w2": draw("2", (72, 16))},
    )
    options = files("klein", "F16") | {"width": 64, "height": 64, "lora": [(lokr, 1)]}
    plain, narrow = (
        graph_of(first_task(**options | changes).workload.phases[1].runs[0].blueprint)
        for changes in ({}, {"diffusion_model": tmp_path / "comfy.safetensors"})
    )
    rng, program = np.random.default_rng(0), fuse(narrow)
    inputs = {name: rng.standard_normal(op.dims, np.float32) for name, op in plain.inputs.items()}
    [result] = run_nodes(program.nodes, lambda node: inputs[node.op.name], program.results).values()
    assert sum(weight.quant == quant for node in program.nodes for weight in node.weights) == 2 * 14 + 3 * 6
    assert relative_error(result, run_graph(narrow, inputs)["y"]) < 1e-4
    assert relative_error(result, run_graph(plain, inputs)["y"]) < rounding
