"""What a running process has loaded is kept, or made again."""

import shutil
import subprocess
import sys

import pytest

from sdnet import Pipeline
from sdnet.files.disk_cache import cache_entries
from sdnet_proto.evaluate import evaluate
from support.preparing import first_task

# As in a server, the thread that loads the model ends before the model is used.
HOLDER = """
import threading
from sdnet.families import load_model
loading = threading.Thread(target=lambda: load_model("demo", quantise="q8_0"))
loading.start()
loading.join()
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))


def test_converted_tensors_cannot_be_freed_until_their_process_has_ended():
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        freed = [entry.free() for entry in cache_entries()]
        holder.kill()
    assert freed and not any(freed)
    assert all(entry.free() for entry in cache_entries()) and not list(cache_entries())


def test_a_cached_model_is_loaded_again_once_its_converted_tensors_are_gone(tmp_path):
    with Pipeline(discover=False) as pipeline:
        model = first_task(pipeline, model="demo", type="q8_0").model
        assert first_task(pipeline, model="demo", type="q8_0").model is model
        shutil.rmtree(tmp_path / "converted")
        assert first_task(pipeline, model="demo", type="q8_0").model.unet.weights == model.unet.weights
    assert all(evaluate(weight).data.size for weight in model.unet.weights.values())
