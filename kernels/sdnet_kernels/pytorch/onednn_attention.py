"""Attention on a processor as two oneDNN products, with the exponential fused into the first.

oneDNN fuses no exponential, but it fuses the sigmoid, and sigmoid(x) = exp(x) * (1 - sigmoid(x)). So far below zero the
two are the same, and softmax does not change when all of a query's scores are lowered by one amount. That amount rides
in an extra channel of the query, against a one in each key. A one beside each value then gives the softmax's divisor.
The scores are thus formed in f32, are written once and are read once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch import onednn
from sdnet_kernels.pytorch.attention import sizes_of, split_heads
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes
from sdnet_kernels.pytorch.views import ScratchParts, front, length, spans
from sdnet_proto.fused import FusedAttention

# The highest score among a sample of the keys is lowered to -_DEPTH. Scores 30 below it still do not underflow.
_DEPTH = 55.0
_SAMPLED_KEYS = 64
# A divisor bounds each of its sigmoids, and so their error. One too large means that the sample missed a score some 43
# above its own; one too small, that the scores are too large to be lowered exactly. Then torch's kernel takes over.
_MOST_DIVISOR = 1e-5
_LEAST_DIVISOR = 1e-28
_EXTRA = 2  # channels; bf16 products take them in pairs


def _as_pixels(matrix: torch.Tensor) -> torch.Tensor:
    return matrix[None, :, None]


def _as_filters(matrix: torch.Tensor) -> torch.Tensor:
    return matrix[:, :, None, None]


class OneDnnAttention(TorchVariant):
    name = "onednn-attention"
    family = "blocked"

    def accepts(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedAttention):
            return False
        sizes = sizes_of(task)
        masked = sizes.causal or sizes.limit_rows
        return not masked and sizes.queries * sizes.keys * sizes.head >= 1 << 22  # else the calls cost most

    def _spans(self, task: KernelTask) -> list[slice]:
        sizes = sizes_of(task)
        most = self.block_bytes // (max(sizes.keys, sizes.head) * item_bytes(task))
        return spans(sizes.queries, max(most, 64))

    def scratch(self, task: KernelTask) -> ScratchParts:
        sizes = sizes_of(task)
        dtype = task.precision.activations
        width = sizes.head + _EXTRA
        return {"queries": (dtype, sizes.queries * width), "keys": (dtype, sizes.keys * width)}

    def hidden_bytes(self, task: KernelTask) -> int:
        sizes = sizes_of(task)
        width = sizes.head + 16
        block = length(self._spans(task)[0]) * (sizes.keys + 2 * width)
        return (block + 3 * sizes.keys * width + sizes.queries * (_SAMPLED_KEYS + 1)) * item_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        sizes = sizes_of(task)
        blocks = self._spans(task)
        head = sizes.head
        queries = front(views.scratch["queries"], (sizes.queries, head + _EXTRA))
        keys = front(views.scratch["keys"], (sizes.keys, head + _EXTRA))
        sampled_keys = keys[:: max(-(-sizes.keys // _SAMPLED_KEYS), 5)]
        one_and_zero = torch.tensor([1.0, 0.0])

        filters: dict[str, torch.Tensor] = {}  # of the head that is under way

        def prepare(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
            filters.clear()
            queries[:, :head] = q
            queries[:, head:] = 0
            keys[:, head:] = one_and_zero
            torch.mul(k, head**-0.5, out=keys[:, :head])
            highest = onednn.convolve(_as_pixels(queries), _as_filters(sampled_keys.contiguous())).amax(-1).view(-1)
            queries[:, head] = highest.add_(_DEPTH).neg_()
            filters["scores"] = onednn.pack(_as_filters(keys), _as_pixels(queries[blocks[0]]))
            keys[:, :head] = v

        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, rows: slice) -> None:
            shares = onednn.convolve(_as_pixels(queries[rows]), filters["scores"], post_op="sigmoid")
            if "values" not in filters:
                filters["values"] = onednn.pack(_as_filters(keys.T.contiguous()), shares)
            sums = onednn.convolve(shares, filters["values"])[0, :, 0]
            del shares
            divisors = sums[:, head : head + 1]
            least, most = torch.aminmax(divisors)
            if least.item() >= _LEAST_DIVISOR and most.item() <= _MOST_DIVISOR:
                torch.div(sums[:, :head], divisors, out=out[rows])
            else:
                out[rows] = F.scaled_dot_product_attention(q[None, None, rows], k[None, None], v[None, None])[0, 0]

        for item in zip(*split_heads(task, views), strict=True):
            for q, k, v, out in zip(*item, strict=True):
                yield partial(prepare, q, k, v)
                yield from (partial(attend, q, k, v, out, rows) for rows in blocks)
        yield filters.clear
