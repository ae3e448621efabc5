"""Which variants each kind of device is offered for a task, the likely fastest first."""

from __future__ import annotations

from sdnet_kernels.backend import Task
from sdnet_kernels.fused import FusedAttention, FusedConv
from sdnet_kernels.opencl.attention import AttentionTile, BlockedAttention, ProcessorAttention, TiledAttention
from sdnet_kernels.opencl.calls import Binder, KernelVariant
from sdnet_kernels.opencl.convolution import Direct, Im2col, sizes_of, window_of
from sdnet_kernels.opencl.elementwise import Elementwise
from sdnet_kernels.opencl.multipliers import Cached, Registers, Tiled
from sdnet_kernels.opencl.norms import Norm
from sdnet_kernels.opencl.winograd import Winograd, tile_count

ANY_SHAPE = Registers(4, 8)
FEW_ROWS = Registers(1, 4)
FEW_COLUMNS = Registers(4, 4)


def variants(binder: Binder, task: Task) -> list[KernelVariant]:
    kind = binder.traits.kind
    if isinstance(task.op, FusedConv):
        offered = {"cpu": _cpu_convolutions, "desktop": _desktop_convolutions, "phone": _phone_convolutions}[kind]
    elif isinstance(task.op, FusedAttention):
        offered = {"cpu": _cpu_attention, "desktop": _desktop_attention, "phone": _phone_attention}[kind]
    else:
        return _suited(task, Norm(binder), Elementwise(binder))
    return offered(binder, task)


def _suited(task: Task, *candidates: KernelVariant, most: int | None = None) -> list[KernelVariant]:
    return [candidate for candidate in candidates if candidate.suits(task)][:most]


def _winograd_pays(task: Task, tiles: int, channels: int) -> bool:
    """The filters' transform needs enough tiles to share it, and the pictures' transforms enough channels."""
    return tile_count(task) >= tiles and min(task.inputs[0].c, task.output.c) >= channels


def _cpu_convolutions(binder: Binder, task: Task) -> list[KernelVariant]:
    direct, winograd = [Direct(binder, Cached())], _suited(task, Winograd(binder, Cached()))
    ordered = [*winograd, *direct] if _winograd_pays(task, 64, 128) else [*direct, *winograd]
    return [*ordered, *_suited(task, Im2col(binder, Cached()))]


def _cpu_attention(binder: Binder, task: Task) -> list[KernelVariant]:
    return _suited(task, ProcessorAttention(binder), BlockedAttention(binder, Cached()))


def _narrow(binder: Binder, task: Task) -> list[KernelVariant]:
    sizes = sizes_of(task)
    return (
        [Direct(binder, FEW_ROWS)] if sizes.rows <= 4 else [Direct(binder, FEW_COLUMNS)] if sizes.columns <= 4 else []
    )


def _desktop_convolutions(binder: Binder, task: Task) -> list[KernelVariant]:
    tiles = [Tiled(128, 64, half_math=True), Tiled(128, 64)]
    direct = _suited(task, *(Direct(binder, tile) for tile in tiles))
    winograd = _suited(task, Winograd(binder, Tiled(128, 64)))
    ordered = [*winograd, *direct] if _winograd_pays(task, 64, 128) else [*direct, *winograd]
    im2col = [] if window_of(task).is_plain and direct else _suited(task, *(Im2col(binder, t) for t in tiles), most=1)
    return [*_narrow(binder, task), *ordered, *im2col, Direct(binder, ANY_SHAPE)]


def _desktop_attention(binder: Binder, task: Task) -> list[KernelVariant]:
    tiles = [AttentionTile(8, 8, 8, 8), AttentionTile(16, 8, 4, 4), AttentionTile(8, 8, 4, 4)]
    fused = _suited(task, *(TiledAttention(binder, tile) for tile in tiles))
    return [*fused, *_suited(task, BlockedAttention(binder, Tiled(128, 64)), BlockedAttention(binder, ANY_SHAPE))]


def _phone_convolutions(binder: Binder, task: Task) -> list[KernelVariant]:
    images = Registers(4, 8, images=True)
    half = (Registers(4, 8, half_math=True, images=True), Registers(4, 8, half_math=True))
    direct = [
        *_suited(task, *(Direct(binder, multiplier) for multiplier in (*half, images)), most=2),
        Direct(binder, ANY_SHAPE),
    ]
    winograd = _suited(task, Winograd(binder, images), Winograd(binder, ANY_SHAPE), most=1)
    ordered = [*winograd, *direct] if _winograd_pays(task, 128, 128) else [*direct, *winograd]
    if window_of(task).is_plain:
        last = _suited(task, *(Direct(binder, Tiled(64, 32, 4, 4, half_math=half)) for half in (True, False)), most=1)
    else:
        last = _suited(task, *(Im2col(binder, multiplier) for multiplier in (*half, images, ANY_SHAPE)), most=1)
    return [*_narrow(binder, task), *ordered, *last]


def _phone_attention(binder: Binder, task: Task) -> list[KernelVariant]:
    blocked = _suited(task, BlockedAttention(binder, Registers(4, 8, images=True)), BlockedAttention(binder, ANY_SHAPE))
    tiles = (AttentionTile(16, 8, 4, 4), AttentionTile(8, 8, 4, 4), AttentionTile(4, 16, 4, 1))
    return [*blocked, *_suited(task, *(TiledAttention(binder, tile) for tile in tiles), most=1)]
