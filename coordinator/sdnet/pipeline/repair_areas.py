"""Turns what a detector found into the masks that face repair redraws, by ADetailer's rules and in its order.

Each mask covers only its own box, since a group photo of 24 megapixels may have a hundred.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageChops

from sdnet.options.adetailer import AdArgs
from sdnet.pictures import blur_mask
from sdnet.pictures.regions import Box, Size, size_of
from sdnet.vision.boxes import Detection

BLUR_REACH = 4  # in sigmas, beyond which a blurred mask is black


@dataclass(frozen=True)
class Area:
    box: Box
    mask: Image.Image  # in L, with the size of the box

    def within(self, box: Box) -> Area:
        """The same mask over another box, with black where it had no pixels."""
        left, top = self.box[:2]
        return Area(box, self.mask.crop((box[0] - left, box[1] - top, box[2] - left, box[3] - top)))

    def trimmed(self) -> Area | None:
        """Without its black borders. It is None if nothing else is left."""
        if (inner := self.mask.getbbox()) is None:
            return None
        return self.within(_moved(inner, *self.box[:2]))


def areas_of(found: Sequence[Detection], args: AdArgs, size: Size, allowed: Image.Image | None) -> list[Area]:
    """The areas to redraw, with their soft edges. They stay within `allowed`, a mask over the whole picture."""
    shapes = [_shape_of(each, args, size) for each in _chosen(found, args, size)]
    areas = list(filter(None, shapes))
    if areas and args.merge_masks:
        areas = [_merged(areas)]
    if args.invert_mask:
        whole = (0, 0, *size)
        areas = [Area(whole, ImageChops.invert(area.within(whole).mask)) for area in areas]
    return list(filter(None, (_softened(area, args.mask_blur, size, allowed) for area in areas)))


def _chosen(found: Sequence[Detection], args: AdArgs, size: Size) -> list[Detection]:
    """`found` is best first."""
    wanted = {name.casefold() for name in args.class_names}
    chosen = [each for each in found if not wanted or each.label.casefold() in wanted][: args.max_detections]

    def share(each: Detection) -> float:
        return replace(each, box=_clipped(each.box, size)).area / math.prod(size)

    def distance_from_centre(each: Detection) -> float:
        left, top, right, bottom = each.box
        return math.dist((left + right, top + bottom), size)

    chosen = [each for each in chosen if args.mask_min_ratio <= share(each) <= args.mask_max_ratio]
    orders: dict[str, Callable[[Detection], float]] = {
        "area": lambda each: -share(each),
        "confidence": lambda each: -each.score,
        "left_to_right": lambda each: each.box[0],
        "center_to_edge": distance_from_centre,
    }
    if args.mask_k_largest:
        chosen = sorted(chosen, key=orders[args.mask_k_by])[: args.mask_k_largest]
    return chosen if args.sort_by == "none" else sorted(chosen, key=orders[args.sort_by])


def _shape_of(found: Detection, args: AdArgs, size: Size) -> Area | None:
    """Its box or its own mask, moved and then dilated or eroded."""
    left, top, right, bottom = found.box
    box = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    if found.mask:
        mask = found.mask.resize(size_of(box), Image.Resampling.BILINEAR).point(lambda value: 255 * (value > 127))
    else:
        mask = Image.new("L", size_of(box), 255)
    area = Area(box, mask).within(_clipped(box, size))
    area = Area(_moved(area.box, args.x_offset, -args.y_offset), area.mask)
    if (inside := area.within(_clipped(area.box, size)).trimmed()) is None:
        return None
    kernel = abs(args.dilate_erode)
    area = inside.within(_grown(inside.box, kernel, size))
    painted = np.asarray(area.mask) > 0
    painted = _dilated(painted, kernel) if args.dilate_erode >= 0 else ~_dilated(~painted, kernel)
    return Area(area.box, Image.fromarray(painted).convert("L")).trimmed()


def _dilated(painted: np.ndarray, kernel: int) -> np.ndarray:
    """As OpenCV dilates with a square of this side, so by half of it in each direction."""
    if kernel < 2:
        return painted
    for _ in range(2):  # the rows, and after turning it the columns
        padded = np.pad(painted, ((0, 0), (kernel // 2 + 1, (kernel - 1) // 2)))
        counts = padded.cumsum(axis=1, dtype=np.int32)
        painted = (counts[:, kernel:] > counts[:, :-kernel]).T
    return painted


def _merged(areas: Sequence[Area]) -> Area:
    lefts, tops, rights, bottoms = zip(*(area.box for area in areas), strict=True)
    box = min(lefts), min(tops), max(rights), max(bottoms)
    mask = Image.new("L", size_of(box))
    for area in areas:
        mask.paste(255, _moved(area.box, -box[0], -box[1]), area.mask)
    return Area(box, mask)


def _softened(area: Area, blur: int, size: Size, allowed: Image.Image | None) -> Area | None:
    area = area.within(_grown(area.box, BLUR_REACH * blur, size))
    mask = blur_mask(area.mask, blur)
    if allowed:
        permitted = allowed.crop(area.box)
        if not ImageChops.darker(area.mask, permitted).getbbox():  # only its soft edge may be repainted
            return None
        mask = ImageChops.darker(mask, permitted)
    return Area(area.box, mask).trimmed()


def _moved(box: Box, right: int, down: int) -> Box:
    return box[0] + right, box[1] + down, box[2] + right, box[3] + down


def _grown(box: Box, margin: int, size: Size) -> Box:
    return _clipped((box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin), size)


def _clipped(box: Sequence[float], size: Size) -> Box:
    left, top, right, bottom = (min(max(round(edge), 0), side) for edge, side in zip(box, size * 2, strict=True))
    return left, top, right, bottom
