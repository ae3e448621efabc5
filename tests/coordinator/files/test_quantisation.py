"""Files that keep a weight's codes and scales in separate tensors, and the quantisations that are refused."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from sdnet.families.binding import ModelPart, bind
from sdnet.files.containers import open_shards, open_tensors
from sdnet.files.digests import to_weights
from sdnet.files.errors import ModelError
from sdnet.files.tensors import StoredTensor, hadamard
from sdnet.files.unsupported import check_quantisation
from sdnet_proto.evaluate import evaluate
from support.damage import damages, json_values, read_all
from support.quantised_files import FP8, bitsandbytes, blob, mxfp8, named, nvfp4

MODELOPT = {"quantization": "nvfp4"}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "model.safetensors"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def written(path, tensors, metadata=None):
    save_file(named("layer", tensors), path, metadata)
    return path


def weight_in(path):
    [(name, tensor)] = open_tensors(path).tensors.items()
    assert name == "layer.weight"
    return tensor


def assert_same(ours, theirs):
    """Only the last digits may differ, since the writer derives NF4's levels itself."""
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=3e-6)


@st.composite
def layers(draw):
    """A type, a layer's tensors, the file's metadata and the layer's values."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    kind, rows = draw(st.sampled_from(["nvfp4", "mxfp8", "nf4", "fp4"])), draw(st.sampled_from([1, 3, 40, 130, 270]))
    if kind in ("nf4", "fp4"):
        columns = draw(st.sampled_from([5, 64, 75, 192]))
        storage = (
            draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32])) if columns % 8 == 0 else torch.uint8
        )
        options = {"group": draw(st.sampled_from([64, 128])), "nested": draw(st.booleans()), "storage": storage}
        tensors, values = bitsandbytes(rng, rows, columns, kind=kind, **options)
        return kind, tensors, None, values
    write, group = (nvfp4, 16) if kind == "nvfp4" else (mxfp8, 32)
    maker = draw(st.sampled_from(["marked", "listed", "modelopt"]))
    tensors, values = write(rng, rows, group * draw(st.sampled_from([1, 3, 4, 6, 12])), maker != "modelopt")
    metadata = MODELOPT if maker == "modelopt" else None
    if maker == "listed":
        del tensors["comfy_quant"]
        metadata = {"_quantization_metadata": json.dumps({"layers": {"layer": {"format": kind}}})}
    return kind, tensors, metadata, values


@settings(max_examples=120)
@given(layers(), st.data())
def test_any_rows_of_a_layer_have_its_values(scratch, layer, data):
    _, tensors, metadata, values = layer
    tensor = weight_in(written(scratch, tensors, metadata))
    start = data.draw(st.integers(0, len(values) - 1))
    stop = data.draw(st.integers(start + 1, len(values)))
    assert_same(tensor.floats(), values)
    assert_same(tensor.rows(start, stop).floats(), values[start:stop])
    assert_same(tensor.transposed().floats(), values.T)


@settings(max_examples=30)
@given(layers())
def test_rows_of_whole_blocks_stay_quantised(tmp_path_factory, layer):
    kind, tensors, metadata, values = layer
    tensor = weight_in(written(tmp_path_factory.mktemp("layer") / "file", tensors, metadata))
    parts = {(start, stop): tensor.rows(start, stop) for start, stop in [(0, 1), (len(values) // 3, len(values))]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdnet.files.digests._VALUES_AT_ONCE", 9000)
        weights = to_weights(parts)
    for (start, stop), weight in weights.items():
        if values.shape[1] % 64:
            np.testing.assert_allclose(evaluate(weight).floats(), values[start:stop], rtol=1e-3, atol=1e-7)
        else:
            assert weight.quant == kind
            assert_same(evaluate(weight).floats(), values[start:stop])


def test_opening_reads_only_descriptions_and_single_numbers(scratch, rng, monkeypatch):
    tensors = named("a", nvfp4(rng, 128, 256)[0]) | named("b", bitsandbytes(rng, 128, 256, nested=True)[0])
    save_file(tensors, scratch)
    read, lengths = StoredTensor._read, []
    monkeypatch.setattr(StoredTensor, "_read", lambda tensor: lengths.append(tensor.length) or read(tensor))
    assert [tensor.shape for tensor in open_tensors(scratch).tensors.values()] == [(128, 256)] * 2
    assert len(lengths) == 3 and max(lengths) < 256


@pytest.mark.parametrize("write", [nvfp4, bitsandbytes])
def test_each_of_a_layers_tensors_may_lie_in_another_shard(tmp_path, rng, write):
    tensors, values = write(rng, 4, 64)
    shards = [written(tmp_path / role, {role: tensor}) for role, tensor in tensors.items()]
    assert_same(open_shards(shards).tensors["layer.weight"].floats(), values)


def test_comfyuis_padding_is_cut_off(scratch, rng):
    tensors, values = mxfp8(rng, 64, 128)
    part = ModelPart("it", open_tensors(written(scratch, tensors | {"bias": torch.zeros(40)})).tensors)
    assert part.dim("layer.weight") == 40
    assert_same(bind(part, {"layer.weight": (40, 100, 1, 1)}).tensors["layer.weight"].floats(), values[:40, :100])
    with pytest.raises(ModelError, match="has the shape"):
        bind(part, {"layer.weight": (40, 96)})


def test_modelopts_layout_needs_a_sign_that_it_is_modelopts(tmp_path, rng):
    tensors, values = nvfp4(rng, 128, 64, comfyui=False)
    path = written(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ModelError, match="neither ComfyUI's nor ModelOpt's"):
        open_tensors(path)
    stated = json.dumps({"quantization_config": {"quant_method": "modelopt"}})
    (tmp_path / "config.json").write_text(stated)
    assert_same(weight_in(path).floats(), values)
    with pytest.raises(ModelError, match="no record of its scales' order"):
        open_tensors(written(path, tensors, {"quantization_config": stated}))


def test_nvfp4_in_gguf_is_used_as_it_lies(scratch, rng):
    kind, blocks = gguf.GGMLQuantizationType.NVFP4, rng.integers(0, 127, (3, 72), np.uint8)
    header = b"GGUF" + struct.pack("<IQQQ1sIQQIQ", 3, 1, 0, 1, b"a", 2, 128, 3, kind, 0)
    scratch.write_bytes(header.ljust(96, b"\0") + blocks.tobytes())
    weight = to_weights(open_tensors(scratch).tensors)["a"]
    assert (weight.quant, weight.location.path) == ("nvfp4", scratch)
    assert_same(evaluate(weight).floats(), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize(("dtype", "quant"), [(FP8, "f8e4m3"), (torch.int8, "i8")])
@pytest.mark.parametrize("rotated", [[], ["layer"]])
def test_torchaos_names_and_unsloths_rotation(tmp_path, rng, dtype, quant, rotated):
    codes, scale = torch.tensor(rng.uniform(-100, 100, (6, 32))).to(dtype), torch.linspace(1, 2, 6)[:, None]
    tensors = {"_weight_qdata": codes, "_weight_scale": scale, "_weight_zero_point": torch.zeros(6, 1).to(torch.int8)}
    stated = {"activation_rotation": "convrot_hadamard_v1", "activation_rotation_group": 16}
    metadata = {"unsloth_metadata": json.dumps(stated | {"activation_rotation_fqns": rotated})}
    weight = to_weights({0: weight_in(written(tmp_path / "file", tensors, metadata))})[0]
    rotation = np.kron(np.eye(2), hadamard(16)) if rotated else np.eye(32)
    np.testing.assert_allclose(evaluate(weight).floats(), (codes.float() * scale).numpy() @ rotation, atol=1e-3)
    assert (weight.operands[0] if rotated else weight).quant == quant


def ones(dtype, *shape):
    return torch.ones(shape).to(dtype)


I8, U8, I32, ROWS = ones(torch.int8, 8, 64), ones(torch.uint8, 8, 32), ones(torch.int32, 8, 8), torch.ones(8, 1)
TORCHAO = {"_weight_qdata": I8, "_weight_scale": ROWS}
NF4, NVFP4 = bitsandbytes(np.random.default_rng(0), 8, 64)[0], nvfp4(np.random.default_rng(0), 8, 64)[0]
REFUSED = {
    "Nunchaku's SVDQuant": {"qweight": I8, "wscales": ROWS, "smooth_factor": ROWS, "proj_down": ROWS},
    "as GPTQ": {"qweight": I32, "qzeros": I32, "scales": ROWS, "g_idx": I32},
    "AWQ or GPTQ": {"qweight": I32, "qzeros": I32, "scales": ROWS},
    "AWQ, with scaled inputs": NVFP4 | {"pre_quant_scale": torch.ones(64)},
    "quanto": {"weight._data": I8, "weight._scale": ROWS, "input_scale": torch.ones(())},
    "compressed-tensors": {"weight_packed": I32, "weight_scale": ROWS, "weight_shape": I32},
    "bitsandbytes' int8": {"weight": I8, "SCB": ROWS, "weight_format": U8},
    "NF4 in blocks of '32'": bitsandbytes(np.random.default_rng(0), 8, 64, group=32)[0],
    "NF4 with levels of its own": NF4 | {"weight.quant_map": torch.linspace(-1, 1, 16)},
    "MLX": {"weight": ones(torch.uint32, 8, 8), "scales": ROWS, "biases": ROWS},
    "DFloat11": {"encoded_exponent": U8, "sign_mantissa": U8, "luts": U8},
    "HQQ": {"W_q": U8, "scale": ROWS, "zero": ROWS},
    "FP8 with a scale for each tile,": {"weight": I8.to(FP8), "weight_scale_inv": torch.ones(1, 1)},
    "FP8 with a scale for each tile or group": {"weight": I8.to(FP8), "weight_scale": torch.ones(2, 4)},
    "'convrot_w4a4'": {"weight": I8, "weight_scale": ROWS, "comfy_quant": blob({"format": "convrot_w4a4"})},
    "'int4_cprot'": {"weight": I8, "comfy_quant": blob({"format": "int4_cprot"})},
    "W4A8": {"weight": I8, "weight_s_rel": ROWS, "weight_s_channel": ROWS, "weight_codebook": ROWS},
    "MXFP4": {"weight": U8, "weight_scale": ones(torch.uint8, 8, 2)},
    "NVFP4 without a one-byte scale": NVFP4 | {"weight_scale": torch.ones(128, 4)},
    "torchao's int8 with zero points": TORCHAO | {"_weight_zero_point": ROWS},
    "torchao's types with 'act_pre_scale'": TORCHAO | {"_weight_act_pre_scale": ROWS},
    "torchao's packed": TORCHAO | {"_weight_qdata": U8},
    "'F4'": {"weight": U8.view(torch.float4_e2m1fn_x2)},
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_quantisations_are_refused_by_name(scratch, name):
    with pytest.raises(ModelError, match=f"{name}.*which sdnet cannot read"):
        weight_in(written(scratch, REFUSED[name])).floats()


def test_what_only_metadata_shows_is_refused_by_name(scratch):
    for metadata, name in [
        ({"layer.weight": json.dumps({"_type": "Int4Tensor"})}, "torchao's 'Int4Tensor'"),
        ({"unsloth_metadata": json.dumps({"activation_rotation": "other"})}, "unsloth's rotation 'other'"),
    ]:
        with pytest.raises(ModelError, match=name):
            open_tensors(written(scratch, TORCHAO, metadata))
    with pytest.raises(ModelError, match="compressed-tensors with rotated weights"):
        check_quantisation(scratch, {"quantization_config": {"transform_config": {"config_groups": {}}}})
    scratch.write_bytes(b"GGUF" + struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 64, 42, 0))
    with pytest.raises(ModelError, match="GGUF's Q2_0"):
        open_tensors(scratch)


class Float8Tensor(torch.Tensor):
    """It is pickled under the name of torchao's class."""


