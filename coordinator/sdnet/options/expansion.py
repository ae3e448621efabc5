"""Turns any options into one plain `Options` for each picture: batches, grids, wildcards and folders of pictures."""

from __future__ import annotations

import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sdnet.context import warn
from sdnet.options.axes import (
    PROMPTS,
    REPLACE,
    VARY,
    Axis,
    errors_of_the_grid,
    is_unset,
    label,
    labels,
    read_axis,
    spelt_out,
)
from sdnet.options.fields import OptionError
from sdnet.options.folders import PictureSlot, folders_in, paired
from sdnet.options.options import FIELDS, PROMPT_OPTIONS, Options
from sdnet.options.parts import MAX_BATCH, MAX_PROMPT_CHARACTERS
from sdnet.options.table import UPSCALE
from sdnet.options.values import shown
from sdnet.text.wildcards import Wildcards, escaped, has_wildcards
from sdnet_proto.errors import Flag

if TYPE_CHECKING:
    from PIL.Image import Image

RANDOM_SEEDS = 2**32  # Other tools take no larger seed.

# One picture's prompts with their wildcards drawn and then escaped, by option. "wildcards" holds their caption.
Picks = dict[str, str]
_REPLAYED: ContextVar[Sequence[Picks]] = ContextVar("replayed", default=())


@dataclass(frozen=True)
class Cell:
    """One picture of a request."""

    options: Options  # with a batch count of 1, no output, and its wildcards drawn and then escaped
    varied: dict[str, str]  # what sets it apart, by flag; "wildcards" holds their picks
    varied_fields: frozenset[str] = frozenset()  # the fields that `vary` set, whose errors belong to the grid
    own_input: str = ""  # the picture that a folder or `vary` gave it

    @property
    def source(self) -> str:
        """The file of the input picture that it is named after, if it has one."""
        options = self.options
        inputs = (self.own_input, options.init_img, *(unit.image for unit in options.controls), *options.ref_image)
        return next((each for each in inputs if each and isinstance(each, str)), "")

    @property
    def picks(self) -> Picks:
        prompts = {name: getattr(self.options, name) for name in PROMPT_OPTIONS}
        return prompts | {"wildcards": self.varied.get("wildcards", "")}


@dataclass(frozen=True)
class Series:
    """All the pictures of a request."""

    cells: list[Cell]  # in the grid's reading order
    captions: Sequence[Sequence[dict[str, str]]] = ()  # of the grid's columns, its rows, and then its panels, by flag
    is_plain_batch: bool = False  # The pictures differ only in their seeds.
    name_of: Callable[[str], str] = str  # what the grid calls a flag

    @property
    def headings(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(map(self._heading, dimension)) for dimension in self.captions)

    def _heading(self, caption: dict[str, str]) -> str:
        return "\n".join(f"{self.name_of(flag)}: {value or '(nothing)'}" for flag, value in caption.items())

    def grid(self, images: Iterable[Image]) -> Image | None:
        """The labelled grid of the finished pictures, or None without `vary`."""
        if not self.headings:
            return None
        from sdnet.pictures.grid import labelled_grid  # imported late, since it brings in Pillow

        return labelled_grid(images, self.headings)


class _Dimensions(NamedTuple):
    axes: list[Axis]
    files: dict[PictureSlot, list[str]]
    sizes: list[int]  # of each axis, then of the batch and of the folders


def random_seed() -> int:
    """It leaves room for the largest batch to count up from it."""
    return secrets.randbelow(RANDOM_SEEDS - MAX_BATCH)


def with_seeds(options: Options) -> Options:
    """The options with a random seed in place of a negative one, and likewise the subseed where it has an effect."""
    if min(options.seed, options.subseed) >= 0:
        return options
    seed = options.seed if options.seed >= 0 else random_seed()
    subseed = options.subseed if options.subseed >= 0 else random_seed()
    uses_subseed = options.subseed_strength or options.vary
    return replace(options, seed=seed, subseed=subseed if uses_subseed else 0)


def relevant(options: Options) -> Options:
    """`--mode upscale` keeps only the options that it uses. A job file's other defaults are for its other rows."""
    if not options.only_upscales:
        return options
    used = {name: getattr(options, name) for name, field in FIELDS.items() if field.in_upscale}
    used["mode"] = UPSCALE
    return Options(**used)


def varied_options(options: Options) -> list[str]:
    """The flags that `vary` names. No file is read."""
    return [read_axis(text).flag for text in options.vary]


def is_series(options: Options) -> bool:
    """Whether the pictures differ in more than their seeds."""
    prompts = (getattr(options, name) for name in PROMPT_OPTIONS)
    return bool(options.vary or folders_in(options) or any(map(has_wildcards, prompts)))


def picture_count(options: Options) -> int:
    """It counts the pictures without building their options."""
    return math.prod(_dimensions(relevant(options)).sizes)


