"""Whole pictures from a small Z-Image with its Fun Union, against diffusers, on real workers."""

import copy
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from sdnet import Control, Options
from sdnet.context import Events
from sdnet.options import OptionError
from sdnet.pipeline.request import read_request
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
    return lambda variant, map=1, **unit: Control(
        path(variant), blotches(map), **{"strength": STRENGTH, "preprocess": "none"} | unit
    )


@pytest.fixture(scope="module")
def ours(pipeline, model):
    base = {"prompt": PROMPT, "width": WIDTH, "height": HEIGHT, "steps": STEPS, "seed": SEED, "rng": "cpu"}
    base |= {"model": model, "type": "f32", "place": "desk"}

    def drawn(*controls, events=None, **changes):
        return pipeline.generate(Options(**base | changes, controls=controls), events).image

    return drawn


def theirs(variant, guided=False, edit=None, parts=(), **call):
    parts = unions.z_image() | {"controlnet": unions.fun_union(variant)} | dict(parts)
    kind = diffusers.ZImageControlNetInpaintPipeline if "mask_image" in call else diffusers.ZImageControlNetPipeline
    pipeline = kind(**parts, tokenizer=small_transformers.tokenizer())
    pipeline.set_progress_bar_config(disable=True)
    if edit:
        edit(pipeline)
    call |= {"guidance_scale": 2, "negative_prompt": LONG} if guided else {"guidance_scale": 0}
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
        ("desk,controlnet=phone", "auto"),
        ("desk,unet=desk+phone", "guidance"),
        ("desk,unet=desk+phone", "layers"),
        pytest.param("desk,unet=desk+phone,controlnet=phone+desk", "layers", marks=pytest.mark.full_size),
        ("desk,unet=desk+phone", "tokens"),
    ],
)
def test_guidance_on_every_placement(ours, control, place, split):
    agreement = psnr(ours(control("lite"), place=place, split=split, **GUIDED), theirs("lite", guided=True))
    print(f"{place} by {split}: {agreement:.1f} dB")
    assert agreement >= AGREES


def test_a_split_that_takes_it_along_gives_it_no_worker(pipeline, model, control):
    options = Options(model=model, width=WIDTH, height=HEIGHT, controls=[control("lite")], place="desk,unet=desk+phone")
    modules = {
        split: read_request(options.updated({"split": split}), pipeline.models).plan_request([0]).workload.modules
        for split in ("auto", "tokens")
    }
    assert modules == {"auto": ("clip", "unet", "vae", "controlnet1"), "tokens": ("clip", "unet", "vae")}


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
    assert psnr(ours(*controls, place="desk,controlnet2=phone"), expected) >= AGREES


def test_a_lora_reaches_the_blocks_that_the_controlnet_borrows(ours, control, folder):
    layer = "noise_refiner.1.feed_forward.w2"
    transformer = copy.deepcopy(unions.z_image()["transformer"])
    weight = transformer.get_submodule(layer).weight.data
    down, up = small_models.draw("down", (8, weight.shape[1])), small_models.draw("up", (weight.shape[0], 8))
    weight += torch.tensor(up).float() @ torch.tensor(down).float()
    state = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    lora = small_models.save(folder / "lora.safetensors", state)
    expected = theirs("lite", parts={"transformer": transformer})
    assert psnr(ours(control("lite"), lora=[lora]), expected) >= AGREES
    assert psnr(ours(control("lite")), expected) < 45


@torch.no_grad()
def test_inpainting_shows_it_the_mask_and_the_kept_picture(ours, control):
    start, mask = blotches(0), Image.new("L", (WIDTH, HEIGHT))
    mask.paste(255, (16, 8, 72, 56))
    vae = unions.z_image()["vae"]
    pixels = torch.tensor(np.asarray(start) / 127.5 - 1).float().permute(2, 0, 1)[None]
    clean = (vae.encode(pixels).latent_dist.mean - vae.config.shift_factor) * vae.config.scaling_factor
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(SEED))
    is_repainted = torch.tensor(np.asarray(mask)[::8, ::8] > 0)

    def hold(pipeline, step, _, values):
        """sdnet also holds the kept cells to the start picture, and diffusers does not."""
        kept = torch.lerp(clean, noise, pipeline.scheduler.sigmas[step + 1])
        return {"latents": torch.where(is_repainted, values["latents"], kept)}

    def expected(shown):
        return Image.composite(theirs("lite", image=shown, mask_image=mask, callback_on_step_end=hold), start, mask)

    drawn = ours(control("lite"), init_img=start, mask=mask, strength=1)
    assert psnr(drawn, expected(start)) >= AGREES and psnr(drawn, expected(blotches(5))) < 45


def test_residuals_beyond_the_range_of_f16_stay_in_f16(ours, folder):
    large = {
        name: values * np.float16(2**8 if "after_proj." in name or "layers.0.before_proj." in name else 1)
        for name, values in unions.fun_state("lite").items()
    }
    network, largest, said = unions.fun_union("lite"), [], []
    network.load_state_dict({name: torch.from_numpy(values) for name, values in large.items()})
    network.register_forward_hook(lambda *call: largest.extend(each.abs().max() for each in call[2].values()))
    expected = theirs("lite", parts={"controlnet": network})
    assert max(largest) > np.finfo(np.float16).max

    class Decisions(Events):
        def decision(self, worker, text, warning):
            said.append(text)

    unit = Control(small_models.save(folder / "large.safetensors", large), blotches(1), STRENGTH, preprocess="none")
    assert psnr(ours(unit, events=Decisions(), type="f16", place="desk,unet=phone,controlnet=phone"), expected) > 45
    assert not [text for text in said if "now runs in" in text]


def test_patches_take_the_controlnet_along(ours, control):
    unit, patches = control("lite"), {"patches": 2, "exact_steps": 2}
    alone = ours(unit, **patches)
    assert psnr(ours(unit, place="desk,unet=desk+phone", split="patches", **patches), alone) >= AGREES
    assert psnr(ours(**patches), alone) + 10 < psnr(ours(unit), alone) < AGREES
    with pytest.raises(OptionError, match=r"tokens divides the ControlNets together .* cannot name controlnet"):
        ours(unit, place="desk,unet=desk+phone,controlnet=phone", split="tokens")
