"""Chooses the preset for Stable Diffusion's few-step checkpoints and LoRAs, by their names."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet.families.naming import Guess, ParsedName
from sdnet.files.errors import ModelError
from sdnet.sampling import PRESETS

FINE_TUNE_STEPS = 6  # their makers recommend 4 to 8
_TITLES = {"turbo": "Turbo", "lightning": "Lightning", "hyper": "Hyper-SD", "lcm": "LCM", "dmd": "DMD2", "tcd": "TCD"}


def guess_preset(own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
    """A LoRA that distils the model decides before the model's `own` names do."""
    for name in loras:
        if (method := name.lora_method()) in _TITLES:
            return _as_published(name, method, "LoRA")
    for name in own:
        if method := name.checkpoint_method():
            return _as_published(name, method, "checkpoint") if name.is_plain else _fine_tune(name, method)
    return None


def _as_published(name: ParsedName, method: str, kind: str) -> Guess:
    """With the settings of the method's own makers."""
    preset, steps = method, name.steps
    if kind == "checkpoint" and steps == 1 and method in ("lightning", "hyper", "dmd"):
        raise ModelError(
            f"{name.text} is named like the one-step {_TITLES[method]} checkpoint, which needs a way of sampling that "
            "sdnet lacks; use one for 2 steps or more, or add --preset none if the name misleads"
        )
    if method == "hyper":
        preset = f"hyper-sd-{steps}{'-cfg' * name.says('cfg')}"
        preset = preset if preset in PRESETS else "hyper-sd-8-cfg" if name.says("cfg") else "hyper-sd-4"
    elif method == "turbo" and kind == "LoRA":  # extracted from the checkpoint, it is too weak for a single step
        steps = steps or 4
    return name.guess(preset, f"a few-step {kind} ({_TITLES[method]})", steps)


def _fine_tune(name: ParsedName, method: str) -> Guess:
    """These mix a distilled model with an ordinary one, so they take more steps than the original."""
    preset = method if method in ("lcm", "dmd", "tcd") else "few-step"
    return name.guess(preset, f"a few-step fine-tune ({_TITLES[method]})", name.steps or FINE_TUNE_STEPS)
