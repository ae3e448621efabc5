"""Makes a transformer's ControlNets part of its denoiser, where the user has asked for a split of it.

A split by tokens or by patches divides a single graph. A split by layers could do without, but every residual would
then cross two links, where the joined graph sends only its two streams from one worker to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sdnet.families.interface import DENOISER
from sdnet.options import OptionError, Options
from sdnet.pipeline.passes import Pass, Prediction
from sdnet.planning import Place
from sdnet.planning.joining import as_one_run
from sdnet.planning.parts import has_tokens
from sdnet.planning.place import kind_of
from sdnet.planning.splits import LAYERS, PATCHES, TOKENS
from sdnet.runs import Phase
from sdnet_proto.errors import Flag


def with_controlnets_inside(passes: Sequence[Pass], options: Options, place: Place) -> tuple[Pass, ...]:
    """Return the passes as they are, unless one of those splits was asked for."""
    placed = next((module for module in place.modules if kind_of(module) == "controlnet"), None)
    is_named = place.split in (TOKENS, PATCHES)
    is_wanted = is_named or (options.patches or 1) > 1 or (place.split == LAYERS and not placed)
    if not options.controls or not is_wanted:
        return tuple(passes)
    phases = {run.phase for pass_ in passes for call in pass_.predictions for run in call.runs}
    joined = {phase: _joined(phase) for phase in phases}
    if not all(map(has_tokens, joined.values())):  # a UNet
        return tuple(passes)
    if placed:
        asked = (Flag("split"), f" {place.split}") if is_named else (Flag("patches"),)
        raise OptionError(
            *asked,
            " divides the ControlNets together with the denoiser, so ",
            Flag("place"),
            f" cannot name {placed}",
            remedy=f"place only {DENOISER}, or split it by layers or by guidance",
        )

    def rewritten(call: Prediction) -> Prediction:
        return call._replace(runs=tuple(run._replace(phase=joined[run.phase]) for run in call.runs))

    return tuple(replace(pass_, predictions=list(map(rewritten, pass_.predictions))) for pass_ in passes)


def has_controlnets_inside(passes: Sequence[Pass]) -> bool:
    """Whether ControlNets act without runs of their own, so that they need no workers either."""
    return any(call.strengths and len(call.runs[0].phase.runs) == 1 for pass_ in passes for call in pass_.predictions)


def _joined(phase: Phase) -> Phase:
    return phase._replace(runs=(as_one_run(phase.runs),))
