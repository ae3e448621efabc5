"""Layer and group norms from torch's own kernels, and the norms, rotations and gates of transformers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from sdnet_kernels.backend import KernelTask, tensor_bytes
from sdnet_kernels.pytorch.elementwise import activate
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes
from sdnet_kernels.pytorch.views import RowBlock, ScratchParts, channels_last, front, length, planar, row_blocks, spans
from sdnet_proto import ops
from sdnet_proto.fused import FusedGroupNorm, JoinedSwiGlu, Moments
from sdnet_proto.transformer_ops import AdaNorm, GatedAdd, Glu, Rotary

_TINY = 1e-12  # keeps the inverse deviation of a constant channel finite


class TorchLayerNorm(TorchVariant):
    name = "layer-norm"

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, ops.LayerNorm)

    def _spans(self, task: KernelTask) -> list[slice]:
        x = task.output
        return spans(x.n * x.pixels, self.block_bytes // (x.c * item_bytes(task)))

    def hidden_bytes(self, task: KernelTask) -> int:
        return length(self._spans(task)[0]) * (task.output.c * item_bytes(task) + 8)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        assert isinstance(task.op, ops.LayerNorm)
        epsilon = task.op.epsilon
        gain, bias = views.weights

        def normalize(x: torch.Tensor, out: torch.Tensor) -> None:
            out.copy_(F.layer_norm(x, x.shape[1:], gain, bias, epsilon))

        for span in self._spans(task):
            yield partial(normalize, views.inputs[0].flatten(0, 2)[span], views.output.flatten(0, 2)[span])


class TorchWholeGroupNorm(TorchVariant):
    """torch's group norm allocates its result, so it serves only small tensors."""

    name = "group-norm-whole"

    def accepts(self, task: KernelTask) -> bool:
        x = task.output
        small = tensor_bytes(x, task.output_dtype) <= self.block_bytes
        return isinstance(task.op, FusedGroupNorm) and len(task.inputs) == 1 and small

    def hidden_bytes(self, task: KernelTask) -> int:
        y = task.output
        return 2 * tensor_bytes(y, task.output_dtype) + 16 * y.n * y.c  # CUDA first makes a planar copy

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        op = task.op
        x = planar(views.inputs[0])
        assert isinstance(op, FusedGroupNorm)

        def normalize() -> None:
            y = channels_last(torch.group_norm(x, op.groups, views.weights[0], views.weights[1], op.epsilon))
            if op.activation:
                activate(op.activation, y, views.output)
            else:
                views.output.copy_(y)

        yield normalize


def _channel_moments(x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor) -> None:
    """Finds the mean and variance of each column in f32. The batch-norm kernels do this with no f32 copy of `x`."""
    if x.is_cuda:
        found_mean, inverse_deviation = torch.batch_norm_stats(x, _TINY)
        torch.pow(inverse_deviation, -2, out=variance)
    else:
        # The running statistics are passed only because they choose the type of the results.
        found_mean, found_variance = torch.batch_norm_update_stats(x, mean, variance, 0.0)
        variance.copy_(found_variance)
    mean.copy_(found_mean)


