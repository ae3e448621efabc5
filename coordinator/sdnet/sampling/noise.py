"""Draws the noise that other tools draw for a seed, so that the seed gives the same picture here."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

_LOW_32 = 0xFFFFFFFF
_BLOCK_VALUES = 1 << 17  # so many stay in the processor's cache from one operation to the next

_TREE_DIGITS, _ENTROPY_WORDS = 6, 24  # torchsde's resolution, and the words of entropy behind each seed
# Each step of an SDE sampler needs the latents of about 25 seeds, which take one core as long as the step takes a card.
_tree_threads = ThreadPoolExecutor(4, "sdnet-brownian")
_this_thread = threading.local()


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
        self._seed = seed % 2**64
        self._sampler_rng = sampler_rng or rng
        self._draw = self._later = _SOURCES[rng](self._seed).normals
        if seed_delta or self._sampler_rng != rng:
            self._later = _SOURCES[self._sampler_rng]((seed + seed_delta) % 2**64).normals
        self._variation = (Noise(subseed, rng), subseed_strength) if subseed_strength else None

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        """`shape` has channels last, but is filled channel by channel, as torch lays a latent out."""
        values = _channels_last(self._draw(math.prod(shape)), shape)
        self._draw = self._later
        if self._variation:
            other, strength = self._variation
            self._variation = None
            values = _slerp(values, other(shape), strength)
        return np.ascontiguousarray(values, np.float32)

    def path(self, shape: tuple[int, ...], low: float, high: float) -> BrownianTree:
        """Return the Brownian tree for an SDE sampler. It depends on the seed alone, and not on the stream."""
        return BrownianTree(self._seed, low, high, shape, self._sampler_rng)


def _channels_last(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    batch, _, _, channels = shape
    planes = values.reshape(batch, channels, -1)
    latent = np.empty((batch, planes.shape[2], channels), np.float32)
    if channels <= 4:  # numpy's own transposition would start a new loop for every cell
        for channel in range(channels):
            latent[..., channel] = planes[:, channel]
    else:
        latent[...] = planes.transpose(0, 2, 1)
    return latent.reshape(shape)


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

    def normals(self, count: int) -> np.ndarray:
        return _twisted(self._state, count)

    @staticmethod
    def first_normals(seeds: Sequence[int], count: int) -> Sequence[np.ndarray]:
        if not hasattr(_this_thread, "state"):  # to make one takes longer than to draw a small latent
            _this_thread.state = np.random.RandomState(0)
        state = _this_thread.state

        def seeded() -> Iterator[np.random.RandomState]:
            for seed in seeds:
                state.seed(seed)
                yield state

        if count % 16 or len(seeds) == 1:
            return [_twisted(each, count) for each in seeded()]
        values = np.empty((len(seeds), count), np.float32)
        _box_muller(np.concatenate([_words(each, count) for each in seeded()]), values)
        return list(values)


def _words(state: np.random.RandomState, count: int) -> np.ndarray:
    return state.randint(0, 2**32, count, np.uint32)


def _twisted(state: np.random.RandomState, count: int) -> np.ndarray:
    if count < 16:
        raise ValueError("torch draws fewer than 16 values another way, and no latent is that small")
    values = np.empty(count, np.float32)
    rest = count % 16
    for start in range(0, count - rest, _BLOCK_VALUES):
        block = values[start : min(start + _BLOCK_VALUES, count - rest)]
        _box_muller(_words(state, len(block)), block)
    if rest:
        _words(state, rest)  # torch draws these, and then draws the last 16 again
        _box_muller(_words(state, 16), values[-16:])
    return values


def _box_muller(words: np.ndarray, out: np.ndarray) -> None:
    """Of every 16 words, the first eight give radii and the others angles. It uses `words` up."""
    words &= 0xFFFFFF
    radius, angle = (half.astype(np.float32) for half in words.view(np.int32).reshape(-1, 2, 8).transpose(1, 0, 2))
    radius *= -(2**-24)
    radius += 1
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= math.tau * 2**-24
    first, second = out.reshape(-1, 2, 8).transpose(1, 0, 2)
    np.multiply(radius, np.cos(angle), out=first)
    np.multiply(radius, np.sin(angle, out=angle), out=second)


class _Philox:
    """Philox 4x32-10 (Salmon et al. 2011), counted by (call, 0, element, 0). Each element takes one normal."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._calls = 0

    def normals(self, count: int) -> np.ndarray:
        self._calls += 1
        return self.first_normals([self._seed], count, self._calls - 1)[0]

    @staticmethod
    def first_normals(seeds: Sequence[int], count: int, call: int = 0) -> Sequence[np.ndarray]:
        keys = np.array(seeds, np.uint64)[:, None]
        values = np.empty((len(seeds), count), np.float32)
        width = _BLOCK_VALUES // 4 // len(seeds)
        for start in range(0, count, width):
            elements = np.arange(start, min(start + width, count), dtype=np.uint64)
            values[:, start : start + width] = _philox_normals(keys, call, elements)
        return list(values)


