"""What a running process has loaded is kept, or made again."""

import shutil
import subprocess
import sys

import pytest

from sdnet import Options
from sdnet.files.holdings import holdings
from sdnet.pipeline.library import Library
from sdnet_proto.evaluate import evaluate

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
        freed = [holding.free() for holding in holdings()]
        holder.kill()
    assert freed and not any(freed)
    assert all(holding.free() for holding in holdings()) and not list(holdings())


def test_a_cached_model_is_loaded_again_once_its_converted_tensors_are_gone(tmp_path):
    library, options = Library(), Options(model="demo", type="q8_0")
    model = library.model(options)
    assert library.model(options) is model
    shutil.rmtree(tmp_path / "converted")
    assert library.model(options).unet.weights == model.unet.weights
    assert all(evaluate(weight).data.size for weight in model.unet.weights.values())
