import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.planning.place import by_public_name, parse_place
from sdnet_proto.errors import Flag, SdnetError


@pytest.mark.parametrize(
    ("text", "module", "places"),
    [
        ("", "unet", ()),
        ("cpu", "controlnet2", ("cpu",)),
        ("cpu, Diffusion = a + b", "unet", ("a", "b")),
        ("unet=a+b+c", "unet", ("a", "b", "c")),
        ("TE=phone", "clip", ("phone",)),
        ("control=a,controlnet2=b", "controlnet1", ("a",)),
        ("controlnet2=b,control=a", "controlnet2", ("b",)),
        ("vae=a,vae=[::1]:7", "vae", ("[::1]:7",)),
        ("cpu,unet=auto", "unet", ()),
    ],
)
def test_places(text, module, places):
    assert parse_place(text).of(module) == places


@pytest.mark.parametrize(
    ("text", "cause"),
    [("unit=a", "unknown module"), ("vae2=a", "unknown"), ("unet=", "cannot read"), ("a+" * 16 + "b", "at most 16")],
)
def test_mistakes(text, cause):
    with pytest.raises(SdnetError, match=cause):
        parse_place(text)


@given(st.lists(st.sampled_from([*"=+, :ab2İ", "unet", "auto", "control"])).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        place = parse_place(text)
    except SdnetError as error:
        assert "--place" in str(error)
        assert (error.problem.field, error.problem.cause[0]) == ("place", Flag("place"))
        assert "--" not in error.problem.remedy
    else:
        assert all(len(places) <= 16 and all(places) for places in (place.default, *place.modules.values()))


def test_a_method_is_for_the_denoiser_and_for_layers_that_are_named():
    place = parse_place("a+b+c,controlnet=a+b", split="layers")
    assert [place.method(module, "unet") for module in ("unet", "clip", "controlnet1")] == ["layers", "", "layers"]
    with pytest.raises(SdnetError, match=r"for two workers, not a\+b\+c"):
        parse_place("unet=a+b+c", split="guidance")


def test_a_family_may_add_a_module():
    assert parse_place("Guide=a", further=["guide"]).of("guide") == ("a",)
    with pytest.raises(SdnetError, match=r"the modules are .*guide"):
        parse_place("gide=a", further=["guide"])


def test_numbered_modules_are_reported_by_their_kind():
    placement = {"unet": ("a",), "controlnet1": ("b",), "controlnet2": ("a",), "controlnet3": ("b",)}
    assert by_public_name(placement)["controlnet"] == ["b", "a"]
    assert by_public_name({"controlnet1": ("a",)}) == {"controlnet": ["a"]}
