import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.cluster import parse_place
from sdnet.cluster.layout import Part, by_public_name, lay_out
from sdnet_proto.errors import SdnetError


@pytest.mark.parametrize(
    ("text", "module", "places"),
    [
        ("", "unet", ()),
        ("cpu", "controlnet2", ("cpu",)),
        ("cpu, Diffusion = a + b", "unet", ("a", "b")),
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
    [("unit=a", "unknown module"), ("vae2=a", "unknown"), ("unet=", "cannot read"), ("a+b+c", "at most two")],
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
    else:
        assert all(len(places) <= 2 and all(places) for places in (place.default, *place.modules.values()))


seats = st.lists(st.sampled_from("abc"), min_size=1, max_size=2, unique=True).map(tuple)


@given(seats, st.lists(seats, max_size=3), st.booleans())
def test_every_half_gets_every_controlnet_once(unet, controls, guided):
    placement = {"unet": unet, **{f"controlnet{i + 1}": each for i, each in enumerate(controls)}}
    layout = lay_out(placement, range(len(controls)), guided)
    for half in (0, 1):
        (owner,) = (part for part in layout.unets if part.half in (None, half))
        sources = [part for part in layout.controls if part.feeds(owner) and part.half in (None, half)]
        assert sorted(i for part in (owner, *sources) for i in part.controlnets) == list(range(len(controls)))


def test_controlnets_share_the_graph_of_their_worker():
    placement = {"unet": ("a",), "controlnet1": ("b",), "controlnet2": ("a",), "controlnet3": ("b",)}
    assert lay_out(placement, [0, 1, 2], True) == ((Part("a", None, (1,)),), (Part("b", None, (0, 2)),))
    assert not lay_out({"unet": ("a", "b"), "controlnet1": ("b", "a")}, [0], True).controls
    assert by_public_name(placement)["controlnet"] == ["b", "a"]
    assert by_public_name({"controlnet1": ("a",)}) == {"controlnet": ["a"]}
