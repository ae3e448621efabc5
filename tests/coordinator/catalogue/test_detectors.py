"""Detectors are pulled, listed and found, in sdnet's folder and in those of other programs."""

import hashlib
import logging
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from sdnet.cli import doctor
from sdnet.files.errors import ModelError
from sdnet.files.onnx_files import check_onnx
from sdnet.files.sources import DEMO_FOLDER
from sdnet.lookup.catalogue import NotPulled, entries, entry_named
from sdnet.lookup.detectors import find_detector, option_for, repair_detectors
from sdnet.lookup.fingerprints import Fingerprints
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import Options
from sdnet_proto.errors import SdnetError
from support import onnx_faces, onnx_maps

DETECTORS = [entry for entry in entries() if entry.kind == "detector"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The bytes of a small network for each option."""
    folder = tmp_path_factory.mktemp("detectors")
    onnx_faces.write_yunet(folder / "yunet.onnx")
    paths = onnx_maps.write_detectors(folder) | {"face_detector": folder / "yunet.onnx"}
    return {option: Path(path).read_bytes() for option, path in paths.items()}


@pytest.fixture
def published(hub, files, tmp_path):
    """The catalogue's repositories, with the other files that lie in them."""
    other = Path(onnx_maps.write_background(tmp_path / "other.onnx", dtype="float16")).read_bytes()
    repositories = {}
    for entry in DETECTORS:
        repository, _, name = entry.sources[0].address.partition(":")
        beside = {"README.md": b"#", name.replace(".onnx", "_fp16.onnx"): other}
        repositories[repository] = repositories.get(repository, {}) | beside | {name: files[entry.option]}
    for repository, contents in repositories.items():
        hub.add(repository, contents)


def found(field, **given):
    return Path(find_detector(Options.from_dict(given), field))


def put(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


@pytest.mark.parametrize("entry", DETECTORS, ids=lambda entry: entry.name)
def test_a_missing_detector_says_what_to_run_and_is_then_found(sdnet, hub, published, files, home, entry):
    with pytest.raises(NotPulled, match=f"run `sdnet pull {entry.name}`") as caught:
        found(entry.option, **{entry.option: entry.name})
    assert (caught.value.entry, caught.value.problem.field) == (entry.name, entry.option)
    assert entry.name in sdnet("pull", entry.name, "--json")["command"]
    path = found(entry.option)
    assert path == found(entry.option, **{entry.option: entry.name}) and path.parent == home / "models/detectors"
    assert path.read_bytes() == files[entry.option] and option_for(str(path)) == entry.option
    hub.requests.clear()
    assert "pulled before" in sdnet("pull", entry.name) and not hub.requests


def test_dwpose_brings_yolox_to_any_folder_and_brings_it_again_if_it_is_lost(sdnet, hub, published, files, tmp_path):
    with pytest.raises(NotPulled, match="sdnet pull dwpose"):
        found("person_detector")
    sdnet("pull", "dwpose", "--models-dir", tmp_path / "elsewhere")
    assert found("person_detector") == tmp_path / "elsewhere/detectors/yolox_l.onnx"
    found("person_detector").unlink()
    hub.requests.clear()
    sdnet("pull", "dwpose", "--models-dir", tmp_path / "elsewhere")
    assert hub.fetched() == ["yolox_l.onnx"] and found("person_detector").read_bytes() == files["person_detector"]


def test_a_download_resumes_and_a_damaged_one_is_not_kept(sdnet, hub, home, tmp_path):
    large = Path(onnx_maps.write_constant(tmp_path / "large.onnx", (1, 3, 8, 8), output=np.ones(3 << 19)))
    hub.add("yzd-v/DWPose", {"yolox_l.onnx": large})
    hub.spoil = lambda content: content[:-1] + b"\xff"
    assert "arrived damaged" in sdnet("pull", "yolox", code=2)
    assert not list(home.rglob("*.onnx"))
    hub.spoil, hub.sent = None, 0
    hub.most = large.stat().st_size // 2
    sdnet("pull", "yolox")
    assert found("person_detector").read_bytes() == large.read_bytes() and hub.sent < hub.most * 3


def test_the_plain_type_is_taken_unless_another_is_asked_for(sdnet, hub, published, files):
    hub.repositories["onnx-community/BiRefNet-ONNX"].files["onnx/model.onnx"] = files["lineart_detector"]
    assert sdnet("pull", "birefnet-lite", "--json")["quants"] == ["F32", "F16"]
    assert found("background_detector").name == "BiRefNet_lite-ONNX.onnx"
    sdnet("pull", "birefnet-lite", "--quant", "fp16")
    assert found("background_detector").name == "BiRefNet_lite-ONNX-fp16.onnx"
    assert "has no type" in sdnet("pull", "birefnet", "--quant", "q4_0", code=2)
    sdnet("pull", "birefnet")
    assert found("background_detector").name == "BiRefNet-ONNX.onnx"


def test_hub_ids_and_links_are_pulled_or_used_at_once(sdnet, hub, published, files):
    hub.add("someone/yolos", {"hand.onnx": files["face_detector"], "big.onnx": b"\x08", "big.onnx_data": b"0"})
    assert found("ad_model", ad_model="someone/yolos:hand.onnx").read_bytes() == files["face_detector"]
    assert found("depth_detector", depth_detector="onnx-community/depth-anything-v2-small").name == "model.onnx"
    assert sdnet("pull", "someone/yolos:hand.onnx", "--json")["command"].endswith("--ad-model hand")
    assert hub.fetched().count("hand.onnx") == 1
    assert "--depth-detector" in sdnet("pull", "onnx-community/depth-anything-v2-small", "--json")["command"]
    assert "several ONNX files" in sdnet("pull", "someone/yolos", code=2)
    assert "in a second file" in sdnet("pull", "someone/yolos:big.onnx", code=2)
    sdnet("pull", hub.add_link("eyes.onnx", files["lineart_detector"]))
    assert found("ad_model", ad_model="eyes").name == "eyes.onnx"
    assert "is JSON" in sdnet("pull", hub.add_link("nose.onnx", b'{"error": "log in first"}'), code=2)
    assert set(repair_detectors(ModelsFolder(None))) == {"hand", "eyes"}


def test_other_programs_files_are_used_where_they_lie(sdnet, hub, published, files, tmp_path):
    annotators = "extensions/sd-webui-controlnet/annotator/downloads/openpose"
    own = {
        "person_detector": f"{annotators}/yolox_l.onnx",
        "pose_detector": f"{annotators}/dw-ll_ucoco_384.onnx",
        "depth_detector": "models/onnx/depth-anything-v2-small/onnx/model.onnx",
        "background_detector": "models/BiRefNet-general-bb_swin_v1_tiny-epoch_232.onnx",
        "face_detector": "models/ultralytics/face_detection_yunet_2023mar.onnx",
        "face_encoder": "models/insightface/models/buffalo_l/w600k_r50.onnx",
    }
    others = [
        *("models/insightface/models/buffalo_l/det_10g.onnx", "models/insightface/models/antelopev2/glintr100.onnx"),
        *(f"{annotators}/a/rtmpose-m_simcc-ap10k.onnx", "models/annotator/depth_anything_v2_vits_indoor.onnx"),
        "models/adetailer/hand_yolov8n.onnx",
    ]
    root = tmp_path / "webui"
    put(root, {name: files.get(option, files["lineart_detector"]) for option, name in own.items()})
    put(root, dict.fromkeys(others, files["lineart_detector"]))
    assert {option: found(option, models_dir=root) for option in own} == {key: root / own[key] for key in own}
    assert found("ad_model", models_dir=root, ad_model="yunet") == root / own["face_detector"]
    assert found("ad_model", models_dir=root, ad_model="hand_yolov8n.pt") == root / others[-1]
    assert {"hand_yolov8n", "face_detection_yunet_2023mar"} == set(repair_detectors(ModelsFolder(root)))
    assert sdnet("pull", "dwpose", "--models-dir", root, "--json")["bytes"] == 0 and not hub.fetched()


def test_a_missing_arcface_says_where_to_put_one(home):
    with pytest.raises(ModelError, match=rf"w600k_r50\.onnx.*--face-encoder, or put it in {home}/models/detectors"):
        found("face_encoder")


def test_a_yolo_in_torchs_format_says_how_to_export_it(sdnet, hub, published, tmp_path, caplog):
    put(tmp_path, {f"my models/adetailer/{name}_yolov8n.pt": b"PK\x03\x04" for name in ("hand", "face")})
    hand = tmp_path / "my models/adetailer/hand_yolov8n.pt"
    for name in ("hand_yolov8n", "hand_yolov8n.pt", hand):
        with pytest.raises(SdnetError) as caught:
            found("ad_model", ad_model=name, models_dir="my models")
        assert f"yolo export model={shlex.quote(str(hand))} format=onnx" in str(caught.value)
    hub.add("Bingsu/adetailer", {hand.name: hand})
    assert "yolo export" in sdnet("pull", f"Bingsu/adetailer:{hand.name}", code=2)
    with pytest.raises(NotPulled, match="sdnet pull yunet"):
        found("ad_model", ad_model="face_yolov8n.pt")
    with caplog.at_level(logging.WARNING):
        put(tmp_path, {"my models/yunet.onnx": hub.repositories["yzd-v/DWPose"].files["yolox_l.onnx"]})
        assert found("ad_model", ad_model="face_yolov8n.pt", models_dir="my models").name == "yunet.onnx"
    assert "so YuNet finds the faces" in caplog.text and "yolo export" in caplog.text


def test_sdnet_models_says_what_each_detector_is_for_or_what_is_wrong(sdnet, files, home):
    depth = files["depth_detector"]
    contents = {"depth_anything_v2_vits.onnx": depth, "cut.onnx": depth[:-40], "hand.pt": b"PK\x03\x04"}
    put(home / "models/adetailer", contents | {"lfs.onnx": b"version https://git-lfs.github.com/spec/v1"})
    listed = {each["name"]: each for each in sdnet("models", "--json")["models"] if each["kind"] == "detector"}
    assert listed["depth_anything_v2_vits"]["family"] == "for --depth-detector"
    for name, problem in {"cut": "truncated", "hand": "yolo export", "lfs": "Git LFS pointer"}.items():
        assert problem in listed[name]["problem"]


def test_a_detectors_fingerprint_is_its_hash(files, tmp_path):
    put(tmp_path, {"x.onnx": files["depth_detector"]})
    fingerprint = Fingerprints(Options()).of("depth-detector", str(tmp_path / "x.onnx"))
    assert fingerprint == hashlib.sha256(files["depth_detector"]).hexdigest()


def test_the_doctor_names_the_extra_if_onnx_runtime_is_missing(sdnet, monkeypatch):
    monkeypatch.setattr(doctor, "examine", lambda *arguments, **settings: ())
    assert "ONNX Runtime is installed" in sdnet("doctor")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ".[vision]" in sdnet("doctor")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=40))
