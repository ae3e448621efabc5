"""How A1111's scripts and `vary` become options, with no server."""

import base64
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdnet import Options, SdnetError
from sdnet.families.interface import Defaults
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import FieldKind, field_names
from sdnet.pictures import encode_picture
from sdnet.server import scripts
from sdnet.server.limits import with_library_axes
from sdnet.server.schemas import Img2Img, Txt2Img
from sdnet.server.settings import Settings
from sdnet.server.translate import translate

PHOTO = base64.b64encode(encode_picture(Image.new("RGB", (300, 200)))).decode()
PLOT, NOTHING = "X/Y/Z plot", [0, "", []]
SWITCHES = [True, False, False, False, False, False, False, 0]  # from draw_legend to margin_size


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("ESRGAN/sharp.pth", "Lora/ink.safetensors", "VAE/ft.pt"):
        (root / name).parent.mkdir()
        (root / name).touch()
    return root


def order(root, kind, script, arguments, **fields):
    request = kind.model_validate({"init_images": [PHOTO], "script_name": script, "script_args": arguments} | fields)
    options = translate(request, Settings(Options(model="demo"), ModelsFolder(root)), lambda _: Defaults(128, None))
    return with_library_axes(options, ModelsFolder(root))


@pytest.mark.parametrize(
    "arguments",
    [
        [6, "3,5", 9, "Heun,LMS", 0, "", "True", "False", "False", "False", 0],
        ["CFG Scale", "3,5", "Sampler", "Heun,LMS"],
        [6, "3,5", [], 9, "", ["Heun", "LMS"], *NOTHING, True, False, False, False, 0],
        [6, "3,5", ["stale"], 9, "stale", ["Heun", "LMS"], *NOTHING, *SWITCHES, False],
        [6, "3,5", None, 9, "Heun,LMS", ["stale"], *NOTHING, *SWITCHES, True],
    ],
    ids=["no lists", "names", "lists", "stale values", "csv_mode"],
)
def test_every_layout_of_the_plot_gives_one_grid(root, arguments):
    assert order(root, Txt2Img, PLOT, arguments).vary == ("cfg-scale=3,5", "sampling-method=Heun,LMS")


def test_an_axis_means_what_it_does_on_its_route(root):
    arguments = [5, "3,5", [], "Denoising", "0.2,0.4", []]
    assert order(root, Txt2Img, PLOT, arguments).vary == ("hires-steps=3,5", "hires-denoising-strength=0.2,0.4")
    assert order(root, Img2Img, PLOT, arguments).vary == ("cfg-scale=3,5", "strength=0.2,0.4")
    files = order(root, Txt2Img, PLOT, ["Hires upscaler", "None,sharp", [], "VAE", "Automatic,ft.pt", []]).vary
    assert files == (f"hires-upscaler=Lanczos,{root / 'ESRGAN/sharp.pth'}", f"vae=none,{root / 'VAE/ft.pt'}")


def test_arguments_without_effect_are_remarked_on():
    arguments = [4, "2,3", [], *NOTHING * 2, False, False, True, True]
    said = " ".join(scripts.remarks(Txt2Img(script_name=PLOT, script_args=arguments)))
    assert "draw_legend" in said and "sub-grids" in said and "no_fixed_seeds" in said


@pytest.mark.parametrize(
    ("arguments", "fields", "cause"),
    [
        ([8, "a,b", []], {}, "no axis 'prompt order'"),
        ([17, "1,2", []], {}, "differs between versions"),
        ([4, "", []], {}, "no values"),
        ([4, "2,3", [], *NOTHING * 2, True, False, False, False, True, False, False, 0, False], {}, "vary_seeds"),
        ([4, "2,3", []], {"vary": ["seed=1,2"]}, "leave one of them out"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why(root, arguments, fields, cause):
    with pytest.raises(SdnetError, match=cause):
        order(root, Txt2Img, PLOT, arguments, **fields)


def test_sd_upscale_takes_the_size_for_its_tiles(root):
    options = order(root, Img2Img, "SD upscale", [None, 32, 3, 2], width=128, height=128, batch_size=4, n_iter=2)
    assert (options.width, options.height, options.tile_size, options.tile_overlap) == (600, 400, 128, 32)
    assert options.tiled and options.batch_count == 2 and options.upscale_model == str(root / "ESRGAN/sharp.pth")
    unchanged = order(root, Img2Img, "sd upscale", [None, 32, "None", 2])
    assert (unchanged.width, unchanged.height, unchanged.upscale_model) == (300, 200, None)


@pytest.mark.parametrize("tile", [[256], [256, 0]], ids=["17 arguments", "18 arguments"])
@pytest.mark.parametrize(("sizing", "size"), [(0, (320, 240)), (1, (1024, 512)), (2, (900, 600))])
def test_ultimate_sd_upscale_reaches_its_target(root, tile, sizing, size):
    arguments = [None, *tile, 8, 24, 64, 0.35, 32, 1, True, 0, False, 8, 0, sizing, 1024, 512, 3]
    options = order(root, Img2Img, "Ultimate SD upscale", arguments, width=320, height=240)
    assert (options.width, options.height) == size
    assert (options.tile_size, options.tile_overlap, options.upscale_model) == (256, 48, "Lanczos")


ARGUMENTS = st.sampled_from([None, True, "", "1,2", "-1", "sharp", "Seed", '"', [], ["x"], {}, 0.5, 10**30])


@settings(max_examples=200)
@given(st.sampled_from(scripts.IMG2IMG_SCRIPTS), st.lists(ARGUMENTS | st.integers(-1, 70), max_size=19))
def test_any_arguments_are_understood_or_refused_clearly(root, script, arguments):
    with suppress(SdnetError):
        options = order(root, Img2Img, script, arguments)
        assert (bool(options.tiled), options.outpaint) == ("upscale" in script, "outpainting" in script)


@pytest.mark.parametrize(
    "name",
    [*field_names(FieldKind.MODEL_FILE), *field_names(FieldKind.PICTURE), *field_names(FieldKind.FOLDER), "output"],
)
def test_vary_takes_no_path(root, name):
    for path in (root / "Lora/ink.safetensors", root, "../Lora", f"ink|{root}"):
        with pytest.raises(SdnetError, match=r"there is no|cannot vary"):
            order(root, Txt2Img, "", [], vary={name: [str(path)]})


def test_vary_names_what_the_library_offers(root):
    assert order(root, Txt2Img, "", [], vary="lora=none,ink:0.5").vary == (
        f"lora=none,{root}/Lora/ink.safetensors:0.5",
    )
    for axis, cause in (("model=default", "name of each"), ("type=f32,q4_0", "cannot vary type")):
        with pytest.raises(SdnetError, match=cause):
            order(root, Txt2Img, "", [], vary=[axis])
