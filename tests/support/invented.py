"""Invented devices and full-size workloads, for the planner and the scheduler. Nothing here computes."""

from functools import cache

from sdnet.cluster import Pass, Workload
from sdnet.cluster.cost import Device
from sdnet.cluster.demand import demand_of
from sdnet.models import synthetic_controlnet, synthetic_model
from sdnet_proto.reports import Speed
from sdnet_proto.sizes import GIB

MBIT = 1e6 / 8
SD15_BYTES = {"clip": 170e6, "unet": 1719e6, "vae": 99e6, "controlnet1": 723e6, "controlnet2": 723e6}


def speed(tflops, dtype="f16"):
    flops = tflops * 1e12
    return Speed(dtype, flops, flops, flops, flops / 20, 5e-6, 2e9)


def device(name, tflops, *, gib=8.0, mbit=1000, cold=False, dtype="f16", **others):
    """Unless `cold`, it holds the weights on disk."""
    missing = SD15_BYTES if cold else {}
    return Device(name, speed(tflops, dtype), int(gib * GIB), mbit * MBIT, 0.001, missing, **others)


@cache
def _networks():
    model = synthetic_model("sd15")
    return model, tuple(synthetic_controlnet(model, seed) for seed in range(2))


def workload(controlnets=0, *, side=512, calls=20, guided=True, control_calls=(), pictures=1):
    model, nets = _networks()
    passes = (Pass(side, side, calls, guided, control_calls),)
    return Workload(model, passes, nets[:controlnets], pictures=pictures)


def demand(*args, **settings):
    return demand_of(workload(*args, **settings))
