"""`sdnet models` describes like files once and keeps what it found, yet never shows a stale description."""

import json

import numpy as np
import pytest

from sdnet.cli.main import main
from sdnet.families.describing import read_description
from sdnet.lookup import descriptions
from sdnet.text import find_lora
from support.small_models import save

LAYER = "lora_unet_mid_block_attentions_0_transformer_blocks_0"


def write_lora(path, text_width=None, **metadata):
    """Without a `text_width`, only its metadata can say which version it is for."""
    name = f"{LAYER}_attn2_to_k" if text_width else f"{LAYER}_attn1_to_q"
    shapes = {"lora_down": (1, text_width or 1280), "lora_up": (1280, 1)}
    path.parent.mkdir(exist_ok=True)
    return save(path, {f"{name}.{role}.weight": np.ones(shape, "f2") for role, shape in shapes.items()}, metadata)


@pytest.fixture
def loras(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("sdnet.files.integrity._SETTLED_SECONDS", 0)
    return tmp_path / "loras"


@pytest.fixture
def listed(loras, monkeypatch, capsys):
    """A function that gives each LoRA's family or problem, and how many of them were opened."""
    opened = []

    def read(path, kind):
        opened.append(kind)
        return read_description(path, kind)

    monkeypatch.setattr(descriptions, "read_description", read)

    def run():
        opened.clear()
        assert main(["models", "--models-dir", str(loras.parent), "--json"]) == 0
        files = [file for file in json.loads(capsys.readouterr().out)["models"] if file["kind"] == "LoRA"]
        return {file["name"]: file["problem"] or file["family"] for file in files}, opened.count("LoRA")

    return run


def test_like_files_are_opened_once_and_then_only_when_they_change(loras, listed):
    for name in "abc":
        write_lora(loras / f"{name}.safetensors", 768, ss_output_name=name * 3, ss_seed=name)
    assert listed() == (dict.fromkeys("abc", "SD 1.x"), 1)
    assert listed() == (dict.fromkeys("abc", "SD 1.x"), 0)
    write_lora(loras / "b.safetensors", 2048)
    assert listed() == ({"a": "SD 1.x", "b": "SDXL", "c": "SD 1.x"}, 1)


def test_like_files_keep_their_own_stated_version_and_their_own_damage(loras, listed):
    write_lora(loras / "a.safetensors", ss_base_model_version="sd_v1")
    write_lora(loras / "b.safetensors", ss_base_model_version="sdxl_base_v1-0")
    (loras / "c.safetensors").write_bytes((loras / "a.safetensors").read_bytes()[:-2])
    families, _ = listed()
    assert (families["a"], families["b"]) == ("SD 1.x", "SDXL")
    assert "truncated" in families["c"]


def test_a_configuration_beside_a_file_or_new_code_has_it_described_again(loras, listed, monkeypatch):
    write_lora(loras / "a.safetensors", 768)
    listed()
    monkeypatch.setattr(descriptions, "_code_version", lambda: "another")
    assert listed() == ({"a": "SD 1.x"}, 1)
    rotated = {"model_type": "x", "quantization_config": {"transform_config": {"a": 1}}}
    (loras / "config.json").write_text(json.dumps(rotated))
    assert "rotated weights" in listed()[0]["a"]


def test_a_file_that_was_just_written_is_not_remembered(loras, listed, monkeypatch):
    monkeypatch.setattr("sdnet.files.integrity._SETTLED_SECONDS", 3600)
    write_lora(loras / "a.safetensors", 768)
    assert [listed()[1], listed()[1]] == [1, 1]


def test_a_damaged_copy_does_not_hide_the_lora_that_was_trained_under_a_name(loras):
    whole = write_lora(loras / "a.safetensors", ss_output_name="ink")
    (loras / "b.safetensors").write_bytes(whole.read_bytes()[:-2])
    assert find_lora("ink", loras) == whole
