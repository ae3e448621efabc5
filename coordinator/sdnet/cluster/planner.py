"""Placement as a pure function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plan:
    placement: Mapping[str, tuple[str, ...]]  # worker names by module: clip, unet, vae, controlnet1, ...
    reasons: tuple[str, ...] = ()
    seconds: float | None = None  # None where there was no choice, so nothing was measured
    stages: Mapping[str, float] = field(default_factory=dict)
    memory: Mapping[str, int] = field(default_factory=dict)
