"""Products and attention on a card's tensor cores, which take halves and add in f32. Only OpenCL has these kernels."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet_kernels.backend import KernelTask, Operands, Precision
from sdnet_kernels.portable.attention import attention_arguments, heads_of
from sdnet_kernels.portable.calls import Binder, KernelCall, KernelVariant, ceil_div, program
from sdnet_kernels.portable.gemm import MatrixProduct, WorkGroupGemm
from sdnet_kernels.portable.traits import Traits

_THREADS = 128
_STEP = 32  # as in `product_mma`
_CHUNK_BYTES = 16


@dataclass(frozen=True)
class MmaGemm(WorkGroupGemm):
    """Runs `product_mma`. Each of a work-group's four warps makes a quarter of the tile."""

    stages: int

    @property
    def name(self) -> str:
        return f"mma-{self.tile_m}x{self.tile_n}"

    @property
    def threads(self) -> int:
        return _THREADS

    @property
    def depth_step(self) -> int:
        return _STEP

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.tile_m + self.tile_n) * _STEP * 2

    @property
    def _rate(self) -> float:
        return 2850 / (1 + 102 / self.tile_m + 102 / self.tile_n)

    @property
    def _idle_depth(self) -> int:
        return 128

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        in_halves = precision.activations == precision.weights == "f16"
        return bool(traits.mma_prelude) and in_halves and super().runs_on(traits, precision)

    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall:
        macros = product.macros | {"TILE_M": self.tile_m, "TILE_N": self.tile_n, "STAGES": self.stages}
        built = program("window epilogue product_mma", product.precision, MMA=1, LANES=4, WHOLE=1, **macros)
        groups = self._groups(product.sizes, product.slices)
        return KernelCall(built, "product", groups, product.arguments(), product.sizes.flops, self.threads)


class MmaAttention(KernelVariant):
    """Runs `attention_mma`, in which a work-group takes `queries` through the keys, `keys` at a time."""

    def __init__(self, binder: Binder, queries: int, keys: int) -> None:
        super().__init__(binder, f"fused/mma-{queries}x{keys}", "fused")
        self._queries = queries
        self._keys = keys

    def suits(self, task: KernelTask) -> bool:
        heads = heads_of(task)
        traits = self.traits
        local_bytes = 2 * self._keys * (2 * ceil_div(heads.size, 16) + 1) * _CHUNK_BYTES
        # A thread's sums, queries and scores. With more, they would spill.
        registers = self._queries * (3 * heads.size // 2 + self._keys) // _THREADS
        fits = local_bytes <= traits.local_bytes and traits.max_group >= _THREADS and registers <= 224
        return bool(traits.mma_prelude) and fits and task.precision.activations == "f16" and heads.starts_on(8)

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        heads = heads_of(task)
        shape = {"TILE_Q": self._queries, "TILE_K": self._keys, "HEAD": heads.size}
        masks = {"CAUSAL": heads.causal, "LIMITED": heads.limit_rows > 0}
        built = program("heads attention_mma", None, ACT="f16", LANES=4, MMA=1, **shape, **masks)
        groups = task.output.n * heads.heads * ceil_div(heads.queries, self._queries)
        arguments = attention_arguments(task, operands)
        return [KernelCall(built, "attention", groups, arguments, task.flops, _THREADS)]
