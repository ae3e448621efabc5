"""The samplers, by the names that stable-diffusion.cpp, A1111 and ComfyUI give them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sdnet.sampling import multistep, samplers
from sdnet.sampling.samplers import Denoiser, Iterate, SamplerContext, Sigmas

PLAIN = " plain"  # it ends the label of an SDE sampler that takes its noise from the seed's stream


@dataclass(frozen=True)
class Sampler:
    name: str  # stable-diffusion.cpp's, or else ComfyUI's
    label: str  # A1111's
    function: Callable[[Denoiser, np.ndarray, Sigmas, SamplerContext], Iterator[Iterate]]
    schedule: str  # what "automatic" means for it
    eta: float | None = None  # the default; None if it never adds noise
    order: int = 1  # calls of the denoiser in a step
    unit_start: bool = False  # it is defined on latents of unit variance, so it starts from slightly more noise
    aliases: tuple[str, ...] = ()
    brownian: bool = False  # its noise comes from a Brownian tree
    skips_penultimate: bool = False  # by default, it skips the last noise level before zero
    reads_unguided: bool = False  # it needs the negative prompt's prediction even at guidance 1
    default_schedule: str = ""  # its schedule when none is given, if that is not `schedule`
    max_eta: float = math.inf
    plain_name: str = ""  # the same sampler without the Brownian tree

    @property
    def plain(self) -> Sampler:
        """The same sampler without the Brownian tree, if there is one."""
        return SAMPLERS.get(self.plain_name, self)


_ancestral = partial(Sampler, eta=1.0)
_sde = partial(Sampler, schedule="exponential", eta=1.0, brownian=True)
_cfg_pp = partial(Sampler, function=samplers.euler_cfg_pp, schedule="discrete", reads_unguided=True)
_comfy_unipc = partial(Sampler, schedule="discrete", unit_start=True, skips_penultimate=True)

SAMPLERS: dict[str, Sampler] = {
    sampler.name: sampler
    for sampler in (
        Sampler("euler", "Euler", samplers.euler, "discrete", default_schedule="karras"),
        _ancestral("euler_a", "Euler a", samplers.euler, "discrete", aliases=("euler_ancestral",)),
        Sampler("heun", "Heun", samplers.heun, "discrete", order=2),
        Sampler("lms", "LMS", multistep.lms, "discrete"),
        Sampler("dpm2", "DPM2", samplers.dpm2, "karras", order=2),
        _ancestral("dpm2_a", "DPM2 a", samplers.dpm2, "karras", order=2, aliases=("dpm_2_ancestral",)),
        Sampler("dpm++2m", "DPM++ 2M", multistep.dpmpp_2m, "karras"),
        Sampler("dpm++2mv2", "DPM++ 2M v2", multistep.dpmpp_2m_v2, "discrete"),
        _ancestral("dpm++2m_sde", f"DPM++ 2M SDE{PLAIN}", multistep.dpmpp_2m, "exponential"),
        _sde(
            "dpm++2m_sde_bt",
            "DPM++ 2M SDE",
            multistep.dpmpp_2m,
            aliases=("dpmpp_2m_sde_gpu",),
            plain_name="dpm++2m_sde",
        ),
        _sde(
            "dpm++2m_sde_heun",
            "DPM++ 2M SDE Heun",
            partial(multistep.dpmpp_2m, heun=True),
            aliases=("dpmpp_2m_sde_heun_gpu",),
        ),
        _sde("dpm++3m_sde", "DPM++ 3M SDE", multistep.dpmpp_3m, aliases=("dpmpp_3m_sde_gpu",), skips_penultimate=True),
        _ancestral("dpm++2s_a", "DPM++ 2S a", samplers.dpmpp_2s_a, "karras", order=2, aliases=("dpmpp_2s_ancestral",)),
        _ancestral("dpm++sde", f"DPM++ SDE{PLAIN}", samplers.dpmpp_sde, "karras", order=2),
        _sde(
            "dpm++sde_bt",
            "DPM++ SDE",
            samplers.dpmpp_sde,
            schedule="karras",
            order=2,
            aliases=("dpmpp_sde_gpu",),
            plain_name="dpm++sde",
        ),
        _comfy_unipc("uni_pc", "UniPC bh1", multistep.unipc),
        _comfy_unipc("uni_pc_bh2", "UniPC bh2", partial(multistep.unipc, bh2=True)),
        Sampler("unipc", "UniPC", partial(multistep.unipc, to_zero=False), "sgm_uniform", unit_start=True),
        Sampler("ipndm", "IPNDM", multistep.ipndm, "discrete"),
        Sampler("res_multistep", "Res Multistep", multistep.res_multistep, "discrete", eta=0.0),
        _ancestral("res_multistep_ancestral", "Res Multistep a", multistep.res_multistep, "discrete"),
        Sampler("res_2s", "Res 2S", samplers.res_2s, "discrete", eta=0.0, order=2),
        _ancestral("er_sde", "ER SDE", multistep.er_sde, "discrete"),
        _cfg_pp("euler_cfg_pp", "Euler CFG++"),
        _cfg_pp("euler_a_cfg_pp", "Euler a CFG++", eta=1.0, aliases=("euler_ancestral_cfg_pp",)),
        Sampler(
            "euler_ge", "Euler GE", multistep.gradient_estimation, "discrete", eta=0.0, aliases=("gradient_estimation",)
        ),
        Sampler("ddim", "DDIM", samplers.euler, "ddim", eta=0.0, unit_start=True),
        Sampler("ddim_trailing", "DDIM Trailing", samplers.euler, "trailing", eta=0.0, unit_start=True),
        Sampler("lcm", "LCM", samplers.lcm, "lcm", unit_start=True),
        Sampler("tcd", "TCD", samplers.tcd, "lcm", eta=0.3, max_eta=1, unit_start=True),
    )
}
