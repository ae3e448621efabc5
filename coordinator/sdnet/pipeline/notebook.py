"""Shows pictures in Jupyter and other notebooks. A notebook's file holds all that it shows, so that is kept small."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from PIL import Image, ImageOps

from sdnet.pictures import encode_picture

if TYPE_CHECKING:
    from sdnet.pipeline.result import Picture

LONGEST_SIDE = 2048
THUMBNAIL_SIDE = 256
MOST_THUMBNAILS = 100


def png_of(picture: Picture) -> bytes:
    return encode_picture(_within(picture.image, LONGEST_SIDE))


def thumbnails_of(pictures: Sequence[Picture]) -> str:
    figures = "".join(map(_figure, pictures[:MOST_THUMBNAILS]))
    html = f'<div style="display: flex; flex-wrap: wrap; gap: 8px">{figures}</div>'
    if len(pictures) > MOST_THUMBNAILS:
        html += f"<p>These are the first {MOST_THUMBNAILS} of {len(pictures)} pictures.</p>"
    return html


def _figure(picture: Picture) -> str:
    image = _within(picture.image, THUMBNAIL_SIDE)
    format = "PNG" if image.has_transparency_data else "JPEG"
    data = base64.b64encode(encode_picture(image, format)).decode()
    varied = picture.varied or {"seed": str(picture.seed)}
    caption = ", ".join(f"{flag} {value}" for flag, value in varied.items())
    return (
        f'<figure style="margin: 0; max-width: {THUMBNAIL_SIDE}px">'
        f'<img src="data:image/{format.lower()};base64,{data}" alt="{escape(picture.prompt[:200])}">'
        f"<figcaption>[{picture.index}] {escape(caption)}</figcaption></figure>"
    )


def _within(image: Image.Image, side: int) -> Image.Image:
    return image if max(image.size) <= side else ImageOps.contain(image, (side, side))
