"""Measures a device's speed at the kinds of work that Stable Diffusion and transformers do, for the planner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sdnet_kernels.backend import BufferRegion, KernelTask, Precision, aligned, tensor_bytes
from sdnet_kernels.engine.memory import Allocator
from sdnet_kernels.engine.probes import NoVariant, Prober
from sdnet_proto.errors import DeviceError
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedAttention, FusedConv, FusedGroupNorm
from sdnet_proto.ops import Op, Shape
from sdnet_proto.reports import Speed
from sdnet_proto.weights import Dims

# These are sides and channels, up to the first level of the SD 1.5 UNet. A fast device needs the larger ones.
SIZES = ((8, 32), (16, 160), (32, 320), (64, 320))
ENOUGH_SECONDS = 0.02

# A transformer is measured at klein's width, or at half of it on a device that is slow or short of memory.
WIDTHS = (3072, 1536)
SLOW_FLOPS = 30e9
FEW_ROWS = 16
MANY_ROWS = (384, 1152, 3456)  # Every kernel's tiles divide these.
HEAD_CHANNELS = 128

Shaped = tuple[Op, Sequence[Shape], Sequence[Dims]]


def _conv(x: Shape) -> Shaped:
    return FusedConv(padding=(1, 1, 1, 1)), [x], [(x.c, x.c, 3, 3), (x.c,)]


def _linear(x: Shape) -> Shaped:
    return FusedConv(), [x], [(3 * x.c, x.c, 1, 1), (3 * x.c,)]


def _attention(x: Shape) -> Shaped:
    return FusedAttention(max(1, x.c // 40), False, x.c), [x] * 3, []


def _norm(x: Shape) -> Shaped:
    return FusedGroupNorm(32, 1e-5, "silu"), [x], [(x.c,)] * 2


def measure_speed(prober: Prober, allocator: Allocator, dtype: str) -> Speed:
    def timed(make: Callable[[Shape], Shaped], sizes: Sequence[tuple[int, int]] = SIZES) -> tuple[KernelTask, float]:
        measured = None
        for side, channels in sizes:
            op, inputs, weights = make(Shape(2, side, side, channels))
            task = KernelTask(op, tuple(inputs), tuple(weights), op.shape(inputs, weights), Precision(dtype, dtype))
            if tensor_bytes(task.output, dtype) > allocator.limit:
                break
            # Only the last size counts, so the variants race for a moment at most.
            times = prober.race(task, time.monotonic() + (prober.allowance / 40 if side > 16 else 0))
            if not times:
                break
            measured = task, min(times.values())
            if measured[1] > ENOUGH_SECONDS:
                break
        if measured is None:
            raise DeviceError(f"{allocator.backend.device.name} could not be measured: no kernel both fits and works")
        return measured

    products = [timed(make) for make in (_conv, _linear, _attention)]
    conv, linear, attention = (task.flops / seconds for task, seconds in products)
    norm, seconds = timed(_norm)
    traffic = 2 * tensor_bytes(norm.output, dtype) / seconds
    launch = timed(_linear, [(1, 32)])[1]
    return Speed(dtype, conv, linear, attention, traffic, launch, _load_rate(allocator, products[0][0]))


def measure_wide_rates(prober: Prober, allocator: Allocator, speed: Speed) -> dict[str, float]:
    """The fields of `Speed` at a transformer's widths. There are none if the device has no room for such a product."""
    dtype = speed.dtype
    plain = Precision(dtype, dtype)
    precisions = {
        "wide": Precision(dtype, dtype, half_sums="short"),
        "quantised": Precision(dtype, "q8_0", half_sums="short"),
        "rounded": Precision(dtype, "q4_0", may_round=True, half_sums="short"),
    }
    for width in WIDTHS[1:] if speed.linear_flops < SLOW_FLOPS else WIDTHS:
        rates: dict[str, float] = {}
        for name, precision in precisions.items():
            if not (measured := _product_rates(prober, allocator, width, precision)):
                break
            rates[f"{name}_flops"], rates[f"{name}_weights_per_second"] = measured
        else:
            op = FusedAttention(width // HEAD_CHANNELS, False, width)
            shapes = (Shape(1, rows, 1, width) for rows in MANY_ROWS)
            if timed := _long_enough(prober, allocator, (KernelTask(op, (x, x, x), (), x, plain) for x in shapes)):
                task, seconds = timed
                rates["wide_attention_flops"] = task.flops / seconds
            return rates
    return {}


def _product_rates(
    prober: Prober, allocator: Allocator, width: int, precision: Precision
) -> tuple[float, float] | None:
    """The FLOPs and the weights a second of a square product, from its times with few rows and with many."""

    def product(rows: int) -> KernelTask:
        x = Shape(1, rows, 1, width)
        return KernelTask(FusedConv(), (x,), ((width, width, 1, 1),), x, precision)

    many = _long_enough(prober, allocator, map(product, MANY_ROWS))
    few = many and _long_enough(prober, allocator, [product(FEW_ROWS)])
    if not many or not few:
        return None
    (large, large_seconds), (small, small_seconds) = many, few
    flop_seconds = (large_seconds - small_seconds) / (large.flops - small.flops)
    # The bounds keep a disturbed timing from making either part negative.
    pass_seconds = min(max(small_seconds - small.flops * flop_seconds, small_seconds / 20), large_seconds / 2)
    return large.flops / (large_seconds - pass_seconds), width * width / pass_seconds


def _long_enough(prober: Prober, allocator: Allocator, tasks: Iterable[KernelTask]) -> tuple[KernelTask, float] | None:
    """Times ever larger tasks until one takes long enough to show the device's rate, and returns the last that ran."""
    measured = None
    for task in tasks:
        if tensor_bytes(task.output, task.output_dtype) > allocator.limit:
            break
        try:
            times = prober.race(task, time.monotonic() + prober.allowance / 40)
        except NoVariant:
            break
        if not times:
            break
        measured = task, min(times.values())
        if measured[1] > ENOUGH_SECONDS:
            break
    return measured


def _load_rate(allocator: Allocator, task: KernelTask) -> float:
    backend = allocator.backend
    layout = min((variant.layouts(task)[0] for variant in backend.variants(task)), key=lambda layout: layout.nbytes)
    # With a key, it comes from where a streamed weight does on a device that has a storage of its own.
    weight = HostTensor(np.ones(task.weights[0], np.float16), "f16", key=f"ones {task.weights[0]}")
    region = allocator.allocate(aligned(layout.nbytes))

    def least_seconds(work: Callable[[], object]) -> float:
        best = math.inf
        for _ in range(3):
            start = time.perf_counter()
            work()
            backend.synchronize()
            best = min(best, time.perf_counter() - start)
        return best

    try:
        storing = least_seconds(lambda: backend.store(BufferRegion(region.buffer, 0, layout.nbytes), layout, weight))
    finally:
        allocator.release(region)
    waiting = least_seconds(lambda: None)  # a round trip, if the device is at the end of a link
    return weight.data.nbytes / max(storing - waiting, storing / 10)
