"""Settles how a picture is drawn in patches (PipeFusion): their number, and the steps that stay exact."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from sdnet.context import warn
from sdnet.families.interface import DENOISER
from sdnet.options import OptionError, Options
from sdnet.pipeline.passes import Pass
from sdnet.planning import Place
from sdnet.planning.parts import has_patches, in_patches
from sdnet.planning.splits import PATCHES, default_exact_steps, default_patches
from sdnet.sampling import SAMPLERS
from sdnet_proto.errors import Flag


def with_patches(
    options: Options, passes: Sequence[Pass], place: Place, label: str, has_tiles: bool
) -> tuple[Options, tuple[Pass, ...]]:
    """Fill in the options, and mark the calls that use old keys and values.

    Those are marked even if no patches were asked for, so that a plan can say what patches would gain.
    """
    obstacle = _obstacle(passes, has_tiles)
    if place.split != PATCHES and (options.patches or 1) == 1:
        for name in ("exact_steps", "exact_at"):
            if getattr(options, name) and not options.patches:
                warn(Flag(name), " has no effect without ", Flag("split"), " patches")
        return options, tuple(passes) if obstacle else _marked(passes, options.exact_steps or 1, options.exact_at)

    phases = {run.phase for pass_ in passes for call in pass_.predictions for run in call.runs}
    if not all(map(has_patches, phases)):
        obstacle = f"the denoiser of {label} is not a transformer", "split it by guidance or by layers"
    if obstacle:
        cause, remedy = obstacle
        asked = (Flag("split"), " patches") if place.split == PATCHES else (Flag("patches"),)
        raise OptionError(*asked, f" cannot be used, since {cause}", remedy=remedy)

    steps = min(pass_.steps for pass_ in passes)
    patches = options.patches or default_patches(steps, len(place.of(DENOISER)))
    exact_steps = options.exact_steps or default_exact_steps(steps, patches)
    marked = _marked(passes, exact_steps, options.exact_at)
    has_stale_steps = any(call.is_stale for pass_ in marked for call in pass_.predictions)
    if patches > 1 and steps and not has_stale_steps:
        why = "" if options.exact_steps else f", since with only {steps} steps they would change the picture visibly"
        usage = "draw more --steps, or accept a larger change with a lower --exact-steps"
        warn(f"every step is exact, and patches save no time{why}", field="exact_steps", usage=usage)
    drawn = tuple(_in_patches(pass_, patches if has_stale_steps else 1) for pass_ in marked)
    return replace(options, patches=patches, exact_steps=exact_steps), drawn


def _obstacle(passes: Sequence[Pass], has_tiles: bool) -> tuple[str, str] | None:
    """The reason why the picture cannot be drawn in patches, with its remedy."""
    if has_tiles:
        return "tiles keep every worker busy without changing the picture", "split it by layers"
    for pass_ in passes:
        if (sampler := pass_.recipe.sampler).order > 1:
            others = ", ".join(name for name, each in SAMPLERS.items() if each.order == 1)
            cause = f"the sampler {sampler.name} calls the denoiser twice in a step, and cannot advance patch by patch"
            return cause, f"choose from {others}"
    if any(len(call.runs) > 1 for pass_ in passes for call in pass_.predictions):
        return "each prompt that AND joins would need keys and values of its own", "split it by layers or by tokens"
    return None


def _marked(passes: Sequence[Pass], exact_steps: int, exact_at: Sequence[int]) -> tuple[Pass, ...]:
    """A step whose prompt differs from the last step's is exact too."""
    marked = []
    steps_before = 0
    for pass_ in passes:
        exact = {*range(exact_steps), *(step - 1 - steps_before for step in exact_at)}
        predictions = pass_.predictions[:1]
        for previous, call in pairwise(pass_.predictions):
            predictions.append(call._replace(is_stale=previous.runs == call.runs and call.step not in exact))
        marked.append(replace(pass_, predictions=predictions))
        steps_before += pass_.steps
    return tuple(marked)


def _in_patches(pass_: Pass, patches: int) -> Pass:
    predictions = []
    for call in pass_.predictions:
        [run] = call.runs
        phase = in_patches(run.phase, patches)
        is_stale = call.is_stale and phase.patches > 1
        predictions.append(call._replace(runs=(run._replace(phase=phase),), is_stale=is_stale))
    return replace(pass_, predictions=predictions)
