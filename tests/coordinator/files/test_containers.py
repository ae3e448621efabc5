"""safetensors, and telling what a file is."""

import json
import os
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from sdnet.files import quantisation, unsupported
from sdnet.files.containers import open_shards, open_tensors
from sdnet.files.errors import ModelError
from sdnet.files.tensors import MAX_HEADER_BYTES, MAX_TENSORS
from support.damage import damages, json_values, read_all

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "file"


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def is_reserved(name):
    """The format's own key, and the names that mark a quantisation, which test_stored_forms.py covers."""
    is_refused = any(name.rpartition(".")[2] in signs for signs in unsupported._SIGNS.values())
    return name == "__metadata__" or is_refused or any(sign in name for sign in quantisation.SIGNS)


@given(
    st.dictionaries(
        st.text(min_size=1, max_size=12).filter(lambda name: not is_reserved(name)),
        st.tuples(st.sampled_from([*DTYPES, torch.int64, torch.uint8]), st.lists(st.integers(0, 5), max_size=4)),
        max_size=5,
    )
)
def test_reads_what_safetensors_writes(scratch, specs):
    state = {name: (torch.rand(shape) * 9).to(dtype) for name, (dtype, shape) in specs.items()}
    save_file(state, scratch, {"note": "héllo"})
    opened = open_tensors(scratch)
    assert opened.metadata == {"note": "héllo"}
    assert opened.tensors.keys() == state.keys()
    for name, tensor in opened.tensors.items():
        np.testing.assert_array_equal(tensor.floats(), state[name].float().numpy(), strict=True)


@given(damages)
def test_whatever_the_safetensors_library_reads_is_read_alike(scratch, damage):
    save_file({"a": torch.rand(3, 2), "b": torch.rand(2).half(), "c": torch.rand(4).bfloat16()}, scratch, {"k": "v"})
    scratch.write_bytes(damage(scratch.read_bytes()))
    try:
        theirs = load(scratch.read_bytes())
    except SafetensorError:
        return  # sdnet also opens some files that the library refuses; the next test covers those
    ours = open_tensors(scratch).tensors
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name].floats(), tensor.float().numpy(), strict=True)


@given(damages)
def test_a_damaged_file_is_read_or_refused(scratch, damage):
    save_file({"a": torch.ones(3, 2), "b": torch.ones(2).half()}, scratch, {"k": "v"})
    scratch.write_bytes(damage(scratch.read_bytes()))
    assert read_all(scratch) in ("read", "refused")


@given(
    st.fixed_dictionaries({"dtype": st.just("F16") | json_values, "shape": json_values, "data_offsets": json_values})
)
def test_any_entry_is_read_or_refused(scratch, entry):
    scratch.write_bytes(with_header({"a": entry, "__metadata__": entry["shape"]}, bytes(16)))
    assert read_all(scratch) in ("read", "refused")


def test_every_truncation_is_refused(scratch):
    save_file({"a": torch.ones(3, 2)}, scratch)
    whole = scratch.read_bytes()
    for length in range(1, len(whole)):
        scratch.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="is truncated"):
            open_tensors(scratch)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(4096), "has not finished"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\n <!DOCTYPE html><html>Sign in</html>", "web page"),
        (b'{"error":{"message":"Unauthorized"}}', "is JSON"),
        (b'{"erro":{"message":"a brace where a header would start"}}', "is JSON"),
        (b"\x89PNG\r\n\x1a\n" + bytes(20), "a picture"),
        (b"\x1f\x8b\x08" + b"x" * 20, "gzip"),
        (b"just some words in a file", "not a model file"),
        (struct.pack("<Q", MAX_HEADER_BYTES + 1) + b"{}", "the limit is 32 MiB"),
        (with_header(b'{"a":' + b"[" * 100_000), "not a JSON object"),
        (with_header({str(n): 0 for n in range(MAX_TENSORS + 1)}), "more than 50,000 tensors"),
        (with_header({"a": {"dtype": "F32", "shape": [1 << 40] * 8, "data_offsets": [0, 4]}}), "does not describe"),
        (with_header({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"x"), "'F4', which sdnet cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_says_what_is_wrong(scratch, content, cause):
    scratch.write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_tensors(scratch)


def test_tolerates_odd_headers(scratch):
    entry = b'{"dtype":"F32","shape":[1],"data_offsets":[4,8],"extra":1}'
    header = b' {"__metadata__":{"title":"caf\xe9","steps":5,"none":null},"a":' + entry + b"}\0\0"
    scratch.write_bytes(with_header(header, struct.pack("<3f", 0, 2.5, 0)))
    opened = open_tensors(scratch)
    assert opened.tensors["a"].number() == 2.5
    assert opened.metadata["steps"] == "5"


def test_scaled_fp8(scratch):
    weight = torch.tensor([[1.0, -2.0]]).to(torch.float8_e4m3fn)
    save_file({"layer.weight": weight, "layer.scale_weight": torch.tensor(0.25)}, scratch)
    tensors = open_tensors(scratch).tensors
    assert list(tensors) == ["layer.weight"]
    assert tensors["layer.weight"].floats().tolist() == [[0.25, -0.5]]


def test_shards_join(tmp_path):
    for number in range(2):
        save_file({f"t{number}": torch.tensor(float(number))}, tmp_path / str(number))
    joined = open_shards([tmp_path / "0", tmp_path / "1"])
    assert {name: tensor.number() for name, tensor in joined.tensors.items()} == {"t0": 0, "t1": 1}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="not a regular file"):
        open_tensors(tmp_path / "pipe")
