"""Schedules, samplers and noise, in numpy. Latents are f32 with channels last.

recipe = choose_recipe(sampler="DPM++ 2M Karras", steps=20)
levels, noise = NoiseLevels(model.betas, model.zero_snr), Noise(seed, "cpu")
sigmas = recipe.sigmas(levels)

def denoise(x, sigma):
    output = unet(scale_input(x, sigma), levels.timestep(sigma))
    return to_denoised(x, output, sigma, model.prediction)

for x, denoised in recipe.sample(denoise, recipe.start(noise(shape), sigmas), sigmas, levels, noise):
    ...
"""

from sdnet.sampling.levels import NoiseLevels, scale_input, to_denoised
from sdnet.sampling.noise import Noise
from sdnet.sampling.recipe import PRESETS, SAMPLERS, Recipe, Sampler, SamplingError, choose_recipe, guess_preset
from sdnet.sampling.samplers import Denoiser, Step
from sdnet.sampling.schedules import SCHEDULES, Schedule

__all__ = [
    "PRESETS",
    "SAMPLERS",
    "SCHEDULES",
    "Denoiser",
    "Noise",
    "NoiseLevels",
    "Recipe",
    "Sampler",
    "SamplingError",
    "Schedule",
    "Step",
    "choose_recipe",
    "guess_preset",
    "scale_input",
    "to_denoised",
]