def _dimensions(options: Options) -> _Dimensions:
    axes = [spelt_out(read_axis(text)) for text in options.vary]
    files = paired(options)
    sizes = [*(len(axis.entries) for axis in axes), options.batch_count, max(map(len, files.values()), default=1)]
    if math.prod(sizes) > MAX_BATCH:
        names = [*(f"of {axis.flag}" for axis in axes), "in a batch", "in the folder"]
        factors = " x ".join(f"{size} {name}" for size, name in zip(sizes, names, strict=True) if size > 1)
        cause = f"that is {math.prod(sizes):,} pictures ({factors}), and one run may draw {MAX_BATCH:,}"
        raise OptionError(cause, field="vary" if axes else "batch_count")
    return _Dimensions(axes, files, sizes)


@contextmanager
def replaying(picks: Sequence[Picks]) -> Iterator[None]:
    """Within it, `expand` gives its cells these picks from an earlier expansion, and reads no wildcard list.

    With none, the wildcards are drawn as usual.
    """
    token = _REPLAYED.set(picks)
    try:
        yield
    finally:
        _REPLAYED.reset(token)


def expand(options: Options) -> Series:
    """One cell for each picture. Only a plain batch may still have a negative seed, which each of its cells keeps."""
    options = relevant(options)
    if not is_series(options):
        return Series([Cell(one, {}) for one in _plain_batch(options)], is_plain_batch=True)
    axes, files, sizes = _dimensions(options)
    _check_axes(options, axes, files)
    base = replace(options, batch_count=1, output=None, wildcards_dir=None)
    # A point is one combination of the axes' values. The seeds of the batch and the folders' files multiply it.
    points = [_varied(base, axes, entries) for entries in _first_fastest([axis.entries for axis in axes])]
    varied_fields = frozenset(name for axis in axes for name in _searches(base, axis) or [axis.name])
    batch = _batch(options, axes, points)
    file_rows = list(zip(*files.values(), strict=True)) or [()]
    captions = _captions(axes, batch, list(files), file_rows)

    wildcards = Wildcards(options.wildcards_dir)
    replayed = _REPLAYED.get()
    cells = []
    for number, position in enumerate(_first_fastest([range(size) for size in sizes])):
        *_, in_batch, in_folder = position
        point = points[number % len(points)]
        changes = batch[in_batch] | _inputs(point, dict(zip(files, file_rows[in_folder], strict=True)))
        varied: dict[str, str] = {}
        for dimension, index in zip(captions, position, strict=True):
            varied |= dimension[index]
        picks = replayed[number] if replayed else _drawn(wildcards, point, changes.get("seed", point.seed))
        if picks["wildcards"]:
            varied["wildcards"] = picks["wildcards"]
        changes |= {name: picks[name] for name in PROMPT_OPTIONS if name in picks}
        one = replace(point, **changes)
        if folders_in(one):
            raise OptionError(VARY, ": a value that joins several pictures with | cannot hold a folder")
        cells.append(Cell(one, varied, varied_fields, _own_input(one, options)))
    return Series(cells, [dimension for dimension in captions if dimension[0]] if axes else ())


def _plain_batch(options: Options) -> list[Options]:
    if options.batch_count == 1 and options.output is None:
        return [options]
    first = replace(options, batch_count=1, output=None)
    if options.seed < 0 or (options.subseed_strength and options.subseed < 0):
        return [first] * options.batch_count
    later = map(options.seeds, range(1, options.batch_count))
    return [first, *(replace(first, seed=seed, subseed=subseed) for seed, subseed in later)]


