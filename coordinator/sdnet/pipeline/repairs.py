"""Reads and checks what face repair (ADetailer) needs: the detectors, and how each region is drawn.

A region is inpainted with the picture's own model and settings. They are taken from the settled options, which are
also the record's, so `--from` gives the same regions.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from PIL import Image

from sdnet.context import warn
from sdnet.files.errors import about_option
from sdnet.lookup.detectors import find_detector
from sdnet.options import ADETAILER, FIELDS, OptionError, Options
from sdnet.options.adetailer import AD_OPTIONS, AD_STRENGTH, AD_SUFFIXES, AdArgs
from sdnet.options.fields import CONTROLNETS, FROM_PICTURE, HIRES, REPAIR, TILES, UPSCALING, HelpGroup
from sdnet.pictures.regions import Size
from sdnet.pipeline.model_cache import ModelCache, OnceCache
from sdnet.pipeline.prepare import DiffusionSetup, prepare_diffusion
from sdnet.pipeline.prompting import MAX_READINGS, Prompting
from sdnet.planning import Place
from sdnet.sampling import find_sampler
from sdnet.text import wildcards
from sdnet_proto.errors import Flag, SdnetError

if TYPE_CHECKING:
    from sdnet.vision.detectors import Detector

SKIP = "[SKIP]"
MOST_EXCESS = 0.1  # by which the share of the steps that are made may exceed the strength
_SEPARATOR = re.compile(r"\s*\[SEP\]\s*")
# These stand for a region's pixels, which are known only once the picture is drawn.
_BLANK, _WHITE = Image.new("RGB", (8, 8)), Image.new("L", (8, 8), 255)


def _defaults_of(*groups: HelpGroup) -> dict[str, Any]:
    titles = {group.title for group in groups}
    own = (field for field in FIELDS.values() if field.group in titles and not field.is_control_column)
    return {field.name: field.default for field in own}


# The options that say how the picture as a whole is drawn, at their defaults. A region has none of them.
WITHOUT_LAYOUT: dict[str, Any] = {
    **{name: FIELDS[name].default for name in ("width", "height", "patches", "exact_steps", "exact_at")},
    **_defaults_of(FROM_PICTURE, CONTROLNETS, HIRES, TILES),
}


@dataclass(frozen=True, eq=False)
class RepairSetup:
    """One detector, and all that is settled about redrawing what it finds."""

    suffix: str  # of its options' names
    path: str
    detector: Detector
    args: AdArgs  # with the confidence, the size and the strength filled in
    prompts: tuple[tuple[str, str], ...]  # with the negative one, for each region; the last serves the rest
    options: Options  # of a region, apart from its prompts and its size
    models: ModelCache
    _setups: OnceCache = field(default_factory=lambda: OnceCache(MAX_READINGS))

    @property
    def size(self) -> Size:
        assert self.args.inpaint_width and self.args.inpaint_height
        return self.args.inpaint_width, self.args.inpaint_height

    @cached_property
    def drawings(self) -> list[DiffusionSetup]:
        """One for each of the prompts that is not skipped."""
        return list(filter(None, (self.drawing(number, self.size) for number in range(len(self.prompts)))))

    @property
    def steps(self) -> int:
        """Those of one region."""
        return self.drawings[0].steps if self.drawings else 0

    def drawing(self, number: int, size: Size) -> DiffusionSetup | None:
        """How a region is drawn, or None if it is skipped. The caller puts its start picture and its mask in."""
        prompts = self.prompts[min(number, len(self.prompts) - 1)]
        if prompts[0].strip() == SKIP:
            return None
        return self._setups.get((prompts, size), partial(self._prepared, *prompts, size))

    def _prepared(self, prompt: str, negative: str, size: Size) -> DiffusionSetup:
        with _about_repair(self.suffix):
            options = _with_prompts(self.options, prompt, negative, self.models)
            setup = prepare_diffusion(replace(options, width=size[0], height=size[1]), Place(), self.models)
        inputs = replace(setup.inputs, start=None, mask=None, settled=None)
        return replace(setup, options=replace(setup.options, init_img=_BLANK, mask=_WHITE), inputs=inputs)


def prepare_repairs(options: Options, native_side: int, models: ModelCache) -> tuple[RepairSetup, ...]:
    """`options` are the picture's settled ones, and `native_side` is its model's."""
    if options.mode == ADETAILER and not (options.ad_model or options.ad_model_2):
        options = replace(options, ad_model=find_detector(options, "face_detector"))
    repairs = []
    for suffix in AD_SUFFIXES:
        model, *others = (name + suffix for name in AD_OPTIONS)
        if getattr(options, model):
            repairs.append(_repair(options, suffix, native_side, models))
        elif given := next((name for name in others if getattr(options, name)), None):
            warn(Flag(given), " has no effect without ", Flag(model))
    return tuple(repairs)


def with_repairs(options: Options, repairs: tuple[RepairSetup, ...]) -> Options:
    """The picture's options with the files that its repairs use, for its record."""
    called = (file for repair in repairs for drawing in repair.drawings for file in drawing.options.prompt_files)
    paths: dict[str, Any] = {f"ad_model{repair.suffix}": repair.path for repair in repairs}
    return replace(options, **paths, prompt_files=tuple(dict.fromkeys((*options.prompt_files, *called))))


