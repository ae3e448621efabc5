import json
import math
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdnet import sampling
from sdnet.families.sd.model import SAMPLING
from sdnet.families.sd.versions import BETAS, TUNED_SIGMAS, Version
from sdnet.sampling import PRESETS, SAMPLERS, SCHEDULES, Diffusion, Flow, Noise, SamplingError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers.*")

choose_recipe = partial(sampling.choose_recipe, SAMPLING)
LEVELS = Diffusion(BETAS, tuned=TUNED_SIGMAS[Version.SD1])
SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
RECORDED = json.loads(Path(__file__).with_name("k_diffusion.json").read_text())
# What other tools' own samplers make of the same problem: those with a Brownian tree and UniPC are Forge's (dfdcbab,
# with torchsde 0.2.6), and the rest stable-diffusion.cpp's (97d2990), whose unguided guess was 0.8 of the guided one.
OTHER_TOOLS = json.loads(Path(__file__).with_name("other_tools.json").read_text())
INEXACT = ("dpm++2mv2",)  # by its own rule, its steps do not land on the schedule's levels


def run(recipe, denoise, levels=LEVELS, shape=(1, 2, 2, 4)):
    noise, sigmas = Noise(7), recipe.sigmas(levels)
    steps = list(recipe.sample(denoise, recipe.start(noise(shape), sigmas, levels), sigmas, levels, noise))
    assert len(steps) == recipe.steps and steps[-1].x.dtype == np.float32
    return steps[-1].x.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("case", RECORDED)
def test_matches_k_diffusion(case):
    name, eta = case.split()
    recipe = choose_recipe(sampler=name, scheduler="karras", steps=7, eta=float(eta))
    result = run(recipe, lambda x, sigma: np.tanh(x / (1 + sigma)) + 0.1 * math.sin(sigma))
    np.testing.assert_allclose(result.ravel(), RECORDED[case], atol=2e-5)


@pytest.mark.parametrize("case", OTHER_TOOLS)
def test_matches_the_tool_that_it_comes_from(case):
    name, eta, *flow = case.split()
    schedule, levels = ("flow", Flow(3.0)) if flow else ("karras", LEVELS)
    recipe = choose_recipe(sampler=name, scheduler=None if name == "unipc" else schedule, steps=7, eta=float(eta))
    noise, sigmas, latest = Noise(7), recipe.sigmas(levels), []

    def denoise(x, sigma):
        latest.append(np.tanh(x / (1 + sigma)) + 0.1 * math.sin(sigma))
        return latest[-1]

    start = recipe.start(noise((1, 2, 2, 4)), sigmas, levels)
    *_, (x, _) = recipe.sample(denoise, start, sigmas, levels, noise, lambda: latest[-1] * 0.8)
    # The tree resolves levels to 1e-6, so the last bit of one in f32 moves its noise by about the root of that.
    tolerance = 2e-3 if recipe.sampler.brownian and float(eta) else 1e-4
    np.testing.assert_allclose(x.transpose(0, 3, 1, 2).ravel(), OTHER_TOOLS[case], atol=tolerance)


@pytest.mark.parametrize("variant", ["bh1", "bh2"])
def test_comfyuis_unipc_matches_diffusers(variant):
    theirs = diffusers.UniPCMultistepScheduler(**SD, solver_order=3, solver_type=variant, use_karras_sigmas=True)
    theirs.set_timesteps(9)
    sigmas, noise = theirs.sigmas.tolist(), Noise(7)
    recipe = choose_recipe(sampler={"bh1": "uni_pc", "bh2": "uni_pc_bh2"}[variant])
    start = recipe.start(noise((1, 2, 2, 4)), sigmas, LEVELS)

    def denoise(x, sigma):
        return np.tanh(x / (1 + sigma)) + 0.1 * math.sin(sigma)

    x = torch.from_numpy(LEVELS.model_input(start, sigmas[0]))
    for t, sigma in zip(theirs.timesteps[:-1], sigmas, strict=False):
        plain = x.numpy() * math.hypot(sigma, 1)
        x = theirs.step(torch.from_numpy((plain - denoise(plain, sigma)) / sigma), t, x).prev_sample
    # Its last step divides by zero with bh1, so the one before is compared.
    *_, (ours, _), _ = recipe.sample(denoise, start, sigmas, LEVELS, noise)
    np.testing.assert_allclose(LEVELS.model_input(ours, sigmas[-2]), x.numpy(), atol=1e-4)


