"""What release e26d022 stored, in e26d022/. That release wrote every file there, so none is ever rewritten.

The key is of a cluster that never existed. exchange.json holds the graph whose weights are in the cache.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdnet import options_from_picture
from sdnet.cli.main import main
from sdnet.families import load_model
from sdnet_proto.encoding import decode_graph
from sdnet_proto.framing import Assembler
from sdnet_proto.graph import WIRE_OPS
from sdnet_proto.key import stored_key
from sdnet_proto.wire import messages
from support import small_models
from support.pixels import psnr
from support.workers import Worker, pipeline_on

SAMPLES = Path(__file__).with_name("e26d022")
KEY = (SAMPLES / "key").read_text().split()[-1]


@pytest.fixture(scope="module")
def worker():
    """It starts on the release's key and weight cache."""
    worker = Worker(name="old", key=KEY)
    shutil.copytree(SAMPLES / "weights", worker.cache)
    with worker:
        yield worker


@pytest.fixture(scope="module")
def pipeline(worker):
    with pipeline_on(worker, KEY) as pipeline:
        yield pipeline


def tensors(shapes, carriers):
    assembler = Assembler(shapes)
    for message in carriers:
        assembler.add(message.frames)
    assert assembler.complete
    return assembler.tensors


def in_todays_protocol(definition):
    """Operations have gained arguments, which get their defaults. The weights and their hashes stay as they were."""
    message = messages.Definition.FromString(definition)
    for op in message.ops:
        for field in dataclasses.fields(WIRE_OPS[op.name])[len(op.arguments) :]:
            op.arguments.add(**{{str: "text", bool: "flag", int: "whole"}[type(field.default)]: field.default})
    return message.SerializeToString()


def test_its_key_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.delenv("SDNET_KEY", raising=False)
    shutil.copy(SAMPLES / "key", tmp_path)
    assert (stored_key().text, stored_key().tag) == (KEY, "2055110b")


def test_its_weight_cache_serves_without_an_upload(worker):
    exchange = [
        getattr(messages, kind.title()).FromString(bytes.fromhex(data))
        for kind, data in json.loads((SAMPLES / "exchange.json").read_text())
    ]
    graph, options = decode_graph(in_todays_protocol(exchange[0].define.definition))
    requests = [message for message in exchange if isinstance(message, messages.Request)]
    inputs = tensors({name: op.dims for name, op in graph.inputs.items()}, requests)
    with worker.connect() as client:
        assert client.status().models == ("sample unet",)
        outputs = client.graph(graph, options).run(inputs)  # a decoded graph has no weights to send
    np.testing.assert_allclose(outputs["y"], tensors(graph.output_shapes, exchange[-1:])["y"], atol=1e-4)


def test_its_picture_is_drawn_again(pipeline):
    options = options_from_picture(SAMPLES / "picture.png", {"place": "old"})
    assert (options.prompt, options.negative_prompt, options.sampling_method) == (
        "a (red:1.2) house",
        "blurry",
        "euler_a",
    )
    assert (options.hires_scale, [unit.model for unit in options.controls]) == (1.5, ["demo"])
    with Image.open(SAMPLES / "picture.png") as stored:
        assert psnr(pipeline.generate(options).image, stored) > 55  # another processor may round differently


def test_its_farm_resumes(pipeline, worker, tmp_path):
    folder = shutil.copytree(SAMPLES / "farm", tmp_path / "farm")
    before = {path.name: path.read_bytes() for path in folder.glob("*.png")}
    (tmp_path / "jobs.csv").write_text((SAMPLES / "jobs.csv").read_text() + "a blue boat,3\n")
    flags = f"-m demo -W 64 -H 64 --steps 2 --type f32 --place old --worker {worker.address}".split()
    assert main(["farm", str(tmp_path / "jobs.csv"), "-o", str(folder), *flags]) == 0
    assert len(before) == 2 and all((folder / name).read_bytes() == png for name, png in before.items())
    listed = json.loads((folder / "manifest.json").read_text())["pictures"]
    assert listed[:2] == json.loads((SAMPLES / "farm/manifest.json").read_text())["pictures"] and len(listed) == 3


@pytest.fixture
def loras(tmp_path):
    """As prompts/jobs.txt was drawn with."""
    return small_models.write_bundling_lora(tmp_path / "loras/ink.safetensors", load_model("demo")).parent


@pytest.mark.parametrize("text_only", [False, True], ids=["record", "parameters"])
@pytest.mark.parametrize("picture", sorted((SAMPLES / "prompts/farm").glob("*.png")), ids=lambda path: path.stem)
def test_what_was_text_in_its_prompts_stays_text(pipeline, loras, tmp_path, picture, text_only):
    with Image.open(picture) as stored:
        (tmp_path / "parameters.txt").write_text(stored.info["parameters"])
        source = tmp_path / "parameters.txt" if text_only else picture
        options = options_from_picture(source, {"place": "old", "type": "f32", "lora-model-dir": loras})
        [again] = pipeline.generate(options).pictures
        assert psnr(again.image, stored) > 55
        # It says so itself, and today's rules draw another picture.
        assert psnr(pipeline.generate(options_from_picture(again.png(), {"place": "old"})).image, stored) > 55
        if options.prompt_syntax:
            assert psnr(pipeline.generate(options.updated({"prompt-syntax": None})).image, stored) < 45


def test_its_farm_draws_a_lost_picture_by_its_own_rules(pipeline, worker, loras, tmp_path, monkeypatch):
    folder = tmp_path / "farm"
    shutil.copytree(SAMPLES / "prompts/farm", folder, ignore=shutil.ignore_patterns("*.png"))
    # The journal knows a row by its flags, and so by the folder that the LoRA was in.
    monkeypatch.setattr("sdnet.text.find_lora", lambda name, _: loras / f"{name}.safetensors")
    flags = f"-m demo -W 64 -H 64 --steps 4 --type f32 --place old --worker {worker.address}".split()
    flags += ["--lora-model-dir", "/tmp/example/loras"]
    assert main(["farm", str(SAMPLES / "prompts/jobs.txt"), "-o", str(folder), *flags]) == 0
    theirs = sorted((SAMPLES / "prompts/farm").glob("*.png"))
    assert [path.name for path in sorted(folder.glob("*.png"))] == [path.name for path in theirs] and len(theirs) == 5
    for path in theirs:
        with Image.open(path) as stored, Image.open(folder / path.name) as drawn:
            assert psnr(drawn, stored) > 55, path.name


def test_its_weight_cache_is_listed(pipeline, worker, capsys):
    assert main(["cache", "--on", "old", "--worker", worker.address]) == 0
    assert "old sample weights 288 B" in " ".join(capsys.readouterr().out.split())
