"""Writes k_diffusion.json: what k-diffusion's samplers make of a small problem.

k-diffusion brings a dozen training libraries, so the tests read this record instead. To make it again:

    pip install --no-deps k-diffusion==0.1.1.post1 scipy
    python tests/coordinator/sampling/k_diffusion_record.py
"""

import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

SAMPLERS = {
    "euler": "euler",
    "euler_a": "euler_ancestral",
    "heun": "heun",
    "lms": "lms",
    "dpm2": "dpm_2",
    "dpm2_a": "dpm_2_ancestral",
    "dpm++2m": "dpmpp_2m",
    "dpm++2m_sde": "dpmpp_2m_sde",
    "dpm++2s_a": "dpmpp_2s_ancestral",
    "dpm++sde": "dpmpp_sde",
}


def load_sampling_alone():
    package = ModuleType("k_diffusion")
    package.__path__ = list(importlib.util.find_spec("k_diffusion").submodule_search_locations)
    package.utils = SimpleNamespace(append_dims=lambda x, dims: x[(...,) + (None,) * (dims - x.ndim)])
    sys.modules.update(k_diffusion=package, torchsde=ModuleType("torchsde"), torchdiffeq=SimpleNamespace(odeint=None))
    return importlib.import_module("k_diffusion.sampling")


class BrownianPath:
    """Stands in for torchsde's tree. It draws one seeded increment for each new stretch of sigma."""

    def __init__(self, seed):
        self.generator, self.start = torch.Generator().manual_seed(seed), None

    def draw(self):
        return torch.randn(1, 4, 2, 2, generator=self.generator)

    def __call__(self, high, low):
        if high != self.start:
            self.start, self.reached, self.total = high, high, 0
        self.total, self.reached = self.total + self.draw() * (self.reached - low).sqrt(), low
        return self.total / (high - low).sqrt()


def main():
    sampling = load_sampling_alone()
    sigmas, results = sampling.get_sigmas_karras(7, 0.0291675, 14.614642), {}
    for name, theirs in SAMPLERS.items():
        for eta in (1.0, 0.5) if "ancestral" in theirs or "sde" in theirs else (None,):
            path = BrownianPath(7)
            x = getattr(sampling, f"sample_{theirs}")(
                lambda x, sigma: torch.tanh(x / (1 + sigma)) + 0.1 * torch.sin(sigma),
                path.draw() * sigmas[0],
                sigmas,
                disable=True,
                **({"eta": eta, "noise_sampler": path} if eta else {}),
            )
            results[f"{name} {eta or 0}"] = [round(value, 6) for value in x.flatten().tolist()]
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(values)}" for key, values in results.items())
    Path(__file__).with_name("k_diffusion.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
