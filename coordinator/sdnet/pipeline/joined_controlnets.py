"""Makes a transformer's ControlNets part of its denoiser, for the splits that divide one graph along its tokens."""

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
from sdnet.planning.splits import PATCHES, TOKENS
from sdnet.runs import Phase
from sdnet_proto.errors import Flag


def with_controlnets_inside(passes: Sequence[Pass], options: Options, place: Place) -> tuple[Pass, ...]:
    """Return the passes as they are, unless a split by tokens or by patches was asked for."""
    is_named = place.split in (TOKENS, PATCHES)
    if not options.controls or not (is_named or (options.patches or 1) > 1):
        return tuple(passes)
    phases = {run.phase for pass_ in passes for call in pass_.predictions for run in call.runs}
    joined = {phase: _joined(phase) for phase in phases}
    if not all(map(has_tokens, joined.values())):  # a UNet, which is refused for that reason
        return tuple(passes)
    if placed := next((module for module in place.modules if kind_of(module) == "controlnet"), None):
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


def _joined(phase: Phase) -> Phase:
    return phase._replace(runs=(as_one_run(phase.runs),))
