"""The trial runs that tell a VAE's family and what a UNet predicts."""

import numpy as np
import pytest

from sdnet.families import ModelError, load_model
from sdnet.families.sd import trials
from sdnet.families.sd.versions import COLOURS, Version
from sdnet.runs import graph_of
from support import small_models
from support.small_models import save
from support.torch_oracle import run_graph


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    return {family: small_models.write_checkpoint(folder / family, family) for family in ("sd1", "sdxl")}


def linear_taesd(path, version):
    """It gives each latent cell the colour that it stands for in this family."""
    state = {name: np.zeros_like(value) for name, value in small_models.tensors(small_models.TAESD).items()}
    for name, value in state.items():
        if name.startswith("decoder") and ".conv." not in name and value.ndim == 4:
            value[:3, :3, 1, 1] = np.eye(3)
    state["decoder.layers.0.weight"][:3, :, 1, 1] = np.array(COLOURS[version][:4]).T / 2
    state["decoder.layers.0.bias"][:3] = 0.5
    return save(path, state)


def test_an_autoencoder_of_another_family_gives_way_whatever_its_name(models, tmp_path, home, caplog, monkeypatch):
    for_xl = linear_taesd(tmp_path / "taesd_decoder.safetensors", Version.SDXL)
    for_sd1 = linear_taesd(tmp_path / "taesdxl.safetensors", Version.SD1)
    assert load_model(models["sdxl"], taesd=for_xl).taesd and load_model(models["sd1"], taesd=for_sd1).taesd
    assert not caplog.text and len(list(home.glob("trials/v1/*"))) == 2

    monkeypatch.setattr(trials, "_try_decoder", lambda decoder: pytest.fail("the verdict was not remembered"))
    assert load_model(models["sd1"], taesd=for_xl).taesd is None
    assert load_model(models["sdxl"], vae=for_sd1).taesd is None
    assert caplog.text.count("so the model's own VAE is used") == 2
    bare = {name: each for name, each in small_models.checkpoint_tensors().items() if "first_stage" not in name}
    with pytest.raises(ModelError, match=r"for SDXL, by a trial run, but bare is SD 1\.x; use one for SD 1\.x"):
        load_model(save(tmp_path / "bare", bare), taesd=for_xl)


def test_a_damaged_verdict_is_found_again(models, tmp_path, home):
    path = linear_taesd(tmp_path / "a", Version.SDXL)
    load_model(models["sdxl"], taesd=path)
    [record] = home.glob("trials/v1/*")
    record.write_text('"SDX')
    assert load_model(models["sd1"], taesd=path).taesd is None


def test_random_weights_and_the_demo_are_never_taken_for_a_family(models, tmp_path):
    assert trials.latents_of(load_model("demo").vae) is None
    for seed in range(3):
        assert trials.latents_of(load_model(models["sd1"], vae=small_models.write_vae(tmp_path, seed=seed)).vae) is None


@pytest.mark.full_size
@pytest.mark.parametrize(("name", "family"), [("stabilityai/sd-vae-ft-mse", "sd1"), ("stabilityai/sdxl-vae", "sdxl")])
def test_the_published_vaes(models, name, family):
    for other, path in models.items():
        assert (load_model(path, vae=name).vae.config.widths[0] == 128) == (other == family)


def run(phase, inputs):
    return run_graph(graph_of(phase.runs[0].blueprint), inputs)


def test_a_trained_unet_shows_what_it_predicts():
    demo = load_model("demo")
    sigmas = demo.noise.sigmas([300, 999]).reshape(2, 1, 1, 1)

    def as_epsilon(phase, inputs):
        """The same UNet, as if it had been trained to predict the noise."""
        return {"y": ((run(phase, inputs)["y"] + sigmas * inputs["latent"]) / np.hypot(sigmas, 1)).astype("f4")}

    assert trials.unmarked_prediction(demo.unet, demo.noise, run) == "v"
    assert trials.unmarked_prediction(demo.unet, demo.noise, as_epsilon) == "epsilon"


@pytest.mark.parametrize(("family", "inpainting"), [("sd1", False), ("sdxl", False), ("sd2", True)])
def test_an_untrained_unet_is_tried_once_and_left_as_it_is(tmp_path, family, inpainting):
    path = small_models.write_checkpoint(tmp_path / "a", family, inpainting=inpainting)
    model = load_model(path)
    assert (
        model.calibrate(run) and model.calibration.trial.found == trials.UNSURE and model.noise.prediction == "epsilon"
    )
    assert load_model(path).calibrate(lambda *_: pytest.fail("the verdict was not remembered")) is None
