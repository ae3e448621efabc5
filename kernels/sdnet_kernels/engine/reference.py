"""The right answer at some positions of a task's output, in numpy. It is cheap even where the whole would not be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from sdnet_kernels.backend import Task
from sdnet_kernels.fused import FusedAttention, FusedConv, FusedGroupNorm, MergeMoments, Moments, Rows
from sdnet_proto import ops

Positions = tuple[np.ndarray, np.ndarray, np.ndarray]  # batch item, row and column of each


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


_GRID = np.linspace(-6, 6, 4097)
_NORMAL_CDF = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in _GRID])


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * np.interp(x, _GRID, _NORMAL_CDF)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "geglu": lambda x: x[:, : x.shape[1] // 2] * _gelu(x[:, x.shape[1] // 2 :]),
}


def expected(task: Task, inputs: Sequence[np.ndarray], weights: Sequence[np.ndarray], at: Positions) -> np.ndarray:
    """One row of channels for each position."""
    n, y, x = at

    def here(index: int) -> np.ndarray:
        return inputs[index][at].astype(np.float32)

    def vector(index: int) -> np.ndarray:
        return inputs[index][n % len(inputs[index]), 0, 0].astype(np.float32)

    match op := task.op:
        case FusedConv():
            result = _convolved(op, inputs[0], weights, at)
            if op.shift_start is not None:
                result += vector(1)[:, op.shift_start : op.shift_start + result.shape[1]]
            return _ACTIVATIONS[op.activation](result) + (here(-1) if op.residual else 0)
        case FusedAttention():
            return _attended(op, inputs, at)
        case FusedGroupNorm():
            moments = (inputs[1] if len(inputs) == 2 else _moments(inputs[0], op.groups))[n, 0]
            mean, variance = moments.astype(np.float32).repeat(task.output.c // op.groups, 1).transpose(2, 0, 1)
            return _ACTIVATIONS[op.activation](
                (here(0) - mean) / np.sqrt(variance + op.epsilon) * weights[0] + weights[1]
            )
        case Moments(groups):
            return _moments(inputs[0], groups)[at]
        case MergeMoments(share):
            (mean_a, variance_a), (mean_b, variance_b) = here(0).T, here(1).T
            variance = (1 - share) * variance_a + share * variance_b + share * (1 - share) * (mean_a - mean_b) ** 2
            return np.stack([(1 - share) * mean_a + share * mean_b, variance], 1)
        case ops.LayerNorm(epsilon):
            centred = here(0) - here(0).mean(1, keepdims=True)
            return centred / np.sqrt(centred.var(1, keepdims=True) + epsilon) * weights[0] + weights[1]
        case Rows(start):
            return np.concatenate(inputs, 1)[n, y + start, x]
        case ops.Activation(kind):
            return _ACTIVATIONS[kind](here(0))
        case ops.Geglu():
            return _ACTIVATIONS["geglu"](here(0))
        case ops.Affine(factor, offset):
            return here(0) * factor + offset
        case ops.Slice(start, count):
            return here(0)[:, start : start + count]
        case ops.Upsample():
            return inputs[0][n, y // 2, x // 2]
        case ops.Repeat():
            return inputs[0][0, y, x]
        case ops.Add():
            return here(0) + here(1)
        case ops.Shift():
            return here(0) + vector(1)
        case ops.Scale():
            return here(0) * vector(1)
        case ops.Concat():
            return np.concatenate([here(0), here(1)], 1)
    raise NotImplementedError(op)


def _convolved(op: FusedConv, picture: np.ndarray, weights: Sequence[np.ndarray], at: Positions) -> np.ndarray:
    n, y, x = (index[:, None, None] for index in at)
    taps = np.arange(weights[0].shape[-1])
    rows, columns = y * op.stride - op.padding[0] + taps[:, None], x * op.stride - op.padding[1] + taps
    height, width = op.upsample or picture.shape[1:3]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    zoom = 2 if op.upsample else 1
    patches = picture[n, rows.clip(0, height - 1) // zoom, columns.clip(0, width - 1) // zoom].astype(np.float32)
    flat = (patches * inside[..., None]).transpose(0, 3, 1, 2).reshape(len(patches), -1)
    return flat @ weights[0].reshape(len(weights[0]), -1).T + sum(weights[1:])


def _attended(op: FusedAttention, inputs: Sequence[np.ndarray], at: Positions) -> np.ndarray:
    q, k, v = (values[..., start : start + op.width] for values, start in zip(inputs, op.starts, strict=True))
    size = op.width // op.heads

    def by_head(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(-1, op.heads, size).transpose(1, 0, 2)

    result = np.empty((len(at[0]), op.width), np.float32)
    for item in np.unique(at[0]):
        mine = at[0] == item
        y, x = at[1][mine], at[2][mine]
        scores = by_head(q[item, y, x]) @ by_head(k[item]).transpose(0, 2, 1) / math.sqrt(size)
        if op.causal:
            scores[:, np.arange(scores.shape[2]) > (y * q.shape[2] + x)[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(2, keepdims=True))
        mixed = shares / shares.sum(2, keepdims=True) @ by_head(v[item])
        result[mine] = mixed.transpose(1, 0, 2).reshape(-1, op.width)
    return result


def _moments(values: np.ndarray, groups: int) -> np.ndarray:
    batch, _, _, channels = values.shape
    sums = np.zeros((2, batch, channels))
    for row in values.transpose(1, 0, 2, 3):  # a row at a time, to make no second copy of a large tensor
        wide = row.astype(np.float32)
        sums += wide.sum(1), np.square(wide).sum(1)
    mean, square = sums.reshape(2, batch, 1, groups, -1).sum(-1) / (values[0].size // groups)
    return np.stack([mean, square - mean**2], -1)
