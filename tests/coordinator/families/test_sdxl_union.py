"""xinsir's Union ControlNet and its ProMax, against diffusers' ControlNetUnionModel."""

import shutil

import pytest
import torch
from safetensors.numpy import load_file

from sdnet.families import ModelError, Prompts, load_model
from sdnet.families.describing import describe
from sdnet.families.sd.graphs import residual_name
from sdnet.planning.joining import join_runs
from sdnet.runs import graph_of
from support import small_models, unions
from support.network_runs import GuidedStep, channels_last, planar
from support.torch_oracle import relative_error, run_graph

CLOSE = 1e-4
# From the list in xinsir's own scripts.
PUBLISHED = {"pose": 0, "depth": 1, "softedge": 2, "canny": 3, "lineart": 3, "normal": 4, "segment": 5}
PROMAX = PUBLISHED | {"tile": 6, "repaint": 7}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(small_models.write_model(tmp_path_factory.mktemp("sdxl"), "sdxl"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return unions.write_sdxl_unions(tmp_path_factory.mktemp("xinsir") / "controlnet-union-sdxl-1.0")


@torch.no_grad()
def their_residuals(step, network, slot):
    flags = torch.eye(network.config.num_control_type)[[slot, slot]]
    added = {"text_embeds": step.pooled, "time_ids": torch.tensor([[*step.size, 0, 0, *step.size]] * 2)}
    latent, hint = step.latent.expand(2, -1, -1, -1), step.hint.expand(2, -1, -1, -1)
    down, middle = network(
        latent, step.timestep, step.text, [hint], flags, [slot], 0.7, added_cond_kwargs=added, return_dict=False
    )
    return [middle, *down[::-1]]


def our_residuals(step, net):
    model = step.model
    _, run = model.step(model.parse(Prompts("", "")), *step.latent.shape[2:], {0: net})
    inputs = {
        "latent": channels_last(step.latent).numpy(),
        "hint0": channels_last(step.hint).numpy(),
        "time": model.unet.time_input(step.timestep),
        "text": step.text.numpy()[:, :, None],
        "added": model.unet.added_input(step.pooled.numpy(), *step.size),
        "strength0": torch.full((1, 1, 1, 1), 0.7).numpy(),
    }
    outputs = run_graph(graph_of(run.blueprint), inputs)
    return [planar(torch.tensor(outputs[residual_name(i)])).expand(2, -1, -1, -1) for i in range(len(outputs))]


@pytest.mark.parametrize(("slots", "types"), [(6, PUBLISHED), (8, PROMAX)])
def test_every_type_gives_diffusers_residuals_and_no_other_type_does(model, files, slots, types):
    (path, network), step = files[slots], GuidedStep(model)
    net = model.load_controlnet(path)
    assert model.control_types(net) == tuple(types)
    expected = [their_residuals(step, network, slot) for slot in range(slots)]
    for name, slot in types.items():
        got = our_residuals(step, model.with_control_type(net, name))
        right, wrong = (
            [relative_error(*pair) for pair in zip(got, expected[each], strict=True)] for each in (slot, slot - 1)
        )
        print(f"{name}: at most {max(right):.1e}, and at least {min(wrong):.1e} from another type")
        assert max(right) < CLOSE and min(wrong) > 0.01


def test_the_files_are_read_as_they_are_published(model, files, tmp_path, recwarn):
    (first, _), (promax, _) = files[6], files[8]
    assert model.load_controlnet(first.parent).config == model.load_controlnet(first).config
    alone = shutil.copy(promax, tmp_path / "anything.safetensors")
    (tmp_path / "folder").mkdir()
    for each in (promax, promax.with_name("config_promax.json")):
        shutil.copy(each, tmp_path / "folder")
    for path in (alone, tmp_path / "folder"):
        assert model.load_controlnet(path).weights == model.load_controlnet(promax).weights
        assert model.load_controlnet(path).config == model.load_controlnet(promax).config
    assert not recwarn.list


def test_one_file_with_two_types_is_one_set_of_weights(model, files):
    net = model.load_controlnet(files[8][0])
    pose, depth = (model.with_control_type(net, name) for name in ("pose", "depth"))
    assert pose == model.with_control_type(net, "pose") and pose != depth
    text = model.parse(Prompts("", ""))
    one, two = (join_runs(model.step(text, 8, 8, nets), False) for nets in ({0: pose}, {0: pose, 1: depth}))
    assert two.stored_bytes - one.stored_bytes == 4 * 8 * small_models.SIZE_WIDTH  # the second type's flags


def test_another_version_and_a_damaged_file_are_refused(model, files, tmp_path):
    with pytest.raises(ModelError, match=r"is a ControlNet for SDXL, but demo is SD 1\.x"):
        load_model("demo").load_controlnet(files[8][0])
    state = load_file(files[8][0])
    seven = small_models.save(tmp_path / "seven", state | {"task_embedding": state["task_embedding"][:7]})
    with pytest.raises(ModelError, match="a Union with 7 control types"):
        model.load_controlnet(seven)
    del state["task_embedding"]
    with pytest.raises(ModelError, match="incomplete: it lacks task_embedding"):
        model.load_controlnet(small_models.save(tmp_path / "part", state))


def test_both_files_are_named(files):
    assert describe(str(files[6][0]), "ControlNet") == ("SDXL (Union)", "")
    assert describe(str(files[8][0]), "ControlNet") == ("SDXL (Union ProMax)", "")
