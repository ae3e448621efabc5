"""A home with no model in it, and a local hub that has a small klein at the catalogue's addresses."""

import json

import pytest

from sdnet.cli.main import main
from sdnet.families.vae import LatentStatistics, flux_autoencoder
from sdnet.networks.qwen3 import Qwen3Config
from sdnet.networks.vae import VaeConfig
from support import made_up_files
from support.hub import local_hub
from support.workers import KEY

TYPES = ("BF16", "Q8_0", "Q6_K", "Q4_0", "Q2_K")


@pytest.fixture(scope="session")
def shapes():
    """Its denoiser takes 47 MiB in BF16, 25 in Q8_0, 20 in Q6_K, 14 in Q4_0 and 8 in Q2_K."""
    sizes = {"width": 256, "hidden": 1536, "double_blocks": 1, "single_blocks": 14, "text_width": 96}
    vae = VaeConfig((32, 32, 32, 32), 1, 32, 1.0)
    return {
        "denoiser": made_up_files.denoiser_shapes("klein", **sizes),
        "llm": made_up_files.encoder_shapes(Qwen3Config(32, 27, 32, 1, 1, 32)),
        "vae": made_up_files.flux2_vae_shapes(flux_autoencoder(vae, LatentStatistics((0.0,) * 128, (1.0,) * 128))),
    }


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SDNET_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture(scope="session")
def klein_repositories(shapes):
    return made_up_files.repositories_of("klein", **shapes, types=TYPES)


@pytest.fixture
def klein(hub, klein_repositories):
    """The published files, by name."""
    return made_up_files.publish(hub, klein_repositories)


@pytest.fixture
def sdnet(capsys):
    """Runs a command in this process. It gives the JSON that was asked for, or else all that was printed."""

    def run(*words, code=0):
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == code, err
        return json.loads(out) if "--json" in words and not code else err + out

    return run
