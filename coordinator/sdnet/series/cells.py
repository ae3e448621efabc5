"""Turns a series into one plain `Options` for each picture."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sdnet.options import MAX_BATCH, MAX_PROMPT_CHARACTERS, PROMPT_OPTIONS, UPSCALE, OptionError, Options
from sdnet.series.axes import PROMPTS, REPLACE, Axis, is_unset, label, labels, read_axis, spelt_out
from sdnet.series.folders import Slot, folders_in, paired
from sdnet.series.upscaling import OF_UPSCALING, relevant
from sdnet.text.wildcards import Wildcards, escaped, has_wildcards
from sdnet.values import shown

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

# Varying one of these without what it adjusts would draw the same picture many times.
_NEEDS = {
    "subseed": "subseed_strength",
    "strength": "init_img",
    **dict.fromkeys(("ip_adapter_strength", "clip_vision"), "ip_adapter"),
    **dict.fromkeys(("control_image", "control_strength", "control_start", "control_end", "canny"), "control_net"),
    **dict.fromkeys(("tile_size", "tile_overlap"), "tiled"),
    **dict.fromkeys(("mask_blur", "mask_fill", "only_masked", "only_masked_padding"), "mask"),
    **dict.fromkeys(("upscale_repeats", "upscale_scale", "upscale_tile_size"), "upscale_model"),
}
_TOGETHER = {"ip_adapter": "ip_adapter_image", "ip_adapter_image": "ip_adapter", "init_img": "mask"}

# One picture's prompts with their wildcards drawn and then escaped, by option. "wildcards" holds their caption.
Picks = dict[str, str]
_REPLAYED: ContextVar[Sequence[Picks]] = ContextVar("replayed", default=())


@dataclass(frozen=True)
class Cell:
    options: Options  # of one picture, with its wildcards drawn and then escaped
    varied: dict[str, str]  # what sets it apart, by flag; "wildcards" holds their picks

    @property
    def picks(self) -> Picks:
        prompts = {name: getattr(self.options, name) for name in PROMPT_OPTIONS}
        return prompts | {"wildcards": self.varied.get("wildcards", "")}


@dataclass(frozen=True)
class Series:
    cells: list[Cell]  # in the grid's reading order
    headings: tuple[tuple[str, ...], ...] = ()  # of the grid's columns, its rows, and then its panels

    def grid(self, images: Iterable[Image]) -> Image | None:
        """None without `vary`."""
        if not self.headings:
            return None
        from sdnet.pictures.grid import labelled_grid

        return labelled_grid(images, self.headings)


class _Plan(NamedTuple):
    axes: list[Axis]
    files: dict[Slot, list[str]]
    sizes: list[int]  # of each axis, then of the batch and of the folders


def varied_options(options: Options) -> list[str]:
    """The flags that `vary` names. No file is read."""
    return [read_axis(text).flag for text in options.vary]


def is_series(options: Options) -> bool:
    prompts = (getattr(options, name) for name in PROMPT_OPTIONS)
    return bool(options.vary or folders_in(options) or any(map(has_wildcards, prompts)))


def picture_count(options: Options) -> int:
    """Without building any."""
    return math.prod(_plan(relevant(options)).sizes)


def _plan(options: Options) -> _Plan:
    axes = [spelt_out(read_axis(text)) for text in options.vary]
    files = paired(options)
    sizes = [*(len(axis.entries) for axis in axes), options.batch_count, max(map(len, files.values()), default=1)]
    if math.prod(sizes) > MAX_BATCH:
        names = [*(f"of {axis.flag}" for axis in axes), "in a batch", "in the folder"]
        factors = " x ".join(f"{size} {name}" for size, name in zip(sizes, names, strict=True) if size > 1)
        raise OptionError(f"that is {math.prod(sizes):,} pictures ({factors}), and one run may draw {MAX_BATCH:,}")
    return _Plan(axes, files, sizes)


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


def expand(options: Options) -> Series | None:
    """None for a plain batch. A random seed or subseed must have been drawn by now."""
    if not is_series(options):
        return None
    axes, files, sizes = _plan(options)
    _check_axes(options, axes, files)
    base = replace(options, batch_count=1, output=None, wildcards_dir=None)
    corners = [
        _varied(base, axes, entries[::-1]) for entries in itertools.product(*(axis.entries for axis in axes[::-1]))
    ]
    batch = _batch(options, axes, corners)
    captions = [[{key: text} for text in labels(axis)] for key, axis in zip(_keys(axes), axes, strict=True)]
    names = _keys([Axis(slot.flag, []) for slot in files])
    rows = list(zip(*files.values(), strict=True)) or [()]
    captions.append([{name: str(seed) for name, seed in seeds.items()} for seeds in batch])
    captions.append([{name: label("mask", file) for name, file in zip(names, row, strict=True)} for row in rows])

    wildcards, replayed, cells = Wildcards(options.wildcards_dir), _REPLAYED.get(), []
    for number, backwards in enumerate(itertools.product(*map(range, sizes[::-1]))):
        *_, in_batch, in_folder = place = backwards[::-1]
        corner = corners[number % len(corners)]
        changes = batch[in_batch] | _inputs(corner, dict(zip(files, rows[in_folder], strict=True)))
        varied = {key: text for own, index in zip(captions, place, strict=True) for key, text in own[index].items()}
        picks = replayed[number] if replayed else _drawn(wildcards, corner, changes.get("seed", corner.seed))
        if picks["wildcards"]:
            varied["wildcards"] = picks["wildcards"]
        changes |= {name: picks[name] for name in PROMPT_OPTIONS}
        one = replace(corner, **changes)
        if folders_in(one):
            raise OptionError("--vary: a value that joins several pictures with | cannot hold a folder")
        cells.append(Cell(one, varied))
    return Series(cells, tuple(tuple(map(_heading, own)) for own in captions if own[0]) if axes else ())


def _drawn(wildcards: Wildcards, options: Options, seed: int) -> Picks:
    """A wildcard picks the same in the hires prompt as in the first."""
    drawn = {name: wildcards.draw(getattr(options, name), seed, name.removeprefix("hires_")) for name in PROMPT_OPTIONS}
    caption = ", ".join(pick for name in PROMPTS for pick in drawn[name].picks if pick)
    return {name: escaped(each.text) for name, each in drawn.items()} | {"wildcards": caption}


def _heading(varied: dict[str, str]) -> str:
    return "\n".join(f"{flag}: {value or '(nothing)'}" for flag, value in varied.items())


def _keys(axes: Sequence[Axis]) -> list[str]:
    flags = [axis.flag for axis in axes]
    return [f"{flag} {count + 1}" if (count := flags[:at].count(flag)) else flag for at, flag in enumerate(flags)]


def _check_axes(options: Options, axes: list[Axis], files: dict[Slot, list[str]]) -> None:
    names = [axis.name for axis in axes]
    for axis in axes:
        if axis.name not in (REPLACE, "lora") and names.count(axis.name) > 1 and not _searches(options, axis):
            raise OptionError(f"--vary names {axis.flag} twice; list all its values in one")
        if any(slot.flag == axis.flag for slot in files):
            raise OptionError(f"--{axis.flag} is a folder, so --vary cannot vary it too")
        if options.mode == UPSCALE and (axis.flag not in OF_UPSCALING or axis.name == "seed"):
            raise OptionError(f"--vary {axis.flag} has no effect on a picture that is only enlarged")
        needed = _NEEDS.get(axis.name)
        if needed and needed not in names and not getattr(options, needed.replace("control_net", "controls")):
            raise OptionError(f"--vary {axis.flag} has no effect without --{needed.replace('_', '-')}")
        if axis.name in ("seed", "subseed") and any(entry.startswith("-") for entry in axis.entries):
            raise OptionError(
                f"--vary {axis.flag} takes fixed seeds, such as 1-4; for random ones give --{axis.flag} -1 and -b 4"
            )
        if axis.name == REPLACE and not _searches(options, axis):
            raise OptionError(
                f"--vary prompt-sr replaces its first value, but neither prompt holds {shown(axis.entries[0])}"
            )
        if axis.name in PROMPTS and getattr(options, axis.name) and not _searches(options, axis):
            log.warning("the %s does not hold %s, so each value replaces all of it", axis.flag, shown(axis.entries[0]))


def _searches(options: Options, axis: Axis) -> list[str]:
    """The prompts in which the axis replaces its first value."""
    prompts = [name for name in PROMPTS if axis.name in (name, REPLACE)]
    return [name for name in prompts if axis.entries[0] and axis.entries[0] in getattr(options, name)]


def _varied(base: Options, axes: list[Axis], entries: Sequence[str]) -> Options:
    changes: dict[str, Any] = {"vary": ()}
    try:
        for axis, entry in zip(axes, entries, strict=True):
            if prompts := _searches(base, axis):
                for name in prompts:
                    changes[name] = _replaced(changes.get(name, getattr(base, name)), axis.entries[0], entry)
            elif axis.name == "lora":  # they join those of --lora, and one that is there already changes its weight
                added = () if is_unset(axis, entry) else Options(lora=entry).lora  # type: ignore[arg-type]
                changes["lora"] = list({lora.path: lora for lora in (*changes.get("lora", base.lora), *added)}.values())
            else:
                changes[axis.name] = None if is_unset(axis, entry) else entry
        return base.updated(changes | dict.fromkeys(_left_out(changes)))
    except OptionError as problem:
        raise OptionError(f"--vary: {problem}") from None


def _left_out(changes: dict[str, Any]) -> set[str]:
    """What is varied to none takes its settings with it, so that a grid can compare with and without."""
    gone = {name for name, value in changes.items() if value is None}
    gone |= {_TOGETHER[name] for name in gone if name in _TOGETHER}
    return gone | {name for name, needed in _NEEDS.items() if needed in gone and needed != "tiled"}


def _replaced(prompt: str, old: str, new: str) -> str:
    if len(prompt) + prompt.count(old) * (len(new) - len(old)) > MAX_PROMPT_CHARACTERS:
        raise OptionError(f"with {shown(new)} in it the prompt has more than {MAX_PROMPT_CHARACTERS:,} characters")
    return prompt.replace(old, new)


def _batch(options: Options, axes: list[Axis], corners: list[Options]) -> list[dict[str, Any]]:
    """What each picture of a batch changes. All of a grid's cells count up the same one of the two seeds."""
    if options.batch_count == 1:
        return [{}]
    counting = replace(options, subseed_strength=max(corner.subseed_strength for corner in corners))
    which, name = (1, "subseed") if counting.subseed_strength else (0, "seed")
    if any(axis.name == name for axis in axes):
        raise OptionError(f"--batch-count counts the {name} up, and --vary sets it too; leave one of them out")
    return [{name: counting.seeds(index)[which]} for index in range(options.batch_count)]


def _inputs(options: Options, files: dict[Slot, str]) -> dict[str, Any]:
    kept = (slot for slot in folders_in(options) if slot in files and slot.control is None)
    changes: dict[str, Any] = {slot.flag.replace("-", "_"): files[slot] for slot in kept}
    if any(slot.control is not None for slot in files):
        changes["controls"] = tuple(
            replace(unit, image=files.get(Slot("control-image", index), unit.image))
            for index, unit in enumerate(options.controls)
        )
    return changes
