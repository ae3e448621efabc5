"""What each operation means, in plain torch: the standard that back ends, rewrites and networks are held to."""

import numpy as np
import torch
import torch.nn.functional as F

from sdnet_proto import fused, ops, transformer_ops
from sdnet_proto.evaluate import evaluate

ACTIVATIONS = {
    "": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "tanh": torch.tanh,
    "geglu": lambda x: x.chunk(2, -1)[0] * F.gelu(x.chunk(2, -1)[1]),
}


def _planar(function, x):
    return function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _conv(op, x, weights):
    top, left, bottom, right = op.padding
    return _planar(lambda p: F.conv2d(F.pad(p, (left, right, top, bottom)), *weights, stride=op.stride), x)


def _upsample(x, size):
    return _planar(lambda p: F.interpolate(p, size=size, mode="nearest"), x)


def _attention(op, q, k, v, limits=None):
    split = [t.flatten(1, 2).unflatten(-1, (op.heads, -1)).transpose(1, 2) for t in (q, k, v)]
    counts = None if limits is None else (limits.flatten(1, 2) @ limits.new_tensor([256, 1]))[:, None, :, None]
    mask = None if limits is None else torch.arange(split[1].shape[2]) < counts
    return F.scaled_dot_product_attention(*split, mask, is_causal=op.causal).transpose(1, 2).reshape(q.shape)


def _rotary(op, x, table, gain):
    cos, sin = table.unsqueeze(3).chunk(2, -1)
    heads = x.unflatten(-1, (-1, table.shape[-1]))
    heads = F.rms_norm(heads, gain[0].shape, gain[0], op.epsilon) if gain else heads
    pairs = torch.complex(*(heads.chunk(2, -1) if op.halves else heads.unflatten(-1, (-1, 2)).unbind(-1)))
    turned = pairs * torch.complex(cos, sin)
    return (torch.cat([turned.real, turned.imag], -1) if op.halves else torch.view_as_real(turned)).reshape(x.shape)


def _rearranged(op, x):
    groups = x.contiguous().clone().reshape(x.shape[0] * x.shape[1] // op.rows[0], -1)
    view = groups.as_strided((len(groups), *op.dims), (groups.shape[1], *op.strides), op.start)
    return view.reshape(len(x), -1, op.columns, op.channels)


def apply(op, inputs, weights):
    x = inputs[0]
    match op:
        case ops.Conv2d():
            return _conv(op, x, weights)
        case fused.FusedConv():
            y = _conv(op, _upsample(x, op.upsample) if op.upsample else x, weights)
            if op.shift_start is not None:
                y = y + inputs[1][..., op.shift_start : op.shift_start + y.shape[-1]]
            y = ACTIVATIONS[op.activation](y)
            return y + inputs[-1] if op.residual else y
        case fused.FusedGroupNorm() if len(inputs) == 2:
            mean, variance = inputs[1].repeat_interleave(x.shape[-1] // op.groups, 2).unsqueeze(1).unbind(-1)
            return ACTIVATIONS[op.activation]((x - mean) * (variance + op.epsilon).rsqrt() * weights[0] + weights[1])
        case ops.GroupNorm() | fused.FusedGroupNorm():
            y = _planar(lambda p: torch.group_norm(p.contiguous(), op.groups, *weights, op.epsilon), x)
            return ACTIVATIONS[getattr(op, "activation", "")](y)
        case fused.Moments():
            grouped = x.unflatten(-1, (op.groups, -1))
            return torch.stack([grouped.mean((1, 2, 4)), grouped.var((1, 2, 4), correction=0)], -1).unsqueeze(1)
        case fused.MergeMoments(share):
            (mean_a, var_a), (mean_b, var_b) = x.unbind(-1), inputs[1].unbind(-1)
            variance = (1 - share) * var_a + share * var_b + share * (1 - share) * (mean_a - mean_b) ** 2
            return torch.stack([(1 - share) * mean_a + share * mean_b, variance], -1)
        case fused.Rows(start, count):
            return torch.cat(inputs, 1)[:, start : start + count]
        case ops.LayerNorm():
            return F.layer_norm(x, x.shape[-1:], *weights, op.epsilon)
        case ops.Attention():
            return _attention(op, *inputs)
        case fused.FusedAttention():
            parts = (t[..., s : s + op.width] for t, s in zip(inputs[:3], op.starts, strict=True))
            return _attention(op, *parts, *inputs[3:])
        case ops.Rearrange():
            return _rearranged(op, x)
        case transformer_ops.AdaNorm(epsilon, centred):
            y = F.layer_norm(x, x.shape[-1:], eps=epsilon) if centred else F.rms_norm(x, x.shape[-1:], eps=epsilon)
            scale, shift, *_ = *inputs[1:], 0, 0
            return y * (weights[0] if weights else 1) * (1 + scale) + shift
        case transformer_ops.Rotary():
            return _rotary(op, *inputs, weights)
        case transformer_ops.Glu(factor, swish):
            return (F.silu(x) if swish else x.sigmoid()) * inputs[1] * factor
        case fused.JoinedSwiGlu(factor):
            return torch.cat([inputs[2], F.silu(x) * inputs[1] * factor], -1)
        case transformer_ops.GatedAdd():
            return x + inputs[1] * inputs[2]
        case transformer_ops.Headroom() | transformer_ops.Send() | ops.Pixels():
            return x
        case ops.Activation(kind):
            return ACTIVATIONS[kind](x)
        case ops.Geglu():
            return ACTIVATIONS["geglu"](x)
        case ops.Affine(factor, offset):
            return x * factor + offset
        case ops.Slice(start, count):
            return x[..., start : start + count]
        case ops.Upsample(rows, columns):
            return _upsample(x, (rows, columns))
        case ops.Repeat(times):
            return x.repeat(times, 1, 1, 1)
        case ops.Add() | ops.Shift():
            return x + inputs[1]
        case ops.Scale():
            return x * inputs[1]
        case ops.Concat():
            return torch.cat(inputs, -1)
    raise NotImplementedError(op)


def run_nodes(nodes, read_input, wanted):
    """The values at the positions `wanted`. `read_input` is given each node that has no inputs."""
    last_use = {source: position for position, node in enumerate(nodes) for source in node.inputs}
    values = {}
    for position, node in enumerate(nodes):
        if node.inputs:
            weights = [torch.tensor(evaluate(weight).floats()) for weight in node.weights]
            # torch chooses its kernels by the strides, which would change the last bits of a value that crosses a cut.
            values[position] = apply(node.op, [values[source] for source in node.inputs], weights).contiguous()
        else:
            values[position] = torch.tensor(np.asarray(read_input(node), np.float32))
        assert values[position].shape == node.shape, node.op
        for source in set(node.inputs) - set(wanted):
            if last_use[source] == position:
                del values[source]
    return {position: values[position].numpy() for position in wanted}


def run_graph(graph, inputs):
    values = run_nodes(graph.nodes, lambda node: inputs[node.op.name], list(graph.outputs.values()))
    return {name: values[position] for name, position in graph.outputs.items()}


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return float(np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30))