def _repair(options: Options, suffix: str, native_side: int, models: ModelCache) -> RepairSetup:
    from sdnet.vision.detectors import load_detector  # late, since few pictures use a detector

    model_field, prompt_field, negative_field, args_field = (name + suffix for name in AD_OPTIONS)
    path = find_detector(options, model_field)
    with about_option(model_field):
        detector = models.detector(load_detector, path)
    args = _filled(AdArgs.parse(getattr(options, args_field)), options, detector, native_side)
    known = {label.casefold() for label in detector.labels}
    if known and (unknown := [name for name in args.class_names if name.casefold() not in known]):
        cause = f" names the class {unknown[0]!r}, and the detector knows {', '.join(detector.labels[:20])}"
        raise OptionError(Flag(args_field), cause)

    positives, negatives = (_segments(getattr(options, name)) for name in (prompt_field, negative_field))
    count = min(max(len(positives), len(negatives)), args.max_detections)
    positives += positives[-1:] * count
    negatives += negatives[-1:] * count
    prompts = tuple(zip(positives[:count], negatives[:count], strict=True))
    with _about_repair(suffix):
        return RepairSetup(suffix, path, detector, args, prompts, _region_options(options, args), models)


def _segments(prompt: str) -> list[str]:
    return _SEPARATOR.split(wildcards.literal(prompt))


def _filled(args: AdArgs, options: Options, detector: Detector, native_side: int) -> AdArgs:
    """Where nothing else is drawn, the picture's size and strength are the regions'."""
    width, height, strength = args.inpaint_width, args.inpaint_height, args.denoising_strength
    if options.mode == ADETAILER:
        width, height = width or options.width, height or options.height
        strength = options.strength if strength is None else strength
    return replace(
        args,
        confidence=detector.confidence if args.confidence is None else args.confidence,
        inpaint_width=width or height or native_side,
        inpaint_height=height or width or native_side,
        denoising_strength=AD_STRENGTH if strength is None else strength,
    )


def _region_options(picture: Options, args: AdArgs) -> Options:
    """The model, the LoRAs, the IP-Adapters and the sampling are the picture's."""
    assert args.denoising_strength is not None and picture.steps is not None
    own = WITHOUT_LAYOUT | _defaults_of(REPAIR, UPSCALING) | {"mode": FIELDS["mode"].default}
    own |= {"init_img": _BLANK, "mask": _WHITE, "strength": args.denoising_strength}
    if args.sample_method:  # its name may end in a schedule's
        named = find_sampler(args.sample_method)[1]
        own |= {"sampling_method": args.sample_method, "scheduler": named.name if named else picture.scheduler}
    stated = {"scheduler": args.scheduler, "cfg_scale": args.cfg_scale, "clip_skip": args.clip_skip}
    own |= {name: value for name, value in stated.items() if value is not None}
    if args.steps or args.scheduler or not picture.sigmas:
        own |= {"sigmas": (), "steps": _enough_steps(args.steps or picture.steps, args.denoising_strength)}
    return replace(picture, **own)


def _enough_steps(steps: int, strength: float) -> int:
    """A strength keeps whole steps, so a model of one step would draw a new face from pure noise at any strength."""
    while (int(strength * steps) + 1) / steps > strength + MOST_EXCESS + 1e-9:
        steps += 1
    return steps


def _with_prompts(options: Options, prompt: str, negative: str, models: ModelCache) -> Options:
    """The LoRAs that the picture's prompt names stay, since a model may need them for its few steps.

    Where the region's prompt names one of them too, its own weight holds.
    """
    model = models.model(options)
    inherited = Prompting(options, model)
    own = replace(
        options,
        prompt=_completed(prompt, inherited.words(options.prompt)),
        negative_prompt=_completed(negative, inherited.words(options.negative_prompt)),
    )
    with about_option("prompt"):
        named_again = {lora.path for lora in Prompting(own, model).tagged_loras()}
    kept = [lora for lora in inherited.tagged_loras() if lora.path not in named_again]
    return replace(own, lora=(*options.lora, *kept))


def _completed(own: str, inherited: str) -> str:
    return wildcards.escaped(own.replace("[PROMPT]", inherited) if own.strip() else inherited)


@contextmanager
def _about_repair(suffix: str) -> Iterator[None]:
    """The picture's own options were checked first, so an error about one of these is the repair's."""
    owners = {"prompt": "ad_prompt", "negative_prompt": "ad_negative_prompt"}
    owners |= dict.fromkeys(("sampling_method", "scheduler", "steps", "clip_skip", "width", "height"), "extra_ad_args")
    try:
        yield
    except SdnetError as error:
        if owner := owners.get(error.problem.field):
            error.problem = replace(
                error.problem, field=owner + suffix, cause=("in the repair, ", *error.problem.cause)
            )
        raise
