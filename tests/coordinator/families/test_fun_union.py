"""Z-Image's Fun Union against diffusers' ZImageControlNetModel, and its files. No worker is involved."""

import json
from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sdnet.families import Canvas, ModelError, Moment, load_model
from sdnet.families.describing import describe
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.families.dit.model import TokenisedPrompts
from sdnet.families.z_image.network import residual_name
from sdnet.networks.transformer import STREAM_HEADROOM
from sdnet.planning.joining import join_runs
from sdnet.runs import graph_of
from sdnet_proto import ops
from support import small_models, small_transformers, unions
from support.gguf_files import write_gguf
from support.network_runs import channels_last, noise, planar
from support.torch_oracle import relative_error, run_graph

CLOSE = 1e-4
ROWS, COLUMNS, LENGTHS, SIGMA = 6, 10, (5, 40), 0.7  # The picture needs padding, and the prompts are uneven.
TEXT = TokenisedPrompts(tuple([0] * length for length in LENGTHS), ())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unions.write_z_image(tmp_path_factory.mktemp("z-image"))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fun")
    return {each: unions.write_fun_union(folder / f"{each}.safetensors", each) for each in unions.FUN_VARIANTS}


class Step:
    """One guided step's inputs, with a map for each of two ControlNets, a mask and a masked picture."""

    def __init__(self):
        self.latent, self.masked, *self.hints = (noise(1, 8, ROWS, COLUMNS, seed=seed) for seed in range(4))
        self.repainted = (noise(1, 1, ROWS, COLUMNS, seed=4) > 0).float()
        self.texts = [noise(length, small_transformers.TEXT_WIDTH, seed=length) for length in LENGTHS]
        self.arguments = list(self.latent[:, :, None]) * 2, torch.full((2,), 1 - SIGMA), self.texts

    @torch.no_grad()
    def their_residuals(self, variant, index, strength):
        network = diffusers.ZImageControlNetModel.from_transformer(
            unions.fun_union(variant), unions.z_image()["transformer"]
        )
        context = torch.cat([self.hints[index], 1 - self.repainted, self.masked], 1)
        return network(*self.arguments, list(context[:, : network.control_in_dim, None]) * 2, strength)

    def inputs(self, model, strengths):
        text = np.zeros((2, 64, 1, small_transformers.TEXT_WIDTH), np.float32)
        for row, states in zip(text, self.texts, strict=True):
            row[: len(states), 0] = states / STATE_SCALE
        hints = [channels_last(hint).numpy() for hint in self.hints]
        inpaint = channels_last(torch.cat([self.repainted, self.masked], 1)).numpy()
        canvas = Canvas(8 * COLUMNS, 8 * ROWS, hints, inpaint)
        inputs = model.condition({"text": text, "lengths": np.array(LENGTHS)}, canvas)
        return inputs | model.step_inputs(channels_last(self.latent).numpy(), Moment(SIGMA, 0, strengths))


@pytest.mark.parametrize("variant", unions.FUN_VARIANTS)
def test_the_residuals_are_diffusers(model, files, variant, recwarn):
    step = Step()
    _, run = model.step(TEXT, ROWS, COLUMNS, {0: model.load_controlnet(files[variant])})
    got = run_graph(graph_of(run.blueprint), step.inputs(model, {0: 0.8}))
    assert not recwarn.list

    def errors(expected):
        """The shorter prompt's hidden end is left out."""
        pairs = ((STREAM_HEADROOM * got[residual_name(place)][:, :, 0], each) for place, each in expected.items())
        return [relative_error(a[row, :end], b[row, :end]) for a, b in pairs for row, end in enumerate((64, 96))]

    expected = step.their_residuals(variant, 0, 0.8)
    right, other_map = errors(expected), errors(step.their_residuals(variant, 1, 0.8))
    print(f"{variant}: at most {max(right):.1e}, and at least {min(other_map):.1e} from another map")
    assert len(got) == len(expected) and max(right) < CLOSE and min(other_map) > 0.05


@torch.no_grad()
def test_two_on_one_worker_add_up_and_share_the_denoisers_first_blocks(model, files):
    step = Step()
    runs = model.step(TEXT, ROWS, COLUMNS, {i: model.load_controlnet(files[v]) for i, v in enumerate(("1", "lite"))})
    joined = join_runs(runs, halved=False)
    got = run_graph(joined, step.inputs(model, {0: 0.8, 1: 0.5}))["y"]
    first, second = step.their_residuals("1", 0, 0.8), step.their_residuals("lite", 1, 0.5)
    sums = {place: first.get(place, 0) + second.get(place, 0) for place in first | second}
    expected = unions.z_image()["transformer"](*step.arguments, controlnet_block_samples=sums).sample
    assert relative_error(planar(torch.tensor(got)), -torch.stack(expected)[:, :, 0]) < CLOSE

    products = Counter(node.weights[0] for node in joined.nodes if isinstance(node.op, ops.Conv2d))
    names = ("noise_refiner.0", "context_refiner.1", "noise_refiner.1")  # The lite one steers its own copy of the last.
    assert [products[model.denoiser.weights[f"{name}.q.weight"]] for name in names] == [1, 1, 2]


