import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.files.containers import _GGUF_USUAL_TYPES, _gguf_encoding, open_tensors
from sdnet.files.errors import ModelError
from support.damage import damages, read_all
from support.gguf_files import write_gguf
from support.torch_oracle import relative_error

VALUES = np.random.default_rng(0).standard_normal((6, 64), np.float32)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "file.gguf"


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("F32", 0),
        ("F16", 5e-4),
        ("BF16", 4e-3),
        ("Q8_0", 0.01),
        ("Q5_0", 0.06),
        ("Q5_1", 0.06),
        ("Q4_0", 0.11),
        ("Q4_1", 0.11),
    ],
)
def test_types(scratch, monkeypatch, kind, error):
    monkeypatch.setattr("sdnet_proto.quants._VALUES_AT_ONCE", 160)
    kernel = VALUES.reshape(6, 4, 4, 4).astype(np.float16)
    tensors = open_tensors(write_gguf(scratch, {"matrix": VALUES, "kernel": kernel}, kind)).tensors
    assert relative_error(tensors["matrix"].floats(), VALUES) <= error
    np.testing.assert_array_equal(tensors["matrix"].rows(2, 4).floats(), tensors["matrix"].floats()[2:4])
    np.testing.assert_array_equal(tensors["kernel"].floats(), kernel)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_types_agree_with_the_gguf_package(scratch, kind):
    """It cannot write them, so the blocks are made up, with bytes small enough to keep their scales finite."""
    kind = gguf.GGMLQuantizationType[kind]
    blocks = np.random.default_rng(1).integers(16, 48, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    header = b"GGUF" + struct.pack("<IQQQ1sIQQIQ", 3, 1, 0, 1, b"a", 2, 512, 3, kind, 0)
    scratch.write_bytes(header.ljust(96, b"\0") + blocks.tobytes())
    assert relative_error(open_tensors(scratch).tensors["a"].floats(), gguf.dequantize(blocks, kind)) < 5e-4


def test_a_reshaped_tensor_gets_its_shape_back(scratch):
    write_gguf(scratch, {"a": VALUES}, "Q8_0", {"comfy.gguf.orig_shape.a": [24, 4, 2, 2]})
    assert relative_error(open_tensors(scratch).tensors["a"].floats(), VALUES.reshape(24, 4, 2, 2)) < 0.01


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (struct.pack("<IQQ", 4, 0, 0), "version 4"),
        (struct.pack("<IQQ", 3, 1 << 60, 0), "more than 50,000 tensors"),
        (struct.pack("<IQQ", 3, 0, 1 << 60), "more than 1,000,000 values"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "larger than the limit"),
        (struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 0, 1 << 60), "more than 1,000,000 values"),
        (struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 32, 999, 0), "unknown type 999"),
        (struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 32, 0, 0), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers(scratch, header, cause):
    scratch.write_bytes(b"GGUF" + header)
    with pytest.raises(ModelError, match=cause):
        open_tensors(scratch)


@settings(max_examples=300)
@given(damages)
def test_a_damaged_file_is_read_or_refused(scratch, damage):
    write_gguf(scratch, {"a": VALUES[:1, :32], "b": VALUES[0, :2]}, "Q4_0", {"list": [1, 2]})
    scratch.write_bytes(damage(scratch.read_bytes()))
    assert read_all(scratch) in ("read", "refused")


@given(st.lists(st.text(max_size=12), min_size=1, max_size=40))
def test_the_tensors_are_found_after_a_vocabulary(scratch, words):
    writer = gguf.GGUFWriter(scratch, "qwen3")
    writer.add_array("tokens", words)
    writer.add_array("types", [1] * len(words))
    writer.add_string("after", "kept")
    writer.add_tensor("matrix", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    opened = open_tensors(scratch)
    assert opened.metadata == {"general.architecture": "qwen3", "after": "kept"}
    np.testing.assert_array_equal(opened.tensors["matrix"].floats(), VALUES)


def test_the_usual_types_are_the_gguf_packages():
    for number in _GGUF_USUAL_TYPES:
        kind = gguf.GGMLQuantizationType(number)
        values, length = gguf.GGML_QUANT_SIZES[kind]
        assert _gguf_encoding(None, "", number) == (kind.name, length, values, False)
