"""An IP-Adapter on the demo model, with real workers: placing it, cutting it, and drawing its pictures again."""

import pytest

from sdnet import Options, SdnetError, options_from_picture
from support import ip_adapters
from support.pixels import blotches, psnr


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapter, _ = ip_adapters.write_for_demo(folder, plus=True)
    blotches(1, (300, 200)).save(folder / "photo.jpg")
    return {"ip_adapter": adapter, "ip_adapter_image": [folder / "photo.jpg", blotches(2)], "steps": 2}


@pytest.fixture(scope="module")
def whole(draw, adapted):
    return draw(**adapted)


@pytest.mark.parametrize(
    ("module", "split", "workers"),
    [
        ("clip_vision", "auto", ["phone"]),
        ("clip_vision", "layers", ["desk", "phone"]),
        ("unet", "guidance", ["desk", "phone"]),
        ("unet", "layers", ["phone", "desk"]),
    ],
)
def test_every_placement_draws_the_same(draw, adapted, whole, module, split, workers):
    placed = draw(**adapted, place=f"desk,{module}={'+'.join(workers)}", split=split)
    assert sorted(placed.statistics["plan"][module]) == sorted(workers)
    assert psnr(placed.image, whole.image) >= 55


def test_another_strength_takes_effect_and_none_is_the_plain_picture(draw, adapted, whole):
    plain = draw(steps=2)
    assert "clip_vision" not in plain.statistics["plan"]
    half, none = (draw(**adapted, ip_adapter_strength=strength) for strength in (0.5, 0))
    assert psnr(whole.image, plain.image) < psnr(half.image, plain.image) < 45
    assert psnr(none.image, plain.image) >= 60
    assert half.statistics["weight_bytes_sent"] == 0


def test_a_saved_picture_is_drawn_again_without_its_image_files(pipeline, draw, adapted, tmp_path):
    blotches(3).save(tmp_path / "photo.png")
    changes = {"ip_adapter_image": [tmp_path / "photo.png"], "ip_adapter_strength": 0.7, "output": tmp_path / "a.png"}
    first = draw(**adapted | changes)
    (tmp_path / "photo.png").unlink()
    again = options_from_picture(tmp_path / "a.png").updated({"place": "desk", "type": "f32"})
    assert pipeline.generate(again).image == first.image


def test_an_adapter_and_its_picture_come_together(pipeline, adapted):
    for given, lacking in (("ip_adapter", "--ip-adapter-image"), ("ip_adapter_image", "--ip-adapter")):
        with pytest.raises(SdnetError, match=lacking):
            pipeline.generate(Options(model="demo", prompt="a", **{given: adapted[given]}))
