"""Lists a folder that is given in place of an input picture, and pairs the files of several such folders."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sdnet.options.fields import OptionError, flag_of
from sdnet.options.options import Options
from sdnet.options.parts import MAX_BATCH
from sdnet_proto.errors import Flag

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"),
    *(".ppm", ".pgm", ".pbm", ".psd", ".jp2", ".qoi", ".tga"),
)

# What tools add to a photo's name when they save its mask or its control map.
_ROLE = re.compile(r"[-_. ](mask|control|(open|dw)?pose|depth|canny|edges?|lineart|scribble|normal|seg)$")


class PictureSlot(NamedTuple):
    """An input picture of `Options` that may be a folder."""

    name: str  # its field
    control: int | None = None  # which ControlNet it belongs to

    @property
    def flag(self) -> str:
        return flag_of(self.name)


_MASK = PictureSlot("mask")


def folders_in(options: Options) -> dict[PictureSlot, str]:
    given = {
        PictureSlot("init_img"): options.init_img,
        **{PictureSlot("control_image", index): unit.image for index, unit in enumerate(options.controls)},
        _MASK: options.mask,
    }
    return {slot: picture for slot, picture in given.items() if isinstance(picture, str) and os.path.isdir(picture)}


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key by which frame2 comes before frame10."""
    parts = re.split("([0-9]+)", _stem(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", Path(path).stem).casefold()


def pictures_in(folder: str, field: str) -> list[str]:
    """Subfolders, hidden files and files of other kinds are ignored. Errors name the option `field`."""
    flag = Flag(field)
    try:
        with os.scandir(folder) as entries:
            named = (each for each in entries if each.name.lower().endswith(_SUFFIXES) and each.name[0] != ".")
            found = [each.path for each in itertools.islice(filter(os.DirEntry.is_file, named), MAX_BATCH + 1)]
    except OSError as problem:
        raise OptionError(flag, f": the folder {folder} cannot be read: {problem.strerror}") from None
    if not found:
        raise OptionError(flag, f": the folder {folder} holds no pictures; its subfolders are not searched")
    if len(found) > MAX_BATCH:
        cause = f": a folder may hold {MAX_BATCH:,} pictures, and {folder} has more"
        raise OptionError(flag, cause, remedy="divide it")
    return sorted(found, key=_natural)


def paired(options: Options) -> dict[PictureSlot, list[str]]:
    """The files of each folder among the inputs, in lists of one length. The first folder sets the order."""
    folders = folders_in(options)
    listed = {slot: pictures_in(folder, slot.name) for slot, folder in folders.items()}
    if list(listed) == [_MASK] and isinstance(options.init_img, str):
        own = _namesakes([options.init_img], listed[_MASK])[0]
        return {_MASK: [own]} if own else listed
    for slot in list(listed)[1:]:
        leader = next(iter(listed))
        listed[slot] = _partners(listed[leader], listed[slot], slot.name, folders[slot])
    return listed


def _namesakes(leaders: Sequence[str], others: Sequence[str]) -> list[str | None]:
    """Each leader's partner. That of cat.jpg is cat.jpg, else cat.png or the like, else cat_mask.png or the like."""
    names = {Path(path).name: path for path in others}
    stems = {_ROLE.sub("", _stem(path)): path for path in others}
    stems |= {_stem(path): path for path in reversed(others)}
    return [
        names.get(Path(path).name) or stems.get(_stem(path)) or stems.get(_ROLE.sub("", _stem(path)))
        for path in leaders
    ]


def _partners(leaders: list[str], others: list[str], field: str, folder: str) -> list[str]:
    partners = _namesakes(leaders, others)
    if all(partners):
        return list(filter(None, partners))
    alone = Path(leaders[partners.index(None)])
    raise OptionError(
        Flag(field),
        f": the folder {folder} has no picture named like {alone.name}",
        remedy=f"folders are paired by name, so give its partner a name such as {alone.stem}.png",
    )