class BlockedGroupNorm(TorchVariant):
    """Gathers each channel's moments block by block, and then writes the output in place as a batch norm."""

    name = "group-norm-blocked"

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedGroupNorm | Moments)

    def _spans(self, task: KernelTask) -> list[slice]:
        x = task.inputs[0]
        return spans(x.pixels, self.block_bytes // (x.c * item_bytes(task)))

    def scratch(self, task: KernelTask) -> ScratchParts:
        x = task.inputs[0]
        return {"blocks": ("f32", 2 * x.n * len(self._spans(task)) * x.c), "channels": ("f32", (2 * x.n + 4) * x.c)}

    def hidden_bytes(self, task: KernelTask) -> int:
        x = task.inputs[0]
        return self.scratch_bytes(task) + 12 * x.c * min(x.pixels, 512)  # the partial sums of threads

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        op = task.op
        x = views.inputs[0].flatten(1, 2)
        if isinstance(op, Moments):
            yield from self._measure(task, views, *views.output[:, 0].unsqueeze(2).unbind(-1))
            return
        assert isinstance(op, FusedGroupNorm)
        items, _, channels = x.shape
        gain, bias, *unused = views.scratch["channels"][: 4 * channels].view(4, channels)
        moments = views.scratch["channels"][4 * channels :].view(2, items, op.groups, -1)
        if len(views.inputs) == 2:
            yield partial(moments.copy_, views.inputs[1].permute(3, 0, 2, 1))
        else:
            yield from self._measure(task, views, *moments)
        yield partial(gain.copy_, views.weights[0])
        yield partial(bias.copy_, views.weights[1])

        def normalize(rows: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, out: torch.Tensor) -> None:
            saved = {"save_mean": unused[0][:0], "save_invstd": unused[1][:0]}
            torch.ops.aten.native_batch_norm.out(
                rows, gain, bias, mean, variance, False, 0, op.epsilon, out=out, **saved
            )
            if op.activation:
                activate(op.activation, out, out)

        for item in range(items):
            for span in self._spans(task):
                out = views.output.flatten(1, 2)[item, span]
                yield partial(normalize, x[item, span], moments[0, item].view(-1), moments[1, item].view(-1), out)

    def _measure(self, task: KernelTask, views: Views, mean: torch.Tensor, variance: torch.Tensor) -> Iterator[Action]:
        """Fills `mean` and `variance`, (batch, groups, any number of copies)."""
        x = views.inputs[0].flatten(1, 2)
        blocks = self._spans(task)
        items, groups, _ = mean.shape
        found = views.scratch["blocks"].view(2, items, len(blocks), -1)
        for item in range(items):
            for index, span in enumerate(blocks):
                yield partial(_channel_moments, x[item, span], *found[:, item, index])
        means, variances = found.unflatten(-1, (groups, -1))
        last_weight = length(blocks[-1]) / length(blocks[0])
        total_weight = (len(blocks) - 1 + last_weight) * means.shape[-1]

        def average(values: torch.Tensor) -> torch.Tensor:
            total = values.sum((1, 3))
            if last_weight != 1:
                total.sub_(values[:, -1].sum(-1), alpha=1 - last_weight)
            return total.div_(total_weight).unsqueeze(-1)

        def combine() -> None:
            overall = average(means)
            means.sub_(overall.unsqueeze(1))
            mean.copy_(overall)
            variance.copy_(average(variances.addcmul_(means, means)))

        yield combine


def _rms_norm(x: torch.Tensor, epsilon: float, factors: torch.Tensor) -> None:
    """Norms `x` in place, over its last axis."""
    factors = torch.linalg.vector_norm(x, dim=-1, keepdim=True, out=front(factors, (*x.shape[:-1], 1)))
    x.mul_(factors.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_())


class TorchTransformerOps(TorchVariant):
    """Computes a transformer's norms, rotations and gates a block of rows at a time, in f32 scratch space."""

    name = "transformer"

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, AdaNorm | Rotary | Glu | JoinedSwiGlu | GatedAdd)

    def _blocks(self, task: KernelTask) -> list[RowBlock]:
        y = task.output
        return row_blocks(y.n, y.pixels, 4 * y.c, self.block_bytes)

    def scratch(self, task: KernelTask) -> ScratchParts:
        op = task.op
        rows = self._blocks(task)[0].lines
        size = 0 if isinstance(op, GatedAdd) else rows * task.output.c
        if isinstance(op, Rotary):
            return {"x": ("f32", size), "other": ("f32", size), "rows": ("f32", size // task.inputs[1].c)}
        return {"x": ("f32", size), "rows": ("f32", rows * isinstance(op, AdaNorm))}

    def hidden_bytes(self, task: KernelTask) -> int:
        """A processor widens the 16-bit operand of a mixed operation first."""
        narrow = task.precision.activations != "f32" and not isinstance(task.op, GatedAdd)
        return 4 * self._blocks(task)[0].lines * task.output.c * narrow

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        y = task.output
        inputs = [x.flatten(1, 2).expand(y.n, y.pixels, -1) for x in views.inputs]
        for block in self._blocks(task):
            yield partial(self._compute, task, views, [x[block] for x in inputs], views.output.flatten(1, 2)[block])

    @staticmethod
    def _compute(task: KernelTask, views: Views, inputs: list[torch.Tensor], out: torch.Tensor) -> None:
        if isinstance(task.op, GatedAdd):
            torch.addcmul(inputs[0], inputs[1], inputs[2], out=out)
            return
        if isinstance(task.op, JoinedSwiGlu):
            first, out = out.tensor_split([task.inputs[2].c], -1)
            first.copy_(inputs[2])
        scratch = views.scratch
        x = front(scratch["x"], out.shape).copy_(inputs[0])
        match task.op:
            case Glu(factor) | JoinedSwiGlu(factor):
                activate = torch.ops.aten.silu_ if task.op.swish else torch.sigmoid_
                activate(x).mul_(inputs[1])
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
