"""FaceID beside a second IP-Adapter, on the demo model with real workers, through each way of asking for a picture."""

import json
import shutil
from collections import Counter

import pytest
from PIL import Image

from sdnet import Options, SdnetError, options_from_picture
from sdnet.cli.main import main
from sdnet.networks.clip import ClipVision
from sdnet.vision.network import Network
from support import ip_adapters
from support.onnx_faces import with_faces, write_yunet
from support.pixels import blotches, psnr
from support.workers import KEY

SMALL = {"steps": 2, "width": 64, "height": 64}


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faceid")
    base, _ = ip_adapters.write_for_demo(folder)
    faceid = ip_adapters.write_faceid(folder / "faceid-plusv2.safetensors", "demo", plus=True, seed=1)
    for seed, name in enumerate(("ada.png", "ada2.png")):
        with_faces((160, 128), [(40, 30, 88, 78)], seed=seed).save(folder / name)
    blotches(2).save(folder / "style.png")
    return SMALL | {
        "ip_adapter": [faceid, base],
        "ip_adapter_image": [folder / name for name in ("ada.png", "ada2.png", "style.png")],
        "ip_adapter_counts": [2, 1],
        "ip_adapter_strength": [1, 0.5],
        "face_detector": write_yunet(folder / "yunet.onnx"),
        "face_encoder": ip_adapters.write_arcface(folder / "w600k_r50.onnx"),
    }


@pytest.fixture(scope="module")
def whole(draw, adapted):
    return draw(**adapted)


def test_the_command_line_and_a_job_file_draw_as_python_does(whole, adapted, desk_and_phone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDNET_KEY", KEY)
    (faceid, base), (first, second, style) = adapted["ip_adapter"], adapted["ip_adapter_image"]
    shared = ["-m", "demo", "--steps", 2, "-W", 64, "-H", 64, "--type", "f32", "--place", "desk"]
    shared += ["--worker", desk_and_phone[0].address, "--face-detector", adapted["face_detector"]]
    shared += ["--arcface", adapted["face_encoder"]]
    words = ["--ip-adapter", faceid, "--ip-adapter-image", first, "--ip-adapter-image", second]
    words += ["--ip-adapter", base, "--ip-adapter-image", style, "--ip-adapter-strength", 0.5]
    assert main(list(map(str, ["generate", whole.options.prompt, "-o", "typed.png", *shared, *words]))) == 0

    row = {name.replace("_", "-"): value for name, value in adapted.items() if name.startswith("ip_")}
    (tmp_path / "jobs.jsonl").write_text(json.dumps(row | {"prompt": whole.options.prompt}, default=str))
    assert main(list(map(str, ["farm", "jobs.jsonl", "-o", "out", *shared]))) == 0
    [farmed] = tmp_path.glob("out/**/*.png")
    for path in ("typed.png", farmed):
        assert Image.open(path).tobytes() == whole.image.tobytes()


@pytest.mark.parametrize("photos", [1, 3])
def test_it_is_drawn_again_without_the_photos_or_the_face_detector(pipeline, draw, adapted, tmp_path, photos):
    copies = [shutil.copy(path, tmp_path) for path in adapted["ip_adapter_image"][:photos]]
    first = draw(**adapted | {"ip_adapter_image": copies, "output": tmp_path / "a.png"})
    for copy in copies:
        (tmp_path / copy).unlink()
    again = options_from_picture(tmp_path / "a.png").updated({"place": "desk", "type": "f32"})
    assert pipeline.generate(again.updated({"face_detector": None})).image == first.image


@pytest.mark.parametrize(("module", "split"), [("unet", "guidance"), ("unet", "layers"), ("clip_vision", "layers")])
def test_a_split_draws_the_same(draw, adapted, whole, module, split):
    placed = draw(**adapted, place=f"desk,{module}=desk+phone", split=split)
    assert sorted(placed.statistics["plan"][module]) == ["desk", "phone"]
    assert psnr(placed.image, whole.image) >= 55


@pytest.mark.parametrize(
    "changes",
    [
        {"hires": True, "hires_scale": 1.5, "hires_denoising_strength": 0.5, "steps": 1, "hires_steps": 2},
        {"init_img": blotches(5), "tiled": True, "tile_size": 64, "width": 96, "strength": 0.5},
        {"prompt": "a red house AND a boat"},
    ],
)
def test_each_adapter_acts_in_hires_fix_in_tiles_and_on_joined_prompts(draw, adapted, changes):
    both, *others = (draw(**adapted | changes | {"ip_adapter_strength": each}) for each in ([1, 1], [0, 1], [1, 0]))
    assert max(psnr(both.image, other.image) for other in others) < 50


def test_a_folder_and_a_grid_look_at_each_picture_once(draw, adapted, tmp_path, monkeypatch):
    def count(owner, method, name_of):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda self, x: (runs.update([name_of(self)]), real(self, x))[1])

    runs = Counter()
    count(Network, "run", lambda network: network.name)
    count(ClipVision, "patches", lambda _: "CLIP")
    for seed in range(2):
        blotches(seed, (64, 64)).save(tmp_path / f"{seed}.png")
    photo = with_faces((128, 128), [(40, 30, 88, 78)], seed=9)
    changes = {"ip_adapter_image": [photo], "init_img": tmp_path, "vary": ["ip-adapter-strength=0.5,1"]}
    assert len(draw(**adapted | changes | {"prompt": "a {red|blue} house"}).pictures) == 4
    assert runs == {"yunet.onnx": 1, "w600k_r50.onnx": 1, "CLIP": 3}  # the face, the whole photo and a blank picture


def test_what_is_missing_is_named(pipeline, adapted, tmp_path, caplog):
    def prepare(**changes):
        return pipeline.prepare(Options(model="demo", prompt="a", **adapted | changes))

    with_faces((128, 128), []).save(tmp_path / "beach.png")
    with pytest.raises(SdnetError, match=r"no face was found in the IP-Adapter image .*beach\.png") as refusal:
        prepare(ip_adapter_image=[tmp_path / "beach.png"])
    assert refusal.value.problem.field == "ip_adapter_image"
    with pytest.raises(SdnetError, match="no face was found in IP-Adapter image 2"):
        prepare(ip_adapter_image=[adapted["ip_adapter_image"][0], Image.new("RGB", (64, 64)), blotches(1)])
    with pytest.raises(SdnetError, match=r"w600k_r50\.onnx.*--face-encoder"):
        prepare(face_encoder=None)
    with pytest.raises(SdnetError, match="sdnet pull yunet"):
        prepare(face_detector=None)
    prepare(face_encoder=shutil.copy(adapted["face_encoder"], tmp_path / "glintr100.onnx"))
    assert "FaceID was not trained with glintr100.onnx" in caplog.text