def test_a_second_stream_begins_after_the_first_latent():
    shape = 1, 4, 4, 4
    for noise, later in ((Noise(5, seed_delta=31337), Noise(31342)), (Noise(5, sampler_rng="cuda"), Noise(5, "cuda"))):
        assert np.array_equal(noise(shape), Noise(5)(shape))
        assert np.array_equal([noise(shape), noise(shape)], [later(shape), later(shape)])


TRAILING, DDIM = {"timestep_spacing": "trailing"}, {"clip_sample": False, "set_alpha_to_one": True}
DIFFUSERS = [
    ("euler", "trailing", None, "EulerDiscrete", TRAILING),
    ("euler", "trailing", None, "EulerDiscrete", TRAILING | {"rescale_betas_zero_snr": True}),
    ("euler", "karras", None, "EulerDiscrete", {"use_karras_sigmas": True}),
    ("euler", "exponential", None, "EulerDiscrete", {"use_exponential_sigmas": True}),
    ("euler_a", "trailing", None, "EulerAncestralDiscrete", TRAILING),
    ("heun", "trailing", None, "HeunDiscrete", TRAILING),
    ("ddim", None, 0.0, "DDIM", DDIM | {"steps_offset": 1}),
    ("ddim_trailing", None, 0.0, "DDIM", DDIM | TRAILING),
    ("ddim_trailing", None, 0.7, "DDIM", DDIM | TRAILING),
    ("lcm", None, None, "LCM", {}),
    ("tcd", None, 0.0, "TCD", {}),
    ("tcd", None, 0.3, "TCD", {}),
    ("tcd", None, 1.0, "TCD", {}),
]


@pytest.mark.parametrize("prediction", ["epsilon", "v"])
@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize(("sampler", "schedule", "eta", "kind", "config"), DIFFUSERS)
def test_matches_diffusers(sampler, schedule, eta, kind, config, steps, prediction):
    def unet(x, timestep):
        return 0.8 * x + 0.2 * np.sin(x * 0.5 + timestep / 500)

    zero_snr = config.get("rescale_betas_zero_snr", False)
    if zero_snr and prediction == "epsilon":
        pytest.skip("with no signal left, the noise says nothing about the picture")
    if steps == 1 and schedule in ("karras", "exponential"):
        pytest.skip("diffusers takes this one step at the lowest level, and k-diffusion and sdnet at the highest")
    prediction_type = {"v": "v_prediction"}.get(prediction, prediction)
    theirs = getattr(diffusers, f"{kind}Scheduler")(**SD, **config, prediction_type=prediction_type)
    theirs.set_timesteps(steps)
    generator = torch.Generator().manual_seed(7)
    x = torch.randn(1, 4, 3, 5, generator=generator) * theirs.init_noise_sigma
    extra = ({} if kind == "HeunDiscrete" else {"generator": generator}) | ({} if eta is None else {"eta": eta})
    for t in theirs.timesteps:
        output = torch.from_numpy(unet(theirs.scale_model_input(x, t).numpy(), float(t)))
        x = theirs.step(output, t, x, **extra).prev_sample

    levels = Diffusion(BETAS, zero_snr, prediction)
    recipe = choose_recipe(sampler=sampler, scheduler=schedule, steps=steps, eta=eta)

    def denoise(x, sigma):
        return levels.denoised(x, unet(levels.model_input(x, sigma), levels.timestep(sigma)), sigma)

    np.testing.assert_allclose(run(recipe, denoise, levels, (1, 3, 5, 4)), x.numpy(), atol=1e-3, rtol=1e-4)


def test_every_sampler_has_an_oracle():
    recorded = {case.split()[0] for case in (*RECORDED, *OTHER_TOOLS)}
    assert recorded | {case[0] for case in DIFFUSERS} | {"uni_pc", "uni_pc_bh2"} == set(SAMPLERS)


@pytest.mark.parametrize("shift", [1.0, 3.0])
def test_euler_on_a_flow_matches_diffusers(shift):
    def network(x, sigma):
        return 0.8 * x + 0.2 * np.sin(x * 0.5 + 2 * sigma)

    theirs, flow = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift), Flow(shift)
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / 8, 8))
    x = torch.randn(1, 4, 3, 5, generator=torch.Generator().manual_seed(7))
    for t in theirs.timesteps:
        x = theirs.step(torch.from_numpy(network(x.numpy(), float(t) / 1000)), t, x).prev_sample
    recipe = choose_recipe(sampler="euler", scheduler="simple", steps=8)
    ours = run(recipe, lambda x, sigma: flow.denoised(x, network(x, sigma), sigma), flow, (1, 3, 5, 4))
    np.testing.assert_allclose(ours, x.numpy(), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name not in ("lcm", "tcd", *INEXACT)])
