"""The built-in model follows its prompt and its control picture, judged from the pixels that sdnet draws."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import sdnet

OUTLINE = Path(__file__).parents[2] / "docs/demo-outline.png"
HOUSE_ON_THE_LEFT = (13, 71, 65, 104)  # its walls in that outline: left, top, right, bottom
PAINTS = {"red": (224, 49, 47), "yellow": (251, 213, 52), "purple": (138, 63, 209), "green": (35, 160, 71)}


@pytest.fixture(scope="module")
def draw(pipeline):
    def draw(prompt, **options):
        given = {"prompt": prompt, "model": "demo", "steps": 10, "type": "f32", "place": "desk", **options}
        return np.asarray(pipeline.generate(sdnet.Options.from_dict(given)).image).astype(float)

    return draw


def painted(picture, colour):
    """Where the picture has that colour, in light or in shade."""
    paint = np.array(PAINTS[colour], float)
    brightness = np.linalg.norm(picture, axis=2)
    return (picture @ paint > 0.992 * brightness * np.linalg.norm(paint)) & (brightness > 0.6 * np.linalg.norm(paint))


def extent(mask):
    """Left, top, right and bottom, ignoring stray pixels."""
    rows, columns = np.nonzero(mask.sum(1) > 2)[0], np.nonzero(mask.sum(0) > 2)[0]
    return columns[0], rows[0], columns[-1], rows[-1]


def test_it_is_small_enough_to_ship():
    folder = Path(str(files("sdnet") / "data/demo"))
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= 20e6


@pytest.mark.parametrize(("seed", "colour"), list(enumerate(PAINTS)))
def test_the_subject_has_its_colour(draw, seed, colour):
    picture = draw(f"a {colour} house in the snow on a sunny day", seed=seed)
    assert picture.shape == (128, 128, 3)
    areas = {name: painted(picture, name).sum() for name in PAINTS}
    assert areas.pop(colour) > 800 and max(areas.values()) < 150


@pytest.mark.parametrize(
    ("words", "sky"), [("at noon", (130, 195, 245)), ("at dusk", (235, 105, 122)), ("at night", (22, 33, 85))]
)
def test_the_sky_shows_the_time(draw, words, sky):
    assert np.median(draw(f"a tree {words}")[36:48], (0, 1)) == pytest.approx(sky, abs=35)


@pytest.mark.parametrize(
    ("words", "ground"),
    [("in a meadow", (70, 150, 70)), ("by the sea", (35, 120, 185)), ("in the desert", (200, 143, 74))],
)
def test_the_ground_shows_the_place(draw, words, ground):
    assert np.median(draw(f"a balloon {words} on a sunny day")[-6:], (0, 1)) == pytest.approx(ground, abs=25)


def test_each_subject_has_its_shape(draw):
    shapes = {}
    for subject in ("house", "tree", "boat", "lighthouse", "balloon"):
        mask = painted(draw(f"a red {subject} in the middle of the sea on a sunny day"), "red")
        left, top, right, bottom = extent(mask)
        shapes[subject] = {
            "width": right - left,
            "top": top,
            "bottom": bottom,
            "full": mask[top:bottom, left:right].mean(),
        }
    assert min(shapes, key=lambda name: shapes[name]["width"]) == "lighthouse"
    assert max(shapes, key=lambda name: shapes[name]["width"]) in ("boat", "house")
    assert shapes["boat"]["full"] < 0.55 < shapes["tree"]["full"]
    # A crown and a balloon's envelope end well above the ground, and the balloon is the higher.
    assert shapes["balloon"]["bottom"] < shapes["tree"]["bottom"] + 5 < shapes["house"]["bottom"]
    assert shapes["balloon"]["top"] < shapes["tree"]["top"] - 8


def test_the_subject_stands_on_its_side(draw):
    left, right = (painted(draw(f"a red tree on the {side}, snow, day"), "red") for side in ("left", "right"))
    assert np.nonzero(left)[1].mean() < 54 and np.nonzero(right)[1].mean() > 74


def test_unknown_words_are_passed_over(draw):
    picture = draw("masterpiece, best quality, an oil painting of a purple house in the snow, daylight, 8k")
    assert painted(picture, "purple").sum() > 800
    assert np.median(picture[-6:], (0, 1)).min() > 160


def test_an_empty_prompt_draws_a_scene_and_not_noise(draw):
    picture = draw("")
    assert picture.std((0, 1)).max() > 20 and np.median(np.abs(np.diff(picture, axis=1))) <= 1


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_subject_fills_the_control_outline(draw, mirrored):
    outline, (left, top, right, bottom) = Image.open(OUTLINE), HOUSE_ON_THE_LEFT
    if mirrored:
        outline, left, right = ImageOps.mirror(outline), 127 - right, 127 - left
    picture = draw("a green house in the snow, day", control_net="demo", control_image=outline)
    assert extent(painted(picture, "green")) == pytest.approx((left, top, right, bottom), abs=4)


def test_a_canny_map_carries_a_shape_into_another_picture(draw):
    source = draw("a red balloon on the right, snow, day", seed=1)
    control = {"control_net": "demo", "control_image": Image.fromarray(source.astype(np.uint8)), "canny": True}
    # The prompt names neither the subject nor its side.
    before, after = painted(source, "red"), painted(draw("purple, snow, day", seed=2, **control), "purple")
    assert (before & after).sum() / (before | after).sum() > 0.7