def _philox_normals(keys: np.ndarray, call: int, elements: np.ndarray) -> np.ndarray:
    a, b, c, d = np.zeros((4, len(keys), len(elements)), np.uint64)
    a[:] = call
    c[:] = elements
    for turn in range(10):
        a *= 0xD2511F53
        c *= 0xCD9E8D57
        b ^= c >> 32
        b ^= ((keys & _LOW_32) + turn * 0x9E3779B9) & _LOW_32
        d ^= a >> 32
        d ^= ((keys >> 32) + turn * 0xBB67AE85) & _LOW_32
        a &= _LOW_32
        c &= _LOW_32
        a, b, c, d = b, c, d, a
    return np.sqrt(-2 * np.log((a + 0.5) / 2**32)) * np.sin((b + 0.5) * (math.tau / 2**32))


_SOURCES: dict[str, type[_Twister | _Philox]] = {"cpu": _Twister, "cuda": _Philox}


class _Span(NamedTuple):
    """A node of the Brownian tree, which covers the levels from `low` to `high`."""

    low: float
    high: float
    number: int = 0
    depth: int = 0

    def halves(self) -> tuple[_Span, _Span]:
        low, high, number, depth = self
        middle = round((low + high) / 2, _TREE_DIGITS)
        return _Span(low, middle, 2 * number, depth + 1), _Span(middle, high, 2 * number + 1, depth + 1)

    def descent(self, start: float, stop: float) -> Iterator[tuple[_Span, bool]]:
        """Yield the fewest nodes that cover `start` to `stop`, marked True, each after the nodes above it."""
        waiting = [self]
        while waiting:
            span = waiting.pop()
            is_covered = start <= span.low and span.high <= stop
            yield span, is_covered
            if not is_covered:
                waiting += [half for half in reversed(span.halves()) if start < half.high and half.low < stop]


class BrownianTree:
    """The Brownian path that torchsde grows from a seed, which A1111 and ComfyUI give their SDE samplers.

    It covers the levels from `low` to `high`. Each node takes the first latent of a seed of its own, from `rng`.
    """

    def __init__(self, seed: int, low: float, high: float, shape: tuple[int, ...], rng: str) -> None:
        self._seed = seed
        self._shape = shape
        self._size = math.prod(shape)
        self._draw = partial(_SOURCES[rng].first_normals, count=self._size)
        self._root = _Span(_rounded(low), _rounded(high))
        self._changes: dict[_Span, np.ndarray] = {}  # of the nodes of the last call, half of which the next one needs

    def __call__(self, sigma: float, following: float) -> np.ndarray:
        """Return the path's change between two levels, scaled to unit variance."""
        start, stop = max(_rounded(following), self._root.low), min(_rounded(sigma), self._root.high)
        total = np.zeros(self._size, np.float32)
        if start < stop:
            descent = list(self._root.descent(start, stop))
            self._halve([span for span, is_covered in descent if not is_covered])
            for span, is_covered in descent:
                if is_covered:
                    total += self._changes[span]
        total /= -math.sqrt(sigma - following)
        return _channels_last(total, self._shape)

    def _halve(self, spans: Sequence[_Span]) -> None:
        """A Brownian bridge divides each node's change between its halves. Other nodes are forgotten."""
        root = self._root
        halves = {span: span.halves() for span in spans}
        wanted = [root, *(half for pair in halves.values() for half in pair)]
        changes = self._changes = {span: self._changes[span] for span in wanted if span in self._changes}
        if root not in changes:
            changes[root] = self._draw([self._seed_of(())])[0] * math.sqrt(root.high - root.low)
        new = [span for span in spans if halves[span][0] not in changes]
        for span, normals in zip(new, self._normals(new), strict=True):
            left, right = halves[span]
            share = (left.high - span.low) / (span.high - span.low)
            normals *= math.sqrt(share * (span.high - left.high))
            changes[left] = changes[span] * share + normals
            changes[right] = changes[span] - changes[left]

    def _normals(self, spans: Sequence[_Span]) -> Iterator[np.ndarray]:
        seeds = [self._seed_of((span.number, span.depth)) for span in spans]
        length = max(1, _BLOCK_VALUES // self._size)
        batches = [seeds[start : start + length] for start in range(0, len(seeds), length)]
        for batch in _tree_threads.map(self._draw, batches) if len(batches) > 1 else map(self._draw, batches):
            yield from batch

    def _seed_of(self, key: tuple[int, ...]) -> int:
        return int(np.random.SeedSequence(self._seed, spawn_key=key, pool_size=_ENTROPY_WORDS).generate_state(1)[0])


def _rounded(sigma: float) -> float:
    """A1111 and ComfyUI hold their levels in f32, and the tree depends on the exact value."""
    return round(float(np.float32(sigma)), _TREE_DIGITS)
