"""Lists the Triton variants for a task, with the likely fastest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from sdnet_kernels.backend import KernelTask, Precision, Variant
from sdnet_kernels.pytorch.jit import attention, norms, rowwise
from sdnet_kernels.pytorch.jit.calls import UNIT, TritonCompiler, TritonVariant
from sdnet_kernels.pytorch.jit.conv import CublasThenFinish, GemmTile, ImplicitGemm
from sdnet_kernels.pytorch.jit.quantised import CublasEightBitProduct, EightBitProduct, TritonExpander
from sdnet_proto import ops
from sdnet_proto.fused import FusedAttention, FusedConv, FusedGroupNorm
from sdnet_proto.ops import Op, Shape
from sdnet_proto.weights import Dims

TILES = (
    GemmTile(64, 128, 32, warps=4, stages=4, turn_cost=0.365, tile_cost=1.1),
    GemmTile(64, 64, 16, warps=4, stages=6, turn_cost=0.24, tile_cost=0.9),
    GemmTile(128, 128, 0, warps=4, stages=3, turn_cost=0.46, tile_cost=1.75),
    GemmTile(128, 64, 64, warps=8, stages=3, turn_cost=0.45, tile_cost=2.2, gated=True),
    GemmTile(128, 16, 0, warps=4, stages=4, turn_cost=0.35, tile_cost=1.5, out_unit=1),  # to pixels or a latent
)
# For a card with the shared memory of an H100.
LARGE_TILES = (
    GemmTile(128, 256, 0, warps=8, stages=3, turn_cost=0.8, tile_cost=3.6),
    GemmTile(128, 256, 64, warps=8, stages=3, turn_cost=1.15, tile_cost=5.1),
)
# For inputs whose channels are no multiple of 64, as in a ControlNet's first layers and in Wan's and Qwen's VAEs.
NARROW_TILES = (
    GemmTile(64, 64, 0, warps=4, stages=4, turn_cost=0.15, tile_cost=1.2, depth=32, in_unit=UNIT),
    GemmTile(128, 64, 32, warps=8, stages=4, turn_cost=0.25, tile_cost=2.4, depth=32, in_unit=UNIT),
    GemmTile(128, 128, 16, warps=8, stages=4, turn_cost=0.34, tile_cost=3.0, depth=32, in_unit=UNIT),
    GemmTile(128, 16, 0, warps=4, stages=4, turn_cost=0.2, tile_cost=1.5, depth=32, in_unit=UNIT, out_unit=1),
)


def usual_tasks() -> Iterator[KernelTask]:
    """Some tasks that between them need every kernel that SD 1.5 uses in f16."""

    def task(op: Op, inputs: Sequence[tuple[int, int, int, int]], weights: Sequence[Dims] = ()) -> KernelTask:
        shapes = tuple(Shape(*shape) for shape in inputs)
        return KernelTask(op, shapes, tuple(weights), op.shape(shapes, weights), Precision("f16", "f16"))

    for head, keys in ((160, 77), (80, 77), (40, 77), (80, 1024), (40, 4096)):
        yield task(FusedAttention(1, False, head), [(1, keys, 1, head)] * 3)
    for filters in (1280, 4):
        yield task(FusedConv(padding=(1, 1, 1, 1)), [(2, 8, 8, 1280)], [(filters, 1280, 3, 3)])
    for activation in ("silu", "geglu"):
        yield task(FusedConv(activation=activation), [(1, 1, 1, 320)], [(1280, 320, 1, 1)])
    for side, channels in ((8, 1280), (16, 1280), (512, 128)):
        yield task(FusedGroupNorm(32, 1e-5), [(1, side, side, channels)], [(channels,)] * 2)
    for channels in (320, 640, 1280):
        yield task(ops.LayerNorm(), [(1, 1, 1, channels)], [(channels,)] * 2)
    yield task(ops.Concat(), [(1, 1, 1, UNIT)] * 2)


class TritonVariants:
    def __init__(self, compiler: TritonCompiler) -> None:
        self._compiler = compiler
        tiles = TILES + LARGE_TILES if compiler.card.shared_bytes > 220 << 10 else TILES
        self._products = [ImplicitGemm(compiler, tile) for tile in tiles]
        self._narrow = [ImplicitGemm(compiler, tile) for tile in NARROW_TILES]
        self._others = [
            CublasThenFinish(compiler),
            *(attention.FlashAttention(compiler), rowwise.TritonConcat(compiler)),
            *(norms.TritonWholeGroupNorm(compiler), norms.TritonGroupNorm(compiler), norms.TritonLayerNorm(compiler)),
            rowwise.TritonTransformerOps(compiler),
        ]
        self._rounded = (CublasEightBitProduct(compiler), EightBitProduct(compiler))
        self._expander = TritonExpander(compiler)

    def start_compiling(self) -> None:
        """Compiles the usual kernels in the background, while the coordinator is still reading the model."""
        for task in usual_tasks():
            for variant in self.ranked(task):
                self._compiler.start(variant.calls_without_memory(task))

    def quantised(self, task: KernelTask, plain: Callable[[KernelTask], Sequence[Variant]]) -> list[Variant]:
        return [*(each for each in self._rounded if each.accepts(task)), *self._expander.variants(task, plain)]

    def ranked(self, task: KernelTask) -> list[TritonVariant]:
        offered = self._products if task.inputs[0].c % 64 == 0 else self._narrow
        products = [variant for variant in offered if variant.accepts(task)]
        products.sort(key=lambda variant: variant.cost_and_splits(task))
        others = [variant for variant in self._others if variant.accepts(task)]
        # For a wide layer with a small output, cuBLAS gains more than a second pass over that output costs.
        # So it does for a deep one.
        x, y = task.inputs[0], task.output
        is_gated = isinstance(task.op, FusedConv) and task.op.activation == "geglu"
        wide = y.c >= 640 and (x.c >= 1280 or (y.size < 6e6 and not is_gated))
        return [*others, *products] if wide else [*products, *others]
