"""Chooses the variants that each kind of device is offered for a task, with the likely fastest first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sdnet_kernels.backend import KernelTask, Variant
from sdnet_kernels.portable.attention import (
    AttentionTile,
    BlockedAttention,
    ProcessorAttention,
    TiledAttention,
    WideAttention,
    heads_of,
)
from sdnet_kernels.portable.calls import Binder, KernelVariant
from sdnet_kernels.portable.convolution import DirectConv, Im2colConv, WinogradConv, sizes_of, tile_count, window_of
from sdnet_kernels.portable.elementwise import ElementwiseVariant
from sdnet_kernels.portable.gemm import CachedGemm, RegisterGemm, TiledGemm
from sdnet_kernels.portable.norms import NormVariant, RowNorm
from sdnet_kernels.portable.quantised import DecodingGemm, IntegerProduct, PanelExpander
from sdnet_kernels.portable.tensor_cores import MmaAttention, MmaGemm
from sdnet_proto.fused import FusedAttention, FusedConv

ANY_SHAPE = RegisterGemm(4, 8)
FEW_ROWS = RegisterGemm(1, 4)
FEW_COLUMNS = RegisterGemm(4, 4)
TILES = (TiledGemm(64, 64, 8, 4), TiledGemm(64, 128, 8, 8), TiledGemm(32, 64, 4, 4))
MMA_TILES = (MmaGemm(128, 128, stages=3), MmaGemm(128, 64, stages=3), MmaGemm(64, 64, stages=4))
# The larger a head, the further down these lists is the first tile that it fits.
ATTENTION_TILES = (AttentionTile(16, 8, 4, 5), AttentionTile(8, 16, 4, 2), AttentionTile(8, 8, 4, 4))
MANY_KEYS_TILES = (
    AttentionTile(16, 4, 8, 8, half_math=True),
    AttentionTile(16, 8, 4, 4, half_math=True),
    AttentionTile(16, 4, 8, 8),
    AttentionTile(16, 4, 4, 8),
)


def variants(binder: Binder, task: KernelTask) -> Sequence[Variant]:
    if task.is_quantised:
        return _quantised_products(binder, task)
    kind = binder.traits.kind
    if isinstance(task.op, FusedConv):
        offered = {"cpu": _cpu_convolutions, "desktop": _desktop_convolutions, "phone": _phone_convolutions}[kind]
    elif isinstance(task.op, FusedAttention):
        offered = {"cpu": _cpu_attention, "desktop": _desktop_attention, "phone": _phone_attention}[kind]
    else:
        return _suited(task, *_norms(binder), ElementwiseVariant(binder))
    allows_half = task.precision.half_sums != "none"
    return [variant for variant in offered(binder, task) if allows_half or not variant.half_math]


def _norms(binder: Binder) -> list[KernelVariant]:
    """Subgroups crash some phones' compilers, so only cards are offered them."""
    with_subgroups = (True, False) if binder.traits.has_subgroups and binder.traits.kind == "desktop" else (False,)
    return [kind(binder, subgroups) for kind in (NormVariant, RowNorm) for subgroups in with_subgroups]


def _quantised_products(binder: Binder, task: KernelTask) -> list[Variant]:
    expanded = PanelExpander(binder).variants(task, partial(variants, binder))
    kind = binder.traits.kind
    if kind == "cpu" or not window_of(task).is_plain or task.precision.half_sums == "none":
        return expanded
    if sizes_of(task).rows <= 4:
        return [*_suited(task, DirectConv(binder, DecodingGemm(1, 4))), *expanded[:2]]
    if kind == "desktop":
        # With many rows, decoding a tile for each 128 of them costs more than expanding it once.
        tiles = (TiledGemm(128, 64, half_math=True), TiledGemm(128, 64))
        decoding = _suited(task, *(DirectConv(binder, tile.within(binder.traits)) for tile in tiles), most=1)
        integer = _suited(task, IntegerProduct(binder, tiled=True))
        if binder.traits.mma_prelude and task.precision.activations == "f16":
            return [*expanded[:3], *integer, *decoding]
        return [*integer, *expanded[:3], *decoding]
    half = (DecodingGemm(8, 4, half_math=True, images=True), DecodingGemm(8, 4, half_math=True))
    decoding = _suited(task, *(DirectConv(binder, each) for each in (*half, DecodingGemm(8, 4))), most=2)
    integer = _suited(task, IntegerProduct(binder, tiled=False), IntegerProduct(binder, tiled=True))
    return [*integer, *decoding, *expanded[:1], *expanded[1:][-1:]]  # of the expanding ones, the first and the last


def _suited(task: KernelTask, *candidates: KernelVariant, most: int | None = None) -> list[KernelVariant]:
    """The first `most` of the candidates that can run the task."""
    return [candidate for candidate in candidates if candidate.suits(task)][:most]


def _winograd_pays(task: KernelTask, tiles: int, channels: int) -> bool:
    """The filters' transform needs enough tiles to share it, and the pictures' transforms enough channels."""
    return tile_count(task) >= tiles and min(task.inputs[0].c, task.output.c) >= channels