def test_every_sampler_turns_noise_into_the_data_of_a_flow(name):
    """The best denoiser for normal data is known. LCM and TCD are for distilled models."""
    recipe, noise, flow = choose_recipe(sampler=name, scheduler="flow", steps=200), Noise(3), Flow(3.0)
    sigmas, spread = recipe.sigmas(flow), 2.0

    def denoise(x, sigma):
        return x * ((1 - sigma) * spread**2 / ((1 - sigma) ** 2 * spread**2 + sigma**2))

    *_, (x, _) = recipe.sample(denoise, recipe.start(noise((1, 50, 50, 4)), sigmas, flow, None), sigmas, flow, noise)
    assert x.std() == pytest.approx(spread, rel=0.04)


@pytest.mark.parametrize("process", [LEVELS, Flow(3.0)], ids=["diffusion", "flow"])
@pytest.mark.parametrize("name", [name for name in SAMPLERS if name not in INEXACT])
def test_each_step_keeps_the_signal_and_noise_of_its_level(name, process):
    """With a denoiser that knows the one clean latent, what is left of x must be noise of exactly sigma."""
    recipe, noise, clean = choose_recipe(sampler=name, scheduler="simple", steps=6), Noise(3), np.float32(2)
    sigmas = recipe.sigmas(process)
    start = recipe.start(noise((1, 100, 100, 4)), sigmas, process, np.full((1, 100, 100, 4), clean))
    steps = recipe.sample(lambda x, sigma: np.full_like(x, clean), start, sigmas, process, noise)
    for (x, _), sigma in zip(steps, sigmas[1:], strict=True):
        assert x.mean() == pytest.approx(process.signal(sigma) * clean, abs=0.01 + 0.02 * sigma)
        # These two end at the lowest level, not at zero.
        assert x.std() == pytest.approx(sigma, rel=0.02, abs=0.03 if name in ("tcd", "unipc") else 1e-4)


def test_a_schedule_that_was_tuned_for_other_models_is_refused():
    with pytest.raises(SamplingError, match="another --scheduler"):
        SCHEDULES["ays"].sigmas(10, Flow())


@given(
    st.sampled_from(list(SAMPLERS)),
    st.sampled_from(list(SCHEDULES)),
    st.integers(1, 60),
    st.floats(0, 1),
    st.booleans(),
)
def test_any_combination_stays_finite(sampler, schedule, steps, eta, zero_snr):
    recipe = choose_recipe(sampler=sampler, scheduler=schedule, steps=steps, eta=eta)
    assert np.isfinite(
        run(recipe, lambda x, sigma: x / (1 + sigma**2), Diffusion(BETAS, zero_snr, tuned=LEVELS.tuned))
    ).all()


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("steps", [1, 2, 20, 51, 1000, 5000])
def test_schedules_fall_to_zero(name, steps):
    sigmas = SCHEDULES[name].sigmas(steps, LEVELS)
    assert len(sigmas) == steps + 1 and sigmas[-1] == 0 and sigmas[0] < 14.62
    assert (np.diff(sigmas) < 0).all()


@pytest.mark.parametrize(
    ("name", "timesteps"),
    [
        ("discrete", [999, 666, 333, 0]),
        ("sgm_uniform", [999, 749.25, 499.5, 249.75]),
        ("simple", [999, 749, 499, 249]),
        ("beta", [999, 823.49, 499.5, 175.51]),  # scipy.stats.beta.ppf
    ],
)
def test_timesteps_of_schedules(name, timesteps):
    assert [LEVELS.timestep(s) for s in SCHEDULES[name].sigmas(4, LEVELS)[:-1]] == pytest.approx(timesteps, abs=0.05)


@pytest.mark.parametrize(("sdxl", "table"), [(False, "StableDiffusionSigmas"), (True, "StableDiffusionXLSigmas")])
def test_align_your_steps_gives_the_published_levels(sdxl, table):
    assert SCHEDULES["ays"].sigmas(
        10, Diffusion(BETAS, tuned=TUNED_SIGMAS[Version.SDXL if sdxl else Version.SD1])
    ) == pytest.approx(diffusers.schedulers.AysSchedules[table])


