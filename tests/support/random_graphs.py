"""Seeded graphs that mix every operation, for properties that must hold for any graph."""

import math

import numpy as np

from sdnet_proto import ops
from sdnet_proto.graph import Builder
from sdnet_proto.weights import from_array


def weight(rng, *shape, gain=1.0):
    return from_array((gain * rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))).astype(np.float16))


def inputs_for(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}


def random_graph(seed, length=14):
    rng, b = np.random.default_rng(seed), Builder("unet")

    def pick(options):
        return options[rng.integers(len(options))]

    def linear(x, channels, bias=True):
        return b.linear(x, weight(rng, channels, x.shape.c), weight(rng, channels) if bias else None)

    def conv(x, channels=None):
        size, channels = pick([1, 3, 3, 3, 5]), channels or pick([4, 6, 8, 16])
        odd = min(x.shape.h, x.shape.w) >= size and rng.random() < 0.4
        padding = [int(pad) for pad in rng.integers(0, size, 4)] if odd else ()
        filters = weight(rng, channels, x.shape.c, size, size)
        return b.conv2d(x, filters, weight(rng, channels), pick([1, 1, 2]) if odd else 1, padding)

    def residual(x):
        h = b.activation(b.group_norm(x, weight(rng, x.shape.c), weight(rng, x.shape.c), 2, 1e-5), "silu")
        h = b.conv2d(h, weight(rng, x.shape.c, x.shape.c, 3, 3))
        return b.shift(h, linear(time, x.shape.c)) + x

    def attention(x):
        context = pick([x, text]) if x.shape.pixels < 80 else text
        q, k, v = (linear(source, 8, bias=False) for source in (x, context, context))
        return b.attention(q, k, v, pick([1, 2]), causal=context is x and rng.random() < 0.2)

    def upsample(x):
        if x.shape.pixels > 200:
            return conv(x)
        doubled = b.upsample(x, 2 * x.shape.h - pick([0, 1]), 2 * x.shape.w - pick([0, 1]))
        return pick([conv, lambda same: same])(doubled)

    def skip(x):
        return b.concat(x, pick([other for other in values if other.shape[1:3] == x.shape[1:3]]))

    layers = [
        *(conv, residual, attention, upsample, skip),
        lambda x: b.activation(conv(x), pick(list(ops.ACTIVATIONS))),
        lambda x: b.geglu(linear(x, 12)),
        lambda x: b.layer_norm(x, weight(rng, x.shape.c), weight(rng, x.shape.c)),
        lambda x: b.affine(b.slice(conv(x, 8), 1, 6), 0.5, 0.25),
        lambda x: b.scale(x, strength) + b.input(f"extra{len(values)}", x.shape, pick(["job", "step", "late"])),
    ]
    batch = pick([1, 2, 3])
    time, strength = b.input("time", (pick([1, batch]), 1, 1, 6)), b.input("strength", (1, 1, 1, 1))
    text = b.input("text", (batch, 5, 1, 6), "job")
    values = [b.input("x", (1, int(rng.integers(3, 24)), int(rng.integers(2, 9)), 4), pick(["job", "step"]))]
    for _ in range(length):
        b.begin_block()
        values.append(pick(layers)(values[-1]))
    return b.finish(y=values[-1], other=pick(values))


def random_transformer(seed, length=8):
    """Sequences that are stacked, sliced and mixed, also in ways that no token can compute by itself."""
    rng, b = np.random.default_rng(seed), Builder("unet")
    batch = int(rng.integers(1, 3))

    def pick(options):
        return options[rng.integers(len(options))]

    def linear(x, channels=8):
        return b.linear(x, weight(rng, channels, x.shape.c))

    def given(rows, lifetime="job", channels=8):
        return b.input(f"x{rng.integers(1 << 40)}", (pick([1, batch]), rows, 1, channels), lifetime)

    def attention(x):
        keys = pick([x, x, b.stack(x, text), b.stack(pick(values), x), text])
        q, k = (b.rotary(linear(each), given(each.shape.h, channels=4), None, 1e-6) for each in (x, keys))
        counts = b.affine(given(pick([1, x.shape.h]), channels=1), 0)
        limits = b.concat(counts, b.affine(counts, 1, int(rng.integers(1, keys.shape.h + 1))))
        causal = keys is x and rng.random() < 0.2
        visible = None if causal else pick([None, limits])
        return linear(b.headroom(b.attention(q, k, linear(keys), 2, causal, visible), 4)) + x

    def window(x):
        start = int(rng.integers(x.shape.h))
        return b.rows(x, start, int(rng.integers(1, x.shape.h - start + 1)))

    def turned(x):
        return b.stack(b.rows(x, 1, x.shape.h - 1), b.rows(x, 0, 1)) + x if x.shape.h > 1 else x

    layers = [
        *(attention, attention, window, turned),
        lambda x: b.gated_add(x, linear(b.swiglu(*(linear(b.ada_norm(x, 1e-6, time)) for _ in "ab"))), time),
        lambda x: b.stack(*pick([(x, text), (linear(pick(values)), x)])),
        lambda x: b.group_norm(x, weight(rng, 8), weight(rng, 8), 2, 1e-5),
        lambda x: b.conv2d(x, weight(rng, 8, 8, 3, 3)),
        lambda x: b.headroom(x, 16),
    ]
    time, text = linear(given(1, "step")), linear(given(int(rng.integers(1, 9))))
    values = [linear(given(int(rng.integers(2, 40)), "step"))]
    for _ in range(length):
        b.begin_block()
        values.append(pick(layers)(values[-1]))
    return b.finish(y=values[-1], other=pick(values))


def small_unet(side=16, channels=32, blocks=3, gain=1.0, score_gain=1.0, batch=2):
    """Residual blocks and attention with real proportions. The gains push activations or scores past f16's range."""
    rng, b = np.random.default_rng(1), Builder("unet")

    def norm(x):
        return b.activation(b.group_norm(x, weight(rng, channels), weight(rng, channels), 8, 1e-5), "silu")

    def conv(x, out=channels, gain=1.0):
        return b.conv2d(x, weight(rng, out, x.shape.c, 3, 3, gain=gain), weight(rng, out))

    text = b.input("text", (batch, 7, 1, 16), "job")
    x = conv(b.input("x", (batch, side, side, 4)))
    for _ in range(blocks):
        x = conv(conv(norm(x), gain=gain), gain=gain) + x
        q = b.linear(norm(x), weight(rng, channels, channels, gain=score_gain))
        k, v = (b.linear(text, weight(rng, channels, 16, gain=g)) for g in (score_gain, 1.0))
        x = b.linear(b.attention(q, k, v, 2), weight(rng, channels, channels)) + x
    return b.finish(y=conv(norm(x), 4))
