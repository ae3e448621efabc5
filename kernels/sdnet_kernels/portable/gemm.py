"""The kernels that multiply matrices (GEMM). Convolutions, Winograd and blocked attention are all built on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from sdnet_kernels.backend import BufferRegion, Precision
from sdnet_kernels.portable.calls import Argument, ConvWindow, KernelCall, Texels, ceil_div, program, round_up
from sdnet_kernels.portable.layouts import PANEL, block_macros
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.quants import BLOCK_TYPES, QUANTS
from sdnet_proto.weights import ITEM_BYTES


class Epilogue(NamedTuple):
    """The arguments for what follows a product, in the order of the kernels' `epilogue` file."""

    out: BufferRegion | None
    bias: BufferRegion | None = None
    shift: BufferRegion | None = None
    residual: BufferRegion | None = None
    width: int = 0
    first_row: int = 0
    item_rows: int = 1
    shift_start: int = -1
    shift_step: int = 0
    activation: int = 0
    has_bias: bool = False
    has_residual: bool = False
    gated: bool = False

    def is_whole(self, lanes: int) -> bool:
        """Whether all its accesses are of whole, aligned vectors."""
        if self.gated:
            return self.width % (lanes // 2) == 0 and not self.has_residual
        return not any(value % lanes for value in (self.width, max(self.shift_start, 0), self.shift_step))


class GemmSizes(NamedTuple):
    rows: int
    columns: int
    depth: int
    matrices: int = 1

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.depth * self.matrices


@dataclass(frozen=True)
class MatrixProduct:
    """The product of `x` and the panels of `w`.

    If `out` is an `Epilogue`, the sums go through it. Otherwise they are stored there in f32.
    """

    x: BufferRegion
    w: BufferRegion
    out: Epilogue | BufferRegion
    sizes: GemmSizes
    precision: Precision
    window: ConvWindow
    panel_depth: int
    slice_depth: int = 0  # splits the depth; each slice's sums are stored after the last one's
    x_step: int = 0  # from one matrix to the next
    w_step: int = 0

    @property
    def slices(self) -> int:
        return ceil_div(self.sizes.depth, self.slice_depth) if self.slice_depth else self.sizes.matrices

    @property
    def epilogue(self) -> Epilogue:
        return self.out if isinstance(self.out, Epilogue) else Epilogue(self.out)

    def arguments(self, images: bool = False) -> tuple[Argument, ...]:
        operands: tuple[Argument, ...] = (self.x, self.w)
        if images:
            w = self.w if self.precision.weights in QUANTS else Texels(self.w, self.precision.weights)
            operands = (Texels(self.x, self.precision.activations), w)
        pitch = 0 if isinstance(self.out, Epilogue) else round_up(self.sizes.columns, PANEL)
        steps = (self.panel_depth, self.slice_depth, self.x_step, self.w_step, pitch)
        return (*operands, *self.sizes[:3], *steps, *self.window, *self.epilogue)

    @property
    def macros(self) -> dict[str, int]:
        """The macros with which a GPU program leaves out code that it does not need, to save registers and compile
        time.
        """
        epilogue = self.epilogue
        return {
            "WINDOWED": not self.window.is_plain,
            "ACTIVATED": bool(epilogue.activation),
            "GATED": epilogue.gated,
            "UNFINISHED": not isinstance(self.out, Epilogue),
        }

    @property
    def half_terms(self) -> int:
        """How many products one half-precision sum takes in."""
        return 16 if self.precision.half_sums == "short" else 64


class Gemm(ABC):
    """One kernel for matrix products, with its tile sizes."""

    half_math: bool = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def depth_step(self) -> int:
        """The input channels must be a multiple of this."""
        return 1

    @property
    def needs_whole_vectors(self) -> bool:
        return False

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        return not self.half_math or (bool(traits.half_prelude) and precision.activations == "f16")

    def can_read(self, traits: Traits, nbytes: int, dtype: str) -> bool:
        return True

    def slices(self, traits: Traits, sizes: GemmSizes, most: int) -> int:
        """Into how many parts to split the depth, when there are too few sums to keep the device busy."""
        return 1

    def slice_depth(self, traits: Traits, sizes: GemmSizes, room: int) -> int:
        """The depth of each part, or 0 for no split. Their sums must fit in `room` bytes."""
        most = min(room // (4 * sizes.rows * round_up(sizes.columns, PANEL)), sizes.depth // 64)
        slices = self.slices(traits, sizes, most) if most > 1 else 1
        return round_up(ceil_div(sizes.depth, slices), max(self.depth_step, 4)) if slices > 1 else 0

    @abstractmethod
    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall: ...


@dataclass(frozen=True)
class WorkGroupGemm(Gemm):
    """A kernel for cards, in which a work-group makes a tile of sums through local memory."""

    tile_m: int
    tile_n: int

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def local_bytes(self) -> int: ...

    @property
    @abstractmethod
    def _rate(self) -> float:
        """The products that a compute unit makes in a cycle."""

    @property
    @abstractmethod
    def _idle_depth(self) -> int:
        """The depth that takes as long as starting and finishing a tile."""

    @property
    def needs_whole_vectors(self) -> bool:
        return True

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        fits = self.threads <= traits.max_group and self.local_bytes <= traits.local_bytes
        return fits and super().runs_on(traits, precision)

    def _groups(self, sizes: GemmSizes, slices: int) -> int:
        return ceil_div(sizes.rows, self.tile_m) * ceil_div(sizes.columns, self.tile_n) * slices

    def _cycles(self, traits: Traits, sizes: GemmSizes, slices: int) -> float:
        """The busiest compute unit sets the time. The constants are fitted to an H200's and an H100's timings."""
        groups = ceil_div(self._groups(sizes, slices * sizes.matrices), traits.compute_units) + 0.3
        depth = sizes.depth / slices + self._idle_depth
        adding = 14000 + 0.1 * slices * sizes.rows * sizes.columns / traits.compute_units
        return groups * self.tile_m * self.tile_n * depth / self._rate + adding * (slices > 1)

    def cycles(self, traits: Traits, sizes: GemmSizes) -> float:
        """Estimates the time at the best split of the depth, so that tiles can be ranked before any is timed."""
        return self._cycles(traits, sizes, self.slices(traits, sizes, sizes.depth // 64 if sizes.matrices == 1 else 1))

    def slices(self, traits: Traits, sizes: GemmSizes, most: int) -> int:
        return _best_slices(self, traits, sizes, max(1, min(most, 16)))


@lru_cache(maxsize=4096)
def _best_slices(tiled: WorkGroupGemm, traits: Traits, sizes: GemmSizes, most: int) -> int:
    return min(range(1, most + 1), key=lambda slices: tiled._cycles(traits, sizes, slices))


@dataclass(frozen=True)
class TiledGemm(WorkGroupGemm):
    """Runs `product_tiled`, in which each thread makes `own_m` by `own_n` sums."""

    own_m: int = 8
    own_n: int = 8
    step: int = 16
    half_math: bool = False

    @property
    def name(self) -> str:
        name = f"tiled-{self.tile_m}x{self.tile_n}x{self.step}-{self.own_m}x{self.own_n}"
        return f"{name}-half" if self.half_math else name

    @property
    def threads(self) -> int:
        return self.tile_m * self.tile_n // (self.own_m * self.own_n)

    @property
    def depth_step(self) -> int:
        return self.step * (1 + self.half_math)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.step * (self.tile_m + 4 + self.tile_n)

    def within(self, traits: Traits) -> TiledGemm:
        """The same tile, with half the depth if the device has too little local memory for it."""
        return self if self.local_bytes <= traits.local_bytes else replace(self, step=self.step // 2)

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        readable = precision.weights in BLOCK_TYPES or precision.weights not in QUANTS
        return readable and super().runs_on(traits, precision)

    @property
    def _rate(self) -> float:
        return (193 if self.half_math else 113) / (1 + 4 / (self.own_m * self.own_n))

    @property
    def _idle_depth(self) -> int:
        return 32 if self.half_math else 16

    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall:
        tiles = {"TILE_M": self.tile_m, "TILE_N": self.tile_n, "OWN_M": self.own_m, "OWN_N": self.own_n}
        blocks = block_macros(product.precision.weights, 4) if product.precision.weights in QUANTS else {}
        built = program(
            "window epilogue staged blocks product_tiled" if blocks else "window epilogue product_tiled",
            product.precision,
            HALF_TERMS=product.half_terms,
            **blocks,
            **tiles | product.macros | {"STEP": self.step, "HALF_MATH": self.half_math, "LANES": 4, "WHOLE": 1},
        )
        groups = self._groups(product.sizes, product.slices)
        return KernelCall(built, "product", groups, product.arguments(), product.sizes.flops, self.threads)


@dataclass(frozen=True)
class RegisterGemm(Gemm):
    """Runs `product_registers`, which uses no local memory or barrier. It is for phones."""

    own_m: int
    own_n: int
    half_math: bool = False
    images: bool = False

    @property
    def name(self) -> str:
        name = f"registers-{self.own_m}x{self.own_n}"
        if self.images:
            name += "-images"
        return f"{name}-half" if self.half_math else name

    @property
    def depth_step(self) -> int:
        return 4 if self.half_math or self.images else 1

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        readable = precision.weights != "bf16"
        return super().runs_on(traits, precision) and (readable or not self.images)

    def can_read(self, traits: Traits, nbytes: int, dtype: str) -> bool:
        return not self.images or nbytes // (4 * ITEM_BYTES[dtype]) <= traits.image_texels

    def slices(self, traits: Traits, sizes: GemmSizes, most: int) -> int:
        threads = ceil_div(sizes.rows, self.own_m) * ceil_div(sizes.columns, self.own_n)
        return max(1, min(most, 64, 512 * traits.compute_units // threads))

    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall:
        sizes = product.sizes
        bundle = 1 if self.own_m == 1 else 16
        macros = {"OWN_M": self.own_m, "OWN_N": self.own_n, "BUNDLE": bundle, "LANES": 4, "IMAGES": self.images}
        macros |= {"HALF_IMAGES": traits.half_images}
        macros |= {"RAGGED": product.window.channels % 4 > 0, "WHOLE": product.epilogue.is_whole(4)}
        built = program(
            "window epilogue product_registers", product.precision, HALF_MATH=self.half_math, **macros | product.macros
        )
        across = min(PANEL // self.own_n, ceil_div(sizes.columns, self.own_n)) * ceil_div(sizes.columns, PANEL)
        items = round_up(ceil_div(sizes.rows, self.own_m), bundle) * across * product.slices
        return KernelCall(built, "product", items, product.arguments(self.images), sizes.flops)


@dataclass(frozen=True)
class CachedGemm(Gemm):
    """Runs product_cpu.cl, which works on blocks that fit a processor's cache."""

    block_m: int = 96
    block_n: int = 160

    @property
    def name(self) -> str:
        return f"cached-{self.block_m}x{self.block_n}"

    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall:
        # As many rows as leave a few registers free: AVX-512 holds 512 floats, and AVX2 and NEON hold 128.
        macros = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "OWN_M": 12 if traits.float_lanes >= 16 else 3}
        built = program("window epilogue product_cpu", product.precision, LANES=16, ACTIVATED=1, GATED=1, **macros)
        sizes = product.sizes
        items = ceil_div(sizes.rows, self.block_m) * ceil_div(sizes.columns, self.block_n) * product.slices
        return KernelCall(built, "product", items, product.arguments(), sizes.flops, heavy=True)
