"""A folder in place of an input picture."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sdnet.options import MAX_BATCH, OptionError, Options

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"),
    *(".ppm", ".pgm", ".pbm", ".psd", ".jp2", ".qoi", ".tga"),
)

# What tools add to a photo's name when they save its mask or its control map.
_ROLE = re.compile(r"[-_. ](mask|control|(open|dw)?pose|depth|canny|edges?|lineart|scribble|normal|seg)$")


class Slot(NamedTuple):
    """An input picture of `Options`."""

    flag: str
    control: int | None = None  # which ControlNet's


def is_folder(picture: object) -> bool:
    return isinstance(picture, str) and os.path.isdir(picture)


def folders_in(options: Options) -> dict[Slot, str]:
    given = {
        Slot("init-img"): options.init_img,
        **{Slot("control-image", index): unit.image for index, unit in enumerate(options.controls)},
        Slot("mask"): options.mask,
    }
    return {slot: str(picture) for slot, picture in given.items() if is_folder(picture)}


def _natural(name: str) -> tuple[list[str | int], str]:
    """frame2 comes before frame10."""
    parts = re.split("([0-9]+)", _stem(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", Path(path).stem).casefold()


def pictures_in(folder: str, flag: str) -> list[str]:
    """Subfolders, hidden files and files of other kinds are passed over."""
    try:
        with os.scandir(folder) as entries:
            named = (each for each in entries if each.name.lower().endswith(_SUFFIXES) and each.name[0] != ".")
            found = [each.path for each in itertools.islice(filter(os.DirEntry.is_file, named), MAX_BATCH + 1)]
    except OSError as problem:
        raise OptionError(f"--{flag}: the folder {folder} cannot be read: {problem.strerror}") from None
    if not found:
        raise OptionError(f"--{flag}: the folder {folder} holds no pictures; its subfolders are not searched")
    if len(found) > MAX_BATCH:
        raise OptionError(f"--{flag}: a folder may hold {MAX_BATCH:,} pictures, and {folder} has more; divide it")
    return sorted(found, key=_natural)


def paired(options: Options) -> dict[Slot, list[str]]:
    """The files of each folder among the inputs, in lists of one length. The first folder sets the order."""
    folders = folders_in(options)
    listed = {slot: pictures_in(folder, slot.flag) for slot, folder in folders.items()}
    if list(listed) == [Slot("mask")] and isinstance(options.init_img, str):
        own = _namesakes([options.init_img], listed[Slot("mask")])[0]
        return {Slot("mask"): [own]} if own else listed
    for slot in list(listed)[1:]:
        leader = next(iter(listed))
        listed[slot] = _partners(listed[leader], listed[slot], slot.flag, folders[slot])
    return listed


def _namesakes(leaders: Sequence[str], others: Sequence[str]) -> list[str | None]:
    """For cat.jpg that is cat.jpg, else cat.png or the like, else cat_mask.png or cat_pose.png."""
    names = {Path(path).name: path for path in others}
    stems = {_ROLE.sub("", _stem(path)): path for path in others}
    stems |= {_stem(path): path for path in reversed(others)}
    return [
        names.get(Path(path).name) or stems.get(_stem(path)) or stems.get(_ROLE.sub("", _stem(path)))
        for path in leaders
    ]


def _partners(leaders: list[str], others: list[str], flag: str, folder: str) -> list[str]:
    partners = _namesakes(leaders, others)
    if all(partners):
        return list(filter(None, partners))
    alone = Path(leaders[partners.index(None)])
    raise OptionError(
        f"--{flag}: the folder {folder} has no picture named like {alone.name}; folders are paired by name, "
        f"so give its partner a name such as {alone.stem}.png"
    )
