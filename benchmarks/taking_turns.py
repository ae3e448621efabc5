"""Times contenders that live in one process. They take turns, and each picture has a new prompt."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from peers_cases import new_prompts

_BEGAN = time.perf_counter()


def say(text: str) -> None:
    print(f"[{time.perf_counter() - _BEGAN:3.0f} s] {text}", flush=True)


def race(contenders: dict[str, Callable[[str], Any]], turns: int) -> None:
    prompts = new_prompts()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(1 + turns):
        for name, draw in contenders.items():
            began = time.perf_counter()
            results[name] = draw(next(prompts))
            seconds[name].append(time.perf_counter() - began)
    for name, (_, *warm) in seconds.items():
        stages = getattr(results[name], "stage_seconds", {})
        parts = "".join(f", {stage} {1000 * each:.0f}" for stage, each in stages.items())
        say(
            f"{name}: {1000 * statistics.median(warm):.0f} ms ({1000 * min(warm):.0f} to {1000 * max(warm):.0f}){parts}"
        )
