"""Whole pictures from a small Z-Image with its Fun Union, against diffusers, on real workers."""

import copy
from functools import cache

import diffusers
import pytest
import torch

from sdnet import Control, Options
from sdnet.options import OptionError
from support import small_models, small_transformers, unions
from support.pixels import blotches, psnr

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # diffusers' own

PROMPT, LONG = "a lighthouse at dusk", "blurry, " * 45
WIDTH, HEIGHT, STEPS, SEED, STRENGTH, AGREES = 96, 64, 3, 7, 0.75, 65
GUIDED = {"cfg_scale": 3, "negative_prompt": LONG}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.set_num_threads(1)
    return tmp_path_factory.mktemp("fun")


@pytest.fixture(scope="module")
def model(folder):
    return unions.write_z_image(folder / "z-image")


@pytest.fixture(scope="module")
def control(folder):
    path = cache(lambda variant: unions.write_fun_union(folder / f"{variant}.safetensors", variant))
    return lambda variant, map=1, **unit: Control(path(variant), blotches(map), **{"strength": STRENGTH} | unit)


@pytest.fixture(scope="module")
def ours(pipeline, model):
    base = {"prompt": PROMPT, "width": WIDTH, "height": HEIGHT, "steps": STEPS, "seed": SEED, "rng": "cpu"}
    base |= {"model": model, "type": "f32", "place": "desk"}
    return lambda *controls, **changes: pipeline.generate(Options(**base | changes, controls=controls)).image


def theirs(variant, guided=False, edit=None, **parts):
    parts = unions.z_image() | {"controlnet": unions.fun_union(variant)} | parts
    pipeline = diffusers.ZImageControlNetPipeline(**parts, tokenizer=small_transformers.tokenizer())
    pipeline.set_progress_bar_config(disable=True)
    if edit:
        edit(pipeline)
    call = {"guidance_scale": 2, "negative_prompt": LONG} if guided else {"guidance_scale": 0}
    call |= {"width": WIDTH, "height": HEIGHT, "num_inference_steps": STEPS, "control_image": blotches(1)}
    generator = torch.Generator().manual_seed(SEED)
    return pipeline(PROMPT, controlnet_conditioning_scale=STRENGTH, generator=generator, **call).images[0]


@pytest.mark.parametrize("variant", unions.FUN_VARIANTS)
def test_each_variant(ours, control, variant):
    expected = theirs(variant)
    right, other, without = (psnr(ours(*units), expected) for units in ([control(variant)], [control(variant, 2)], []))
    print(f"{variant}: {right:.1f} dB, another map {other:.1f}, no ControlNet {without:.1f}")
    assert right >= AGREES and max(other, without) < 45


@pytest.mark.parametrize(
    ("place", "split"),
    [
        ("desk", "auto"),
        ("desk,controlnet=phone", "auto"),
        ("desk,unet=desk+phone", "guidance"),
        ("desk,unet=desk+phone,controlnet=phone+desk", "layers"),
        ("desk,unet=desk+phone", "tokens"),
    ],
)
def test_guidance_on_every_placement(ours, control, place, split):
    agreement = psnr(ours(control("lite"), place=place, split=split, **GUIDED), theirs("lite", guided=True))
    print(f"{place} by {split}: {agreement:.1f} dB")
    assert agreement >= AGREES


def test_two_with_ranges(ours, control):
    """diffusers takes only one, so the second is run from a hook on the first."""
    transformer = unions.z_image()["transformer"]
    second = diffusers.ZImageControlNetModel.from_transformer(unions.fun_union("1"), transformer)
    steps = iter(range(STEPS))

    def both(_, arguments, residuals):
        step = next(steps)
        first = residuals if step < 2 else {}
        more = second(*arguments[:3], arguments[3][:, :8], 0.5) if step > 0 else {}
        return {place: first.get(place, 0) + more.get(place, 0) for place in first | more}

    expected = theirs("lite", edit=lambda pipeline: pipeline.controlnet.register_forward_hook(both))
    controls = control("lite", end=0.7), control("1", strength=0.5, start=0.3)
    for place in ("desk", "desk,controlnet2=phone"):
        assert psnr(ours(*controls, place=place), expected) >= AGREES


def test_a_lora_reaches_the_blocks_that_the_controlnet_borrows(ours, control, folder):
    layer = "noise_refiner.1.feed_forward.w2"
    transformer = copy.deepcopy(unions.z_image()["transformer"])
    weight = transformer.get_submodule(layer).weight.data
    down, up = small_models.draw("down", (8, weight.shape[1])), small_models.draw("up", (weight.shape[0], 8))
    weight += torch.tensor(up).float() @ torch.tensor(down).float()
    state = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    lora = small_models.save(folder / "lora.safetensors", state)
    expected = theirs("lite", transformer=transformer)
    assert psnr(ours(control("lite"), lora=[lora]), expected) >= AGREES
    assert psnr(ours(control("lite")), expected) < 45


def test_patches_take_the_controlnet_along(ours, control):
    unit, patches = control("lite"), {"patches": 2, "exact_steps": 2}
    alone = ours(unit, **patches)
    assert psnr(ours(unit, place="desk,unet=desk+phone", split="patches", **patches), alone) >= AGREES
    assert psnr(ours(**patches), alone) + 10 < psnr(ours(unit), alone) < AGREES
    with pytest.raises(OptionError, match=r"tokens divides the ControlNets together .* cannot name controlnet"):
        ours(unit, place="desk,unet=desk+phone,controlnet=phone", split="tokens")
