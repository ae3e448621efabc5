"""The norms and gates of transformers, a block of rows at a time in f32 scratch space."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from sdnet_kernels.backend import Task
from sdnet_kernels.pytorch.blocks import Block, row_blocks
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views
from sdnet_kernels.pytorch.views import Parts, front
from sdnet_proto.fused import JoinedSwiGlu
from sdnet_proto.transformer_ops import AdaNorm, GatedAdd, Rotary, SwiGlu


def _rms_norm(x: torch.Tensor, epsilon: float, factors: torch.Tensor) -> None:
    """In place, over the last axis."""
    factors = torch.linalg.vector_norm(x, dim=-1, keepdim=True, out=front(factors, (*x.shape[:-1], 1)))
    x.mul_(factors.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_())


class Transformer(TorchVariant):
    name = "transformer"

    def accepts(self, task: Task) -> bool:
        return isinstance(task.op, AdaNorm | Rotary | SwiGlu | JoinedSwiGlu | GatedAdd)

    def _blocks(self, task: Task) -> list[Block]:
        y = task.output
        return row_blocks(y.n, y.pixels, 4 * y.c, self.block_bytes)

    def scratch(self, task: Task) -> Parts:
        op, rows = task.op, self._blocks(task)[0].lines
        size = 0 if isinstance(op, GatedAdd) else rows * task.output.c
        if isinstance(op, Rotary):
            return {"x": ("f32", size), "other": ("f32", size), "rows": ("f32", size // task.inputs[1].c)}
        return {"x": ("f32", size), "rows": ("f32", rows * isinstance(op, AdaNorm))}

    def hidden_bytes(self, task: Task) -> int:
        """A processor widens the 16-bit operand of a mixed operation first."""
        narrow = task.precision.activations != "f32" and not isinstance(task.op, GatedAdd)
        return 4 * self._blocks(task)[0].lines * task.output.c * narrow

    def steps(self, task: Task, views: Views) -> Iterator[Action]:
        y = task.output
        inputs = [x.flatten(1, 2).expand(y.n, y.pixels, -1) for x in views.inputs]
        for block in self._blocks(task):
            yield partial(self._compute, task, views, [x[block] for x in inputs], views.output.flatten(1, 2)[block])

    @staticmethod
    def _compute(task: Task, views: Views, inputs: list[torch.Tensor], out: torch.Tensor) -> None:
        if isinstance(task.op, GatedAdd):
            torch.addcmul(inputs[0], inputs[1], inputs[2], out=out)
            return
        if isinstance(task.op, JoinedSwiGlu):
            first, out = out.tensor_split([task.inputs[2].c], -1)
            first.copy_(inputs[2])
        scratch = views.scratch
        x = front(scratch["x"], out.shape).copy_(inputs[0])
        match task.op:
            case SwiGlu(factor) | JoinedSwiGlu(factor):
                torch.ops.aten.silu_(x).mul_(inputs[1])
                if factor != 1:
                    x.mul_(factor)
            case AdaNorm(epsilon, centred):
                if centred:
                    x.sub_(torch.mean(x, -1, keepdim=True, out=front(scratch["rows"], (*x.shape[:-1], 1))))
                _rms_norm(x, epsilon, scratch["rows"])
                for gain in views.weights:
                    x.mul_(gain)
                for scale in inputs[1:2]:
                    x.addcmul_(x, scale[:, :1])
                for shift in inputs[2:]:
                    x.add_(shift[:, :1])
            case Rotary(epsilon, halves):
                heads = x.unflatten(-1, (-1, inputs[1].shape[-1]))
                for gain in views.weights:
                    _rms_norm(heads, epsilon, scratch["rows"])
                    heads.mul_(gain)
                x = front(scratch["other"], out.shape)
                (a, b), (first, second) = (
                    each.chunk(2, -1) if halves else (each[..., ::2], each[..., 1::2])
                    for each in (heads, x.view_as(heads))
                )
                cos, sin = inputs[1].unsqueeze(2).chunk(2, -1)
                first.copy_(a).mul_(cos).addcmul_(b, sin, value=-1)
                second.copy_(b).mul_(cos).addcmul_(a, sin)
        out.copy_(x)