def test_img2img_keeps_the_end_of_the_schedule():
    recipe = choose_recipe(steps=20)
    whole = recipe.sigmas(LEVELS)
    assert recipe.sigmas(LEVELS, 0.75) == whole[4:]
    assert recipe.sigmas(LEVELS, 0.01) == whole[-2:]
    assert recipe.sigmas(LEVELS, 0) == [0]
    assert recipe.sigmas(LEVELS, 0.5, exact_steps=10) == whole[10:]


@pytest.mark.parametrize(
    ("given", "sampler", "schedule"),
    [
        ({}, "euler", "karras"),
        ({"sampler": "Euler", "scheduler": "Automatic"}, "euler", "discrete"),
        ({"sampler": "Euler a"}, "euler_a", "discrete"),
        ({"sampler": "k_euler_ancestral", "scheduler": "SGM Uniform"}, "euler_a", "sgm_uniform"),
        ({"sampler": "dpm++2m"}, "dpm++2m", "karras"),
        ({"sampler": "DPM++ 2M SDE Karras", "scheduler": "automatic"}, "dpm++2m_sde_bt", "karras"),
        ({"sampler": "dpmpp_2m_sde"}, "dpm++2m_sde_bt", "exponential"),
        ({"sampler": "dpm++2m_sde karras"}, "dpm++2m_sde", "karras"),
        ({"sampler": "UniPC"}, "unipc", "sgm_uniform"),
        ({"sampler": "uni_pc"}, "uni_pc", "discrete"),
        ({"sampler": "DDIM Trailing"}, "ddim_trailing", "trailing"),
        ({"sampler": "DPM++ 2S a Karras", "scheduler": "Align Your Steps"}, "dpm++2s_a", "ays"),
        ({"sampler": "DDIM", "zero_snr": True}, "ddim", "trailing"),
        ({"preset": "Hyper-SD-4"}, "ddim_trailing", "trailing"),
        ({"preset": "turbo", "sampler": "euler"}, "euler", "trailing"),
    ],
)
def test_names(given, sampler, schedule):
    recipe = choose_recipe(**given)
    assert (recipe.sampler.name, recipe.schedule.name) == (sampler, schedule)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"sampler": "DPM adaptive"}, "euler_a"),
        ({"scheduler": "gits"}, "karras"),
        ({"preset": "fast"}, "lcm"),
        ({"sampler": "tcd", "eta": 2}, "0 to 1"),
    ],
)
def test_unknown_names_list_the_known(given, remedy):
    with pytest.raises(SamplingError, match=remedy):
        choose_recipe(**given)


def test_each_label_leads_back_to_its_sampler():
    assert all(choose_recipe(sampler=sampler.label).sampler is sampler for sampler in SAMPLERS.values())


def test_presets():
    assert all(choose_recipe(preset=name).guided == name.endswith(("cfg", "few-step")) for name in PRESETS)
    assert choose_recipe(preset="hyper-sd-1").eta == 1
    assert choose_recipe(preset="lcm", steps=8, cfg_scale=1.5).steps == 8


@pytest.mark.parametrize("seed", [0, 42, 2**32 + 5, 2**63 - 1])
def test_cpu_noise_is_torch_noise(seed):
    noise, generator = Noise(seed, "cpu"), torch.Generator().manual_seed(seed)
    for rows, columns in ((64, 64), (9, 11), (8, 12)):
        expected = torch.randn(1, 4, rows, columns, generator=generator).permute(0, 2, 3, 1)
        np.testing.assert_allclose(noise((1, rows, columns, 4)), expected, atol=5e-6)


def test_cuda_noise_is_a1111_noise():
    # From A1111's rng_philox.Generator: seed 0 as its documentation prints it, then a second draw of a wide seed.
    first = Noise(0, "cuda")((1, 1, 4, 3))[0, 0].T
    np.testing.assert_allclose(first[0], [-0.92466259, -0.42534415, -2.6438457, 0.14518388], atol=2e-6)
    np.testing.assert_allclose(first[2], [-1.07454231, -0.36314407, -1.67105067, 2.26550497], atol=2e-6)
    noise = Noise(2**40 + 3, "cuda")
    noise((1, 1, 1, 4))
    np.testing.assert_allclose(noise((1, 1, 1, 4)).ravel(), [-1.6722179, -1.7734295, 1.8833417, 0.6399418], atol=2e-6)
