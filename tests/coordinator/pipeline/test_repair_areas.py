"""The masks of a repair, against OpenCV's morphology on the whole picture, which ADetailer uses."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops

from sdnet.options.adetailer import AdArgs
from sdnet.pictures import blur_mask
from sdnet.pipeline.repair_areas import areas_of
from sdnet.vision.boxes import Detection

SIZE = (60, 44)
WHOLE = (0, 0, *SIZE)
_BOXES = st.builds(
    lambda left, top, width, height: (left, top, left + width, top + height),
    *(st.integers(-10, 65), st.integers(-10, 50), st.integers(1, 40), st.integers(1, 40)),
)
_ARGS = st.builds(
    AdArgs,
    x_offset=st.integers(-15, 15),
    y_offset=st.integers(-15, 15),
    dilate_erode=st.integers(-9, 9),
    mask_blur=st.integers(0, 5),
    merge_masks=st.booleans(),
    invert_mask=st.booleans(),
)


def whole_masks(boxes, args):
    masks = []
    for box in boxes:
        drawn, moved = Image.new("L", SIZE), Image.new("L", SIZE)
        drawn.paste(255, box)
        moved.paste(drawn, (args.x_offset, -args.y_offset))
        change = cv2.dilate if args.dilate_erode > 0 else cv2.erode
        masks.append(change(np.asarray(moved), np.ones([abs(args.dilate_erode) or 1] * 2, np.uint8)))
    masks = [mask for mask in masks if mask.any()]
    masks = [np.max(masks, axis=0)] if masks and args.merge_masks else masks
    soft = (blur_mask(Image.fromarray(~mask if args.invert_mask else mask), args.mask_blur) for mask in masks)
    return [mask for mask in soft if mask.getbbox()]


@given(st.lists(_BOXES, max_size=3), _ARGS)
def test_each_area_is_what_the_whole_picture_would_give(boxes, args):
    areas = areas_of([Detection(box, 0.9) for box in boxes], args, SIZE, None)
    assert [area.within(WHOLE).mask.tobytes() for area in areas] == [
        each.tobytes() for each in whole_masks(boxes, args)
    ]


@pytest.mark.parametrize(
    ("text", "lefts"),
    [
        ("", [50, 0, 26]),
        ("max_detections=2", [50, 0]),
        ("mask_k_largest=2", [0, 26]),
        ("mask_k_largest=2,mask_k_by=confidence", [50, 0]),
        ("mask_min_ratio=0.01,mask_max_ratio=0.1", [26]),
        ("sort_by=left_to_right", [0, 26, 50]),
        ("sort_by=center_to_edge", [26, 0, 50]),
        ("sort_by=area,classes=face", [0, 50]),
    ],
)
def test_detections_are_chosen_and_sorted(text, lefts):
    found = [Detection((50, 0, 54, 4), 0.9, "face"), Detection((0, 9, 20, 33), 0.8, "face")]
    found.append(Detection((26, 18, 34, 26), 0.7, "hand"))
    areas = areas_of(found, AdArgs.parse(f"dilate_erode=0,mask_blur=0,{text}"), SIZE, None)
    assert [area.box[0] for area in areas] == lefts


def test_a_segmentation_mask_is_stretched_over_its_box():
    half = Image.new("L", (4, 4))
    half.paste(255, (0, 0, 2, 4))
    [area] = areas_of([Detection((10, 8, 30, 40), 0.9, mask=half)], AdArgs(dilate_erode=0, mask_blur=0), SIZE, None)
    assert area.box == (10, 8, 20, 40) and not ImageChops.invert(area.mask).getbbox()
