"""Draws the noise that other tools draw for a seed, so that the seed gives the same picture here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

_LOW_32 = 0xFFFFFFFF

_TREE_DIGITS, _ENTROPY_WORDS = 6, 24  # torchsde's resolution, and the words of entropy behind each seed
_CACHED_DRAWS = 64  # draws; one query needs about fifty, and shares half with the next


class Noise:
    """A stream of standard normal latents. Each call continues where the last one ended.

    `rng` "cpu" follows `torch.randn(generator=torch.Generator().manual_seed(seed))`, and "cuda" follows A1111's
    NVIDIA-compatible source. Both are matched to the rounding of the logarithm and sine.

    With a `subseed_strength`, the first latent is turned towards the first of `subseed`, as A1111's variations are.
    With another `sampler_rng` or a `seed_delta`, all after the first come from a stream of their own.
    """

    def __init__(
        self,
        seed: int,
        rng: str = "cpu",
        subseed: int = 0,
        subseed_strength: float = 0.0,
        sampler_rng: str | None = None,
        seed_delta: int = 0,
    ) -> None:
        sources: dict[str, type[_Twister | _Philox]] = {"cpu": _Twister, "cuda": _Philox}
        self._seed = seed % 2**64
        self._sampler_rng = sampler_rng or rng
        self._draw = self._later = sources[rng](self._seed).normals
        if seed_delta or self._sampler_rng != rng:
            self._later = sources[self._sampler_rng]((seed + seed_delta) % 2**64).normals
        self._variation = (Noise(subseed, rng), subseed_strength) if subseed_strength else None

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        """`shape` has channels last, but is filled channel by channel, as torch lays a latent out."""
        batch, rows, columns, channels = shape
        values = self._draw(math.prod(shape)).reshape(batch, channels, rows, columns)
        values = values.transpose(0, 2, 3, 1)
        self._draw = self._later
        if self._variation:
            other, strength = self._variation
            self._variation = None
            values = _slerp(values.astype(np.float32), other(shape), strength)
        return np.ascontiguousarray(values, np.float32)

    def path(self, shape: tuple[int, ...], low: float, high: float) -> BrownianTree:
        """Return the Brownian tree for an SDE sampler. It depends on the seed alone, and not on the stream."""
        return BrownianTree(self._seed, low, high, lambda seed: Noise(seed, self._sampler_rng)(shape))


def _slerp(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    """A1111 takes each column of each channel as one vector, and not the whole latent."""
    start, end = start.astype(np.float64), end.astype(np.float64)
    lengths = np.linalg.norm(start, axis=1, keepdims=True) * np.linalg.norm(end, axis=1, keepdims=True)
    angle = np.arccos(((start * end).sum(axis=1, keepdims=True) / lengths).clip(-1, 1))
    sine = np.sin(angle)
    turned = np.sin((1 - share) * angle) * start + np.sin(share * angle) * end
    return np.divide(turned, sine, out=start + (end - start) * share, where=sine > 1e-6)  # equal seeds have no angle


class _Twister:
    """torch's CPU source: 24-bit uniforms from MT19937, through Box-Muller in blocks of 16."""

    def __init__(self, seed: int) -> None:
        self._state = np.random.RandomState(seed & _LOW_32)

    def _uniforms(self, count: int) -> np.ndarray:
        return (self._state.randint(0, 2**32, count, np.uint32) & 0xFFFFFF).astype(np.float32) * np.float32(2**-24)

    def normals(self, count: int) -> np.ndarray:
        if count < 16:
            raise ValueError("torch draws fewer than 16 values another way, and no latent is that small")
        values = self._uniforms(count)
        whole = count - count % 16
        values[:whole] = self._box_muller(values[:whole])
        if whole < count:
            values[-16:] = self._box_muller(self._uniforms(16))
        return values

    @staticmethod
    def _box_muller(uniforms: np.ndarray) -> np.ndarray:
        first, second = uniforms.reshape(-1, 2, 8).transpose(1, 0, 2)
        radius = np.sqrt(-2 * np.log(1 - first))
        angle = np.float32(math.tau) * second
        return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()


class _Philox:
    """Philox 4x32-10 (Salmon et al. 2011), counted by (call, 0, element, 0). Each element takes one normal."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._calls = 0

    def normals(self, count: int) -> np.ndarray:
        counter: np.ndarray = np.zeros((4, count), np.uint64)
        a, b, c, d = counter
        a[:] = self._calls
        c[:] = np.arange(count)
        self._calls += 1
        for turn in range(10):
            low_key = (self._seed + turn * 0x9E3779B9) & _LOW_32
            high_key = ((self._seed >> 32) + turn * 0xBB67AE85) & _LOW_32
            p, q = a * 0xD2511F53, c * 0xCD9E8D57
            a = (q >> 32) ^ b ^ low_key
            b = q & _LOW_32
            c = (p >> 32) ^ d ^ high_key
            d = p & _LOW_32
        return np.sqrt(-2 * np.log((a + 0.5) / 2**32)) * np.sin((b + 0.5) * (math.tau / 2**32))


class BrownianTree:
    """The Brownian path that torchsde grows from a seed, which A1111 and ComfyUI give their SDE samplers.

    It covers the levels from `low` to `high`. `draw` returns a seed's first latent.
    """

    def __init__(self, seed: int, low: float, high: float, draw: Callable[[int], np.ndarray]) -> None:
        self._seed = seed
        self._draw = draw
        self._low, self._high = _rounded(low), _rounded(high)
        self._normals = lru_cache(_CACHED_DRAWS)(self._node_normals)

    def __call__(self, sigma: float, following: float) -> np.ndarray:
        """Return the path's change between two levels, scaled to unit variance."""
        start, stop = max(_rounded(following), self._low), min(_rounded(sigma), self._high)
        whole = self._normals(()) * math.sqrt(self._high - self._low)
        pieces = self._pieces(start, stop, self._low, self._high, whole, 0, 0) if start < stop else ()
        return sum(pieces, np.zeros_like(whole)) / -math.sqrt(sigma - following)

    def _node_normals(self, node: tuple[int, ...]) -> np.ndarray:
        return self._draw(
            int(np.random.SeedSequence(self._seed, spawn_key=node, pool_size=_ENTROPY_WORDS).generate_state(1)[0])
        )

    def _pieces(
        self, start: float, stop: float, low: float, high: float, change: np.ndarray, number: int, depth: int
    ) -> Iterator[np.ndarray]:
        """Yield the changes of the fewest nodes that cover `start` to `stop`. A Brownian bridge halves each node."""
        if start <= low and high <= stop:
            yield change
            return
        middle = round((low + high) / 2, _TREE_DIGITS)
        share = (middle - low) / (high - low)
        left = change * share + self._normals((number, depth)) * math.sqrt(share * (high - middle))
        if start < middle:
            yield from self._pieces(start, stop, low, middle, left, 2 * number, depth + 1)
        if stop > middle:
            yield from self._pieces(start, stop, middle, high, change - left, 2 * number + 1, depth + 1)


def _rounded(sigma: float) -> float:
    """A1111 and ComfyUI hold their levels in f32, and the tree depends on the exact value."""
    return round(float(np.float32(sigma)), _TREE_DIGITS)
