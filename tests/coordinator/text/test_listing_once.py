import os

from sdnet import Options, Pipeline
from sdnet.families import load_model
from support import small_models


def test_a_request_lists_the_lora_folder_once_for_all_its_tags_and_pictures(tmp_path, monkeypatch):
    small_models.write_lora(tmp_path / "ink.safetensors", load_model("demo"))
    walked, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda top, **options: walked.append(str(top)) or walk(top, **options))
    options = Options(
        model="demo", prompt="{a|b} <lora:ink:0.1> <lora:INK:0.2>", batch_count=3, lora_model_dir=tmp_path
    )
    with Pipeline(discover=False) as pipeline:
        for requests in (1, 2):  # each sees the files that are there now
            pipeline.prepare(options)
            assert walked.count(str(tmp_path)) == requests