def _cpu_convolutions(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    direct = [DirectConv(binder, CachedGemm())]
    winograd = _suited(task, WinogradConv(binder, CachedGemm()))
    pays = _winograd_pays(task, 32, 128) and task.flops > 2e9  # less work would not repay compiling it
    ordered = [*winograd, *direct] if pays else [*direct, *winograd]
    return [*ordered, *_suited(task, Im2colConv(binder, CachedGemm()))]


def _cpu_attention(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    return _suited(task, ProcessorAttention(binder), BlockedAttention(binder, CachedGemm()))


def _narrow(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    """The special variant for a product with very few rows or columns, if this is one."""
    sizes = sizes_of(task)
    if sizes.rows <= 4:
        return [DirectConv(binder, FEW_ROWS)]
    if sizes.columns <= 4:
        return [DirectConv(binder, FEW_COLUMNS)]
    return []


def _desktop_convolutions(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    traits = binder.traits
    sizes = sizes_of(task)
    tiles = [tile.within(traits) for tile in TILES]
    half = sorted((replace(tile, half_math=True) for tile in tiles), key=lambda tile: tile.cycles(traits, sizes))
    wide = sorted(tiles, key=lambda tile: tile.cycles(traits, sizes))
    direct = _suited(task, *(DirectConv(binder, tile) for tile in (*half[:2], *wide[:2])), most=3)
    block = WinogradConv(binder, tiles[0]).block_sizes(task)
    by_block = sorted(tiles, key=lambda tile: tile.cycles(traits, block))
    winograd = _suited(task, *(WinogradConv(binder, tile) for tile in by_block), most=2)
    pays = _winograd_pays(task, 64 if half[0].runs_on(traits, task.precision) else 32, 128)
    ordered = [*winograd, *direct[:2]] if pays else [*direct, *winograd[:1]]
    mma_tiles = sorted(MMA_TILES, key=lambda tile: tile.cycles(traits, sizes))
    if mma := _suited(task, *(DirectConv(binder, tile) for tile in mma_tiles), most=2):
        ordered = [*mma, *ordered[:1]]
    if not (direct and window_of(task).is_plain):
        gemms = (mma_tiles[0], half[0], wide[0], ANY_SHAPE)
        ordered += _suited(task, *(Im2colConv(binder, gemm) for gemm in gemms), most=1)
    return [*_narrow(binder, task), *ordered, DirectConv(binder, ANY_SHAPE)]


def _wide_attention(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    """Its scores are in half precision, so it is not offered for a text encoder's few keys, whose scores are large."""
    return _suited(task, WideAttention(binder)) if task.inputs[1].pixels > 512 else []


def _mma_attention(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    """Tiles of more queries read the keys less often, but there must be enough of them to fill the card."""
    large = _suited(task, MmaAttention(binder, 128, 32))
    small = _suited(task, MmaAttention(binder, 64, 64))
    queries = task.output.n * heads_of(task).heads * task.output.pixels
    fused = [*large, *small] if queries >= 96 * binder.traits.compute_units else [*small, *large]
    return fused or _suited(task, BlockedAttention(binder, MMA_TILES[0]))


def _desktop_attention(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    tiles = (*MANY_KEYS_TILES, *ATTENTION_TILES) if task.inputs[1].pixels > 256 else ATTENTION_TILES
    fused = _suited(task, *(TiledAttention(binder, tile) for tile in tiles), most=3)
    blocked = _suited(
        task, BlockedAttention(binder, TILES[0].within(binder.traits)), BlockedAttention(binder, ANY_SHAPE)
    )
    if mma := _mma_attention(binder, task):
        return [*mma, *fused[:1], *blocked[:1]]
    return [*_wide_attention(binder, task), *fused, *blocked]


def _phone_convolutions(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    images = RegisterGemm(4, 8, images=True)
    half = (RegisterGemm(4, 8, half_math=True, images=True), RegisterGemm(4, 8, half_math=True))
    direct = [
        *_suited(task, *(DirectConv(binder, gemm) for gemm in (*half, images)), most=2),
        DirectConv(binder, ANY_SHAPE),
    ]
    winograd = _suited(task, WinogradConv(binder, images), WinogradConv(binder, ANY_SHAPE), most=1)
    ordered = [*winograd, *direct] if _winograd_pays(task, 128, 128) else [*direct, *winograd]
    if window_of(task).is_plain:
        tile = (
            TiledGemm(64, 64, 8, 4)
            if min(sizes_of(task)[:3]) >= 512 and task.inputs[0].w == 1
            else TiledGemm(64, 32, 4, 4)
        ).within(binder.traits)
        last = _suited(task, *(DirectConv(binder, replace(tile, half_math=half)) for half in (True, False)), most=1)
    else:
        last = _suited(task, *(Im2colConv(binder, gemm) for gemm in (*half, images, ANY_SHAPE)), most=1)
    return [*_narrow(binder, task), *ordered, *last]


def _phone_attention(binder: Binder, task: KernelTask) -> list[KernelVariant]:
    blocked = _suited(
        task, BlockedAttention(binder, RegisterGemm(4, 8, images=True)), BlockedAttention(binder, ANY_SHAPE)
    )
    tiles = (AttentionTile(16, 8, 4, 4), AttentionTile(8, 8, 4, 4), AttentionTile(4, 16, 4, 1))
    fused = _suited(task, *(TiledAttention(binder, tile) for tile in tiles), most=1)
    tiled = BlockedAttention(binder, TILES[0].within(binder.traits))
    with_many_keys = _suited(task, tiled) if task.inputs[1].pixels > 512 else []
    return [*blocked[:1], *_wide_attention(binder, task), *blocked[1:], *with_many_keys, *fused]
