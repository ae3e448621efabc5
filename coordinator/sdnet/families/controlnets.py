"""What the ControlNets of all families share."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from sdnet.families.interface import FileKind, Moment
from sdnet.families.kinds import own_families
from sdnet.files.errors import ModelError
from sdnet.files.sources import Source


def strength_inputs(moment: Moment) -> dict[str, np.ndarray]:
    return {f"strength{index}": np.full((1, 1, 1, 1), each, np.float32) for index, each in moment.strengths.items()}


def refuse_controlnet(source: Source, label: str, family: str, remedy: str) -> NoReturn:
    """Refuse another family's ControlNet, and say what it is for. `label` and `family` are the model's."""
    made_for = own_families(source, FileKind.CONTROLNET) or "another model"
    raise ModelError(f"{source.shown} is a ControlNet for {made_for}, but {label} is {family}", remedy=remedy)