def test_each_residual_is_made_only_when_the_denoiser_needs_it(model, files):
    net = model.load_controlnet(files["2.1"])
    joined = join_runs(model.step(TEXT, ROWS, COLUMNS, {0: net}), halved=False)
    at = {node.weights[0]: position for position, node in enumerate(joined.nodes) if node.weights}
    order = [
        at[weights[f"{name}.{index}.q.weight"]]
        for index in range(unions.BLOCKS)
        for weights, name in ((model.denoiser.weights, "layers"), (net.weights, "control_layers"))
    ]
    assert order == sorted(order)


def test_diffusers_own_loader_reads_these_files_and_its_folders_load_too(model, files, tmp_path):
    for variant, path in files.items():
        unions.fun_union(variant).half().save_pretrained(tmp_path / variant)
        theirs = diffusers.ZImageControlNetModel.from_single_file(str(path), config=str(tmp_path / variant))
        assert theirs.state_dict().keys() == unions.fun_union(variant).state_dict().keys()
        single, saved = model.load_controlnet(path), model.load_controlnet(tmp_path / variant)
        assert (single.config, single.weights) == (saved.config, saved.weights)

    config = tmp_path / "1/config.json"
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"control_layers_places": [0, 5]}))
    assert model.load_controlnet(config.parent).config.places == (0, 5)
    for places in ([0, 6], [1, 2], [0, 0], [0], "0"):
        config.write_text(json.dumps(settings | {"control_layers_places": places}))
        with pytest.raises(ModelError, match="sets control_layers_places to"):
            model.load_controlnet(config.parent)


@pytest.mark.parametrize("variant", ["2.0", "2.1"])
def test_quantised_files_and_types(folder, model, files, tmp_path, variant):
    plain = model.load_controlnet(files[variant])
    gguf = model.load_controlnet(write_gguf(tmp_path / "fun.gguf", unions.fun_state(variant), "Q8_0"))
    converted = load_model(folder, quantise="q4_0").load_controlnet(files[variant])
    state = {name: torch.tensor(values) for name, values in unions.fun_state(variant).items()}
    save_file({n: v.to(torch.float8_e4m3fn) if v.ndim == 2 else v for n, v in state.items()}, tmp_path / "fp8")
    nets = plain, gguf, converted, model.load_controlnet(tmp_path / "fp8")
    assert {net.config for net in nets} == {plain.config}
    assert [net.weights["control_layers.1.up.weight"].quant for net in nets] == ["", "q8_0", "q4_0", "f8e4m3"]


def test_each_variant_is_named(files):
    names = ["Fun Union", "Fun Union 2.x", "Fun Union 2.x", "Fun Union 2.x lite"]
    assert [describe(str(path), "ControlNet") for path in files.values()] == [(f"Z-Image ({n})", "") for n in names]


def test_another_familys_controlnet_is_named(model, files, tmp_path):
    promax, _ = unions.write_sdxl_unions(tmp_path / "xinsir")[8]
    klein = load_model(**small_transformers.write_files(tmp_path, "klein"))
    for user, path, message in [
        (model, promax, r"for SDXL \(Union ProMax\), but .* is Z-Image; use alibaba-pai's Fun Union"),
        (model, "demo", r"for SD 1\.x, but .* is Z-Image"),
        (load_model("demo"), files["1"], r"for Z-Image \(Fun Union\), but demo is SD 1\.x; use one for SD 1\.x"),
        (klein, files["lite"], r"for Z-Image \(Fun Union 2.x lite\), but klein is .*as a reference picture"),
        (klein, "someone/far-away", "no ControlNets for models like klein"),
    ]:
        with pytest.raises(ModelError, match=message):
            user.load_controlnet(path)
    with pytest.raises(ModelError, match="is a ControlNet, not a model; give it with --control-net"):
        load_model(files["2.1"])


def test_a_damaged_file_is_refused(model, tmp_path):
    state = unions.fun_state("2.1")
    embedder, entry = "control_all_x_embedder.2-1.weight", "control_noise_refiner.0.before_proj.weight"
    for dropped, changes, message in [
        ("control_layers.5.", {}, "has 5 blocks, and sdnet cannot tell which of the denoiser's 6"),
        ("control_layers.", {}, "has 0 blocks"),
        ("control_layers.2.after_proj.", {}, r"incomplete: it lacks control_layers\.2\.after_proj"),
        ("?", {embedder: state[embedder][:64]}, "a Z-Image of another shape, .* 64 wide"),
        ("?", {entry: state[entry][0]}, r"before_proj\.weight has the shape"),
    ]:
        kept = {name: values for name, values in state.items() if not name.startswith(dropped)}
        with pytest.raises(ModelError, match=message):
            model.load_controlnet(small_models.save(tmp_path / f"{len(message)}.safetensors", kept | changes))