def _first_fastest(dimensions: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Every combination in a grid's reading order, in which the first dimension changes fastest."""
    return (backwards[::-1] for backwards in itertools.product(*dimensions[::-1]))


def _captions(
    axes: list[Axis], batch: list[dict[str, Any]], slots: list[PictureSlot], file_rows: Sequence[tuple[str, ...]]
) -> list[list[dict[str, str]]]:
    """For each dimension and each position along it, the labels by flag."""
    captions = []
    for key, axis in zip(_numbered([axis.flag for axis in axes]), axes, strict=True):
        captions.append([{key: text} for text in labels(axis)])
    captions.append([{name: str(seed) for name, seed in seeds.items()} for seeds in batch])
    keys = _numbered([slot.flag for slot in slots])
    captions.append([{key: label("mask", file) for key, file in zip(keys, row, strict=True)} for row in file_rows])
    return captions


def _drawn(wildcards: Wildcards, options: Options, seed: int) -> Picks:
    """Draw the wildcards. Each picks the same in the hires prompt as in the first."""
    drawn = {name: wildcards.draw(getattr(options, name), seed, name.removeprefix("hires_")) for name in PROMPT_OPTIONS}
    caption = ", ".join(pick for name in PROMPTS for pick in drawn[name].picks if pick)
    return {name: escaped(each.text) for name, each in drawn.items()} | {"wildcards": caption}


def _own_input(one: Options, asked: Options) -> str:
    """The first input file that differs from the request's. A start picture comes before its mask and its maps."""
    shared_maps = [unit.image for unit in asked.controls]
    inputs = [(one.init_img, [asked.init_img]), *((unit.image, shared_maps) for unit in one.controls)]
    inputs.append((one.mask, [asked.mask]))
    return next((own for own, shared in inputs if isinstance(own, str) and own not in shared), "")


def _numbered(flags: Sequence[str]) -> list[str]:
    """A flag that comes again is given a number: lora, lora 2."""
    return [f"{flag} {count + 1}" if (count := flags[:at].count(flag)) else flag for at, flag in enumerate(flags)]


def _check_axes(options: Options, axes: list[Axis], files: dict[PictureSlot, list[str]]) -> None:
    names = [axis.name for axis in axes]
    for axis in axes:
        field = FIELDS["prompt" if axis.name == REPLACE else axis.name]
        first = shown(axis.entries[0])
        if axis.name not in (REPLACE, "lora") and names.count(axis.name) > 1 and not _searches(options, axis):
            raise OptionError(VARY, f" names {axis.flag} twice", remedy="list all its values in one")
        if any(slot.name == axis.name for slot in files):
            raise OptionError(Flag(axis.name), " is a folder, so ", VARY, " cannot vary it too", field="vary")
        if options.mode == UPSCALE and (not field.in_upscale or axis.name == "seed"):
            raise OptionError(VARY, f" {axis.flag} has no effect on a picture that is only enlarged")
        if field.needs and field.needs not in names and not _is_set(options, field.needs):
            raise OptionError(VARY, f" {axis.flag} has no effect without ", Flag(field.needs))
        if axis.name in ("seed", "subseed") and any(entry.startswith("-") for entry in axis.entries):
            usage = f"for random ones give --{axis.flag} -1 and -b 4"
            raise OptionError(VARY, f" {axis.flag} takes fixed seeds, such as 1-4", usage=usage)
        if axis.name == REPLACE and not _searches(options, axis):
            raise OptionError(VARY, f" prompt-sr replaces its first value, but neither prompt holds {first}")
        if axis.name in PROMPTS and getattr(options, axis.name) and not _searches(options, axis):
            warn(f"the {axis.flag} does not hold {first}, so each value replaces all of it", field="vary")


def _is_set(options: Options, name: str) -> bool:
    return bool(options.controls if FIELDS[name].is_control_column else getattr(options, name))


def _searches(options: Options, axis: Axis) -> list[str]:
    """The prompts in which the axis replaces its first value."""
    prompts = [name for name in PROMPTS if axis.name in (name, REPLACE)]
    return [name for name in prompts if axis.entries[0] and axis.entries[0] in getattr(options, name)]


def _varied(base: Options, axes: list[Axis], entries: Sequence[str]) -> Options:
    changes: dict[str, Any] = {"vary": ()}
    with errors_of_the_grid():
        for axis, entry in zip(axes, entries, strict=True):
            if prompts := _searches(base, axis):
                for name in prompts:
                    changes[name] = _replaced(changes.get(name, getattr(base, name)), axis.entries[0], entry)
            elif axis.name == "lora":  # These join the request's LoRAs. One that is there already changes its weight.
                added = () if is_unset(axis, entry) else Options(lora=entry).lora  # type: ignore[arg-type]
                changes["lora"] = list({lora.path: lora for lora in (*changes.get("lora", base.lora), *added)}.values())
            else:
                changes[axis.name] = None if is_unset(axis, entry) else entry
        return base.updated(changes | dict.fromkeys(_left_out(changes)))


def _left_out(changes: dict[str, Any]) -> set[str]:
    """What is varied to none takes its settings with it, so that a grid can compare with and without."""
    gone = {name for name, value in changes.items() if value is None}
    gone |= {FIELDS[name].goes_with for name in gone if FIELDS[name].goes_with}
    gone_needs = gone - {"tiled"}  # Without `tiled` a large picture is still drawn in tiles, with their settings.
    return gone | {name for name, field in FIELDS.items() if field.needs in gone_needs}


def _replaced(prompt: str, old: str, new: str) -> str:
    if len(prompt) + prompt.count(old) * (len(new) - len(old)) > MAX_PROMPT_CHARACTERS:
        raise OptionError(f"with {shown(new)} in it the prompt has more than {MAX_PROMPT_CHARACTERS:,} characters")
    return prompt.replace(old, new)


def _batch(options: Options, axes: list[Axis], points: list[Options]) -> list[dict[str, Any]]:
    """What each picture of a batch changes. All of a grid's cells count up the same one of the two seeds."""
    if options.batch_count == 1:
        return [{}]
    name = "subseed" if max(point.subseed_strength for point in points) else "seed"
    if any(axis.name == name for axis in axes):
        cause = (Flag("batch_count"), f" counts the {name} up, and ", VARY, " sets it too")
        raise OptionError(*cause, field="vary", remedy="leave one of them out")
    return [{name: getattr(options, name) + index} for index in range(options.batch_count)]


def _inputs(options: Options, files: dict[PictureSlot, str]) -> dict[str, Any]:
    """The changes that put one file in place of each folder."""
    kept = (slot for slot in folders_in(options) if slot in files and slot.control is None)
    changes: dict[str, Any] = {slot.name: files[slot] for slot in kept}
    if any(slot.control is not None for slot in files):
        changes["controls"] = tuple(
            replace(unit, image=files.get(PictureSlot("control_image", index), unit.image))
            for index, unit in enumerate(options.controls)
        )
    return changes