def test_a_cut_onnx_file_gets_an_error_and_no_bytes_get_a_traceback(tmp_path, share, kept, added):
    path = Path(onnx_maps.write_depth(tmp_path / "x.onnx"))
    check_onnx(path)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * (len(whole) - 2))])
    with pytest.raises(ModelError):
        check_onnx(path)
    path.write_bytes(whole[:kept] + added)
    with suppress(ModelError):
        check_onnx(path)


def test_both_of_xinsirs_controlnets_come_from_one_repository(sdnet, hub, home, tmp_path):
    plain = tmp_path / "repository"
    shutil.copytree(DEMO_FOLDER / "controlnet", plain)
    [weights] = plain.glob("*.safetensors")
    save_file(load_file(weights), plain / "diffusion_pytorch_model_promax.safetensors", {"kind": "promax"})
    hub.add(entry_named("union-sdxl").sources[0].address, plain)
    paths = [Path(sdnet("pull", name, "--json")["files"][0]["path"]) for name in ("promax-sdxl", "union-sdxl")]
    assert [path.name for path in paths] == [
        "controlnet-union-sdxl-1.0-promax.safetensors",
        "controlnet-union-sdxl-1.0",
    ]
    shutil.copytree(plain, tmp_path / "models/controlnet/cloned")
    assert {"cloned", "cloned/diffusion_pytorch_model_promax"} < set(ModelsFolder(tmp_path).listing("ControlNet"))