def test_torchaos_pickles_are_refused_by_name(scratch):
    torch.save({"layer.weight": ROWS.as_subclass(Float8Tensor)}, scratch, _use_new_zipfile_serialization=False)
    scratch.write_bytes(scratch.read_bytes().replace(f"{__name__}\n".encode(), b"torchao.quantization\n"))
    with pytest.raises(ModelError, match=r"a pickle of 'torchao\.quantization\.Float8Tensor'"):
        open_tensors(scratch)


@settings(max_examples=150)
@given(st.sampled_from([nvfp4, mxfp8, bitsandbytes]), damages)
def test_a_damaged_file_is_read_or_refused(scratch, write, damage):
    written(scratch, write(np.random.default_rng(0), 2, 64)[0])
    scratch.write_bytes(damage(scratch.read_bytes()))
    assert read_all(scratch) in ("read", "refused")


@settings(max_examples=150)
@given(st.data())
def test_any_description_and_any_missing_tensor_is_read_or_refused(scratch, data):
    keys = [
        "format",
        "params",
        "convrot",
        "convrot_groupsize",
        "shape",
        "blocksize",
        "nested_blocksize",
        "nested_offset",
    ]
    changes = data.draw(st.dictionaries(st.sampled_from(keys), json_values, max_size=2))
    nested = bitsandbytes(np.random.default_rng(0), 2, 64, nested=True)[0]
    tensors = dict(data.draw(st.sampled_from([NVFP4, NF4, nested])))
    [role] = (role for role in tensors if "quant_state" in role or role == "comfy_quant")
    tensors[role] = blob(json.loads(bytes(tensors[role])) | changes)
    tensors.pop(data.draw(st.sampled_from([None, *tensors])), None)
    assert read_all(written(scratch, tensors)) in ("read", "refused")
