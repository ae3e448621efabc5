"""The arithmetic of drawing at any size, and of upscaling to one."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdnet import Options, SdnetError
from sdnet.options import MAX_SIDE, MIN_SIDE
from sdnet.pictures import resize_latent
from sdnet.pipeline.sizes import covering, frame_of, frames_of

sides = st.integers(1, 200) | st.integers(1, MAX_SIDE)
models = st.builds(
    lambda multiple, size: SimpleNamespace(defaults=SimpleNamespace(multiple=multiple, size=size)),
    st.sampled_from([8, 16, 32]),
    st.sampled_from([128, 512, 1024]),
)


@given(st.tuples(sides, sides), models)
def test_what_is_drawn_is_the_least_that_the_model_takes_and_that_covers_the_picture(size, model):
    if max(size) > MAX_SIDE // MIN_SIDE * min(size):
        with pytest.raises(SdnetError, match="too narrow"):
            frame_of(size, model)
        return
    frame, multiple = frame_of(size, model), model.defaults.multiple
    assert frame.size == size and (frame.inner == size) == (min(size) >= MIN_SIDE)
    assert frame.inner[0] / frame.inner[1] == pytest.approx(size[0] / size[1], rel=1 / MIN_SIDE)
    for drawn, inner in zip(frame.drawn, frame.inner, strict=True):
        assert drawn % multiple == 0 and 0 <= drawn - inner < multiple and inner >= MIN_SIDE and drawn <= MAX_SIDE


@settings(max_examples=30)
@given(st.tuples(st.integers(64, 130), st.integers(64, 130)), models, st.sampled_from([(), (3,), (4,)]))
def test_cropping_undoes_padding(size, model, channels):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], *channels), np.uint8))
    frame = frame_of(size, model)
    padded = frame.padded(picture)
    assert padded.size == frame.drawn and frame.cropped(padded) == picture


@settings(max_examples=30)
@given(st.tuples(st.integers(64, 200), st.integers(64, 200)), models, st.integers(2, 3))
def test_an_enlarged_latent_keeps_each_part_of_the_picture_in_its_place(size, model, scale):
    def places(frame):
        """Each cell holds where its middle is, as shares of the picture's sides."""
        axes = [
            (np.arange(4, drawn, 8) - start) / inner
            for drawn, start, inner in zip(frame.drawn, frame.box, frame.inner, strict=False)
        ]
        return np.stack(np.meshgrid(*axes), axis=-1)[None]

    first, second = frames_of((size, (size[0] * scale, size[1] * scale)), model)
    expected = places(second)
    enlarged = resize_latent(places(first), *expected.shape[1:3], spans=second.spans_in(first))
    inside = (expected > 0.07) & (expected < 0.93)
    assert np.abs(enlarged - expected)[inside].max() < 1e-5


@given(st.tuples(sides, sides), sides, st.none() | sides)
def test_an_upscale_covers_the_given_sides_and_meets_one(shape, width, height):
    size = covering(shape, width, height)
    assert size[0] >= width and size[1] >= (height or 1) and (size[0] == width or size[1] == height)
    assert abs(size[0] * shape[1] - size[1] * shape[0]) <= max(shape)


def test_a_size_and_a_scale_clash_unless_one_is_the_later():
    with pytest.raises(SdnetError, match="--upscale-scale and --upscale-height both say"):
        Options.from_dict({"upscale-scale": 2, "upscale-height": 100})
    assert Options(upscale_scale=2).updated({"upscale-width": 100}) == Options(upscale_width=100)
    assert Options(upscale_width=100).updated({"upscale-scale": 2}) == Options(upscale_scale=2)
