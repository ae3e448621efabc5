"""The operations that only move values or combine them one by one. None of them allocates."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views
from sdnet_kernels.pytorch.views import phases
from sdnet_proto import ops
from sdnet_proto.fused import MergeMoments
from sdnet_proto.transformer_ops import Glu

aten = torch.ops.aten


def activate(kind: str, x: torch.Tensor, out: torch.Tensor) -> None:
    """Writes the activation of `x` to `out`.

    `out` must be contiguous, because oneDNN's gelu ignores its strides. For all but quick_gelu it may instead be `x`
    itself.
    """
    match kind:
        case "silu":
            aten.silu.out(x, out=out)
        case "gelu":
            aten.gelu.out(x, out=out)
        case "gelu_tanh":
            aten.gelu.out(x, approximate="tanh", out=out)
        case "quick_gelu":
            torch.mul(x, 1.702, out=out).sigmoid_().mul_(x)
        case "relu":
            torch.clamp_min(x, 0, out=out)
        case "tanh":
            torch.tanh(x, out=out)
        case _:
            raise ValueError(f"unknown activation {kind!r}")


def geglu(value: torch.Tensor, gate: torch.Tensor, out: torch.Tensor) -> None:
    activate("gelu", gate, out)
    out.mul_(value)


def copy_doubled(x: torch.Tensor, rows: slice, out: torch.Tensor) -> Iterator[Action]:
    """Fills `out` with these rows of `x` after each of its pixels is doubled."""
    for _, to_rows, from_rows in phases(rows, 0):
        for _, to_columns, from_columns in phases(slice(0, out.shape[2]), 0):
            yield partial(out[:, to_rows, to_columns].copy_, x[:, from_rows, from_columns])


def _merge_moments(a: torch.Tensor, b: torch.Tensor, share: float, out: torch.Tensor) -> None:
    torch.lerp(a, b, share, out=out)
    out[..., 1].add_((a[..., 0] - b[..., 0]).square_(), alpha=share * (1 - share))


def _copy_rows(op: ops.Rows, views: Views) -> Iterator[Action]:
    top = -op.start  # of each input, in the output's rows
    for x in views.inputs:
        first, last = max(top, 0), min(top + x.shape[1], op.count)
        if first < last:
            yield partial(views.output[:, first:last].copy_, x[:, first - top : last - top])
        top += x.shape[1]


class TorchElementwise(TorchVariant):
    name = "torch"

    def accepts(self, task: KernelTask) -> bool:
        is_simple = isinstance(task.op, ops.UnaryOp | ops.BinaryOp | MergeMoments | ops.Rows)
        return is_simple and not isinstance(task.op, Glu)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        x = views.inputs[0]
        other = views.inputs[-1]
        out = views.output
        match task.op:
            case ops.Activation(kind):
                yield partial(activate, kind, x, out)
            case ops.Geglu():
                value, gate = x.chunk(2, -1)
                yield partial(geglu, value, gate, out)
            case ops.Affine(factor, offset):
                yield partial(torch.mul, x, factor, out=out)
                if offset:
                    yield partial(out.add_, offset)
            case ops.Slice(start, count):
                yield partial(out.copy_, x.narrow(-1, start, count))
            case ops.Upsample(rows):
                yield from copy_doubled(x, slice(0, rows), out)
            case ops.Rearrange((taken, _), _, _, dims, strides, start):
                units = x.view(-1, taken * x.shape[2] * x.shape[3])
                source = units.as_strided((len(units), *dims), (units.shape[1], *strides), x.storage_offset() + start)
                yield partial(out.view(source.shape).copy_, source)
            case ops.Repeat(times):
                yield partial(torch.cat, [x] * times, out=out)
            case ops.Add() | ops.Shift():
                yield partial(torch.add, x, other, out=out)
            case ops.Scale():
                yield partial(torch.mul, x, other, out=out)
            case ops.Concat():
                yield partial(torch.cat, [x, other], -1, out=out)
            case MergeMoments(share):
                yield partial(_merge_moments, x, other, share, out)
            case ops.Rows() as op:
                yield from _copy_rows(op, views)
            case op:
                raise NotImplementedError(f"torch has no kernel for {op}")
