"""`Options` as JSON and back. Records, the server's queue, job rows and Ray all use it.

The JSON is keyed by flag and holds what differs from the defaults. It is `Options.to_dict`, limited to some scopes and
with something that JSON can hold in place of each input picture.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sdnet.options.fields import Field, FieldKind, OptionError, Scope
from sdnet.options.options import FIELDS, Options, option_name
from sdnet.options.parts import NamedPicture, PictureSource
from sdnet.options.values import listed
from sdnet_proto.errors import Flag

StorePicture = Callable[[str, Any], Any]
LoadPicture = Callable[[str, Any], Any]

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def to_json(
    options: Options, *, scopes: Collection[Scope] = tuple(Scope), store_picture: StorePicture | None = None
) -> dict[str, Any]:
    """`store_picture(field_name, picture)` gives the JSON for an input picture. The default is `inline_picture`."""
    data = {}
    for flag, value in options.to_dict().items():
        field = FIELDS[flag.replace("-", "_")]
        if field.scope not in scopes:
            continue
        if field.kind is FieldKind.PICTURE:
            value = _each_picture(field, value, store_picture or inline_picture)
        elif isinstance(value, list):
            value = [list(each) if isinstance(each, tuple) else each for each in value]
        data[flag] = value
    return data


def from_json(data: Mapping[str, Any], *, load_picture: LoadPicture | None = None) -> Options:
    """`load_picture(field_name, stored)` gives back the picture for what `store_picture` returned."""
    given = {}
    for key, value in data.items():
        field = FIELDS.get(option_name(key))
        if field and field.kind is FieldKind.PICTURE and value is not None:
            value = _each_picture(field, value, load_picture or load_inline_picture)
        given[key] = value
    return Options.from_dict(given)


def _each_picture(field: Field, value: Any, convert: Callable[[str, Any], Any]) -> Any:
    if not field.repeats:
        return convert(field.name, value)
    return [None if each is None else convert(field.name, each) for each in listed(value)]


def inline_picture(_field_name: str, picture: Any) -> Any:
    """A file's name stays as it is. Bytes are written as base64, and a Pillow image is first saved without loss."""
    if isinstance(picture, str):
        return picture
    if not isinstance(picture, bytes):
        file = io.BytesIO()
        picture.save(file, "PNG" if picture.mode in _PNG_MODES else "TIFF")
        picture = file.getvalue()
    stored = {"base64": base64.b64encode(picture).decode()}
    if isinstance(picture, NamedPicture):
        stored["name"] = picture.name
    return stored


def load_inline_picture(field_name: str, stored: Any) -> PictureSource:
    if not isinstance(stored, Mapping):
        return stored  # type: ignore[no-any-return]  # `Options` checks it.
    try:
        data = base64.b64decode(stored["base64"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise OptionError(Flag(field_name), " holds a stored picture that is damaged") from None
    return NamedPicture(data, str(stored["name"])) if "name" in stored else data
