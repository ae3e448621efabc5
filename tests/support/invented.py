"""Invented devices and full-size workloads, for the planner and the scheduler. Nothing here computes."""

from functools import cache

import numpy as np
from PIL import Image

from sdnet import Control, Options
from sdnet.families import families
from sdnet.families.binding import synthetic_weights
from sdnet.families.dit.model import Dit
from sdnet.families.sd.synthetic import synthetic_controlnet, synthetic_model
from sdnet.families.z_image import ZImageModel
from sdnet.families.z_image.controlnet import FunConfig, Version, controlnet_graph
from sdnet.families.z_image.network import StepSizes
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.request import read_request
from sdnet.planning.device import DeviceProfile
from sdnet.runs import graph_of
from sdnet_proto.reports import Speed
from sdnet_proto.sizes import GIB

MBIT = 1e6 / 8
SD15_BYTES = {"clip": 170e6, "unet": 1719e6, "vae": 99e6, "controlnet1": 723e6, "controlnet2": 723e6}


def speed(tflops, dtype="f16"):
    flops = tflops * 1e12
    # The products are a little quicker than the whole step, which also has norms and passes over the weights.
    wide, weights = 1.05 * flops, flops / 40
    return Speed(dtype, flops, flops, flops, flops / 20, 5e-6, 2e9, *(wide, weights) * 3, wide)


def device(name, tflops, *, gib=8.0, mbit=1000, cold=False, dtype="f16", wifi=False, **others):
    """Unless `cold`, it holds the weights on disk. With `wifi`, all such devices' traffic shares the link's rate."""
    if wifi:
        others = {"hub_bytes_per_second": mbit * MBIT, "shares_medium": True, **others}
    missing = SD15_BYTES if cold else {}
    return DeviceProfile(name, speed(tflops, dtype), int(gib * GIB), mbit * MBIT, 0.001, missing, **others)


@cache
def _controlnet(model, seed):
    """Z-Image's is the full Fun Union 2.1."""
    if not isinstance(model, ZImageModel):
        return synthetic_controlnet(model, seed)
    config, sizes = FunConfig(Version.MENDED, tuple(range(0, 30, 2)), True), StepSizes(2, 2, 1, 1, False)
    weights = synthetic_weights(
        lambda weights: controlnet_graph(model.denoiser, Dit(config, weights), 0, sizes), str(seed), model.quantise
    )
    return Dit(config, weights)


_sd15 = cache(synthetic_model)


class _OneModel(ModelCache):
    def __init__(self, model):
        self._model = model

    def model(self, options):
        return self._model

    def controlnet(self, name, model):
        return _controlnet(model, int(name))


def workload(controlnets=0, *, model=None, side=512, height=None, calls=20, guided=True, control_end=1.0, pictures=1):
    """Of SD 1.5 unless `model` is given. The ControlNets have made-up weights."""
    controls = tuple(Control(str(seed), Image.new("RGB", (8, 8)), end=control_end) for seed in range(controlnets))
    size = {"width": side, "height": height or side}
    options = Options(steps=calls, cfg_scale=7 if guided else 1, controls=controls, batch_count=pictures, **size)
    request = read_request(options, _OneModel(model or _sd15()))
    return request.plan_request(range(pictures)).workload


@cache
def _synthetic(name, quantise):
    return next(each for each in families() if name in each.synthetic_names).synthetic(name, quantise)


def transformer(name="klein", quantise="q4_0", **settings):
    return workload(model=_synthetic(name, quantise), **{"calls": 4, "guided": False, **settings})


def inputs_for(phase):
    """Made-up values for all that the phase's runs read, between 0 and 1."""
    rng, inputs = np.random.default_rng(0), [op for run in phase.runs for op in graph_of(run.blueprint).inputs.values()]
    return {op.name: rng.random(op.dims, np.float32) for op in inputs if op.lifetime != "late"}
