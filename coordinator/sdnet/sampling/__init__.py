"""Noise processes, schedules, samplers and noise, in numpy. Latents are f32 with channels last.

recipe, noise = choose_recipe(defaults, sampler="DPM++ 2M Karras", steps=20), Noise(seed, "cpu")
sigmas = recipe.sigmas(process)

def denoise(x, sigma):
    return process.denoised(x, network(process.model_input(x, sigma), sigma), sigma)

for x, denoised in recipe.sample(denoise, recipe.start(noise(shape), sigmas, process), sigmas, process, noise):
    ...
"""

from sdnet.sampling.catalogue import SAMPLERS, Sampler
from sdnet.sampling.noise import Noise
from sdnet.sampling.processes import Diffusion, Flow, NoiseProcess
from sdnet.sampling.recipe import NO_PRESET, PRESETS, Preset, Recipe, choose_recipe, find_sampler, find_schedule
from sdnet.sampling.samplers import Denoiser, Iterate
from sdnet.sampling.schedules import SCHEDULES, SamplingError, Schedule

__all__ = [
    "NO_PRESET",
    "PRESETS",
    "SAMPLERS",
    "SCHEDULES",
    "Denoiser",
    "Diffusion",
    "Flow",
    "Iterate",
    "Noise",
    "NoiseProcess",
    "Preset",
    "Recipe",
    "Sampler",
    "SamplingError",
    "Schedule",
    "choose_recipe",
    "find_sampler",
    "find_schedule",
]
