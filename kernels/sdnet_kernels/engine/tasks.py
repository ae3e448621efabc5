"""Names for tasks, in logs and in the probe records."""

from __future__ import annotations

import hashlib
import re
from functools import lru_cache

from sdnet_kernels.backend import Task
from sdnet_proto.fused import FusedAttention, FusedConv


def kind_of(task: Task) -> str:
    """Tasks of one kind tend to be won by the same variant."""
    if isinstance(task.op, FusedConv):
        size = task.weights[0][-1]
        return "linear" if size == 1 else f"conv {size}x{size}"
    return re.sub(r"(?<!^)(?=[A-Z])", " ", type(task.op).__name__.removeprefix("Fused")).lower()


def describe(task: Task) -> str:
    op, text = task.op, f"{kind_of(task)} {'x'.join(map(str, task.inputs[0]))}"
    if isinstance(op, FusedConv):
        extras = [
            *(["upsampled"] if op.upsample else []),
            *([f"stride {op.stride}"] if op.stride > 1 else []),
            *([op.activation] if op.activation else []),
        ]
        return ", ".join([f"{text} to {task.weights[0][0]}", *extras])
    if isinstance(op, FusedAttention):
        return f"{text}, {op.heads} heads of {op.width // op.heads}, {task.inputs[1].pixels} keys"
    return text


@lru_cache(maxsize=4096)
def record_key(task: Task) -> str:
    """Convolutions that differ only in a shift or a residual share a record, and so one probe."""
    op, precision = (
        task.op,
        f"{task.precision.activations}/{task.precision.weights}" + "/8-bit" * task.precision.may_round,
    )
    if isinstance(op, FusedConv):
        identity: object = (
            task.inputs[0],
            task.weights[0],
            op.stride,
            op.padding,
            op.upsample,
            op.activation == "geglu",
        )
    else:
        identity = (op, task.inputs, task.weights)
    return f"{describe(task)} {precision} {hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"
