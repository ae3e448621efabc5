"""Files from torch.save."""

import argparse
import collections
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sdnet.files import checkpoint as reader
from sdnet.files.checkpoint import PickleError, unpickle
from sdnet.files.containers import open_tensors
from sdnet.files.errors import ModelError
from support.damage import damages, read_all

FORMATS = ["zip", "legacy", "compressed"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "file.ckpt"


def save(value, path, form="zip", **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=form != "legacy", **options)
    if form != "compressed":
        path.write_bytes(buffer.getvalue())
        return path
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return path


def assert_holds(path, state):
    tensors = open_tensors(path).tensors
    assert tensors.keys() == state.keys()
    for name, value in state.items():
        np.testing.assert_array_equal(tensors[name].floats(), value.detach().float().numpy(), strict=True)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", FORMATS)
def test_types_and_views(scratch, form, protocol):
    base = torch.randn(4, 6, 3, 3)
    state = {
        str(t): base.to(t) for t in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.float8_e4m3fn)
    }
    state |= {
        "channels last": base.to(memory_format=torch.channels_last),
        "shared": base[2:],
        "expanded": torch.arange(3.0).expand(2, 3),
        "parameter": torch.nn.Parameter(base[1, :, 0].T),
        "scalar": torch.tensor(2.0),
        "empty": torch.zeros(0),
    }
    assert_holds(save(collections.OrderedDict(state), scratch, form, pickle_protocol=protocol), state)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from(FORMATS), st.data())
def test_any_strided_view(scratch, shape, form, data):
    view = torch.randn(shape).permute(data.draw(st.permutations(range(len(shape)))))
    view = view[tuple(slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2))) for n in view.shape)]
    assert_holds(save({"view": view}, scratch, form), {"view": view})
    np.testing.assert_array_equal(
        open_tensors(scratch).tensors["view"].rows(len(view) - 1, len(view)).floats(), view[-1:]
    )


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", FORMATS)
def test_foreign_objects_are_passed_over_and_never_run(tmp_path, form):
    state = {"a.weight": torch.randn(2, 2)}
    checkpoint = {
        "callbacks": {argparse.Namespace: argparse.Namespace(best=torch.ones(7).double()), (1, 2): {3, 4}},
        "hook": TouchesAFile(tmp_path / "ran"),
        "score": np.float32(0.5),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(5)}}}],
        "state_dict": state,
        "global_step": 10**30,
    }
    checkpoint["itself"] = checkpoint
    assert_holds(save(checkpoint, tmp_path / "a.ckpt", form), state)
    assert not (tmp_path / "ran").exists()


def test_a_pickled_module_gives_its_state(scratch):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    assert_holds(save(module, scratch), module.state_dict())


def test_a_tensor_alone_and_plain_values(scratch):
    assert_holds(save(torch.ones(2), scratch), {"": torch.ones(2)})
    assert open_tensors(save({"name": "cat", "difference": True}, scratch)).metadata == {
        "name": "cat",
        "difference": "True",
    }


@pytest.mark.parametrize("form", FORMATS)
def test_truncation_is_refused(scratch, form):
    whole = save({"a": torch.ones(300), "b": torch.ones(300)}, scratch, form).read_bytes()
    for length in range(9, len(whole), 61):
        scratch.write_bytes(whole[:length])
        with pytest.raises(ModelError, match=r"truncated|cut short"):
            open_tensors(scratch)


@settings(max_examples=400)
@given(st.sampled_from(FORMATS), damages)
def test_a_damaged_file_is_read_or_refused(scratch, form, damage):
    save({"state_dict": {"a": torch.ones(3, 2).T, "b": torch.nn.Parameter(torch.ones(2))}}, scratch, form)
    scratch.write_bytes(damage(scratch.read_bytes()))
    assert read_all(scratch) in ("read", "refused")


def test_other_zips_and_pickles_are_named(scratch):
    with zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr("model.safetensors", b"")
    with pytest.raises(ModelError, match="zip archive, not a model"):
        open_tensors(scratch)
    scratch.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ModelError, match="not one that torch saved"):
        open_tensors(scratch)


def test_a_tensor_that_would_fill_memory_is_refused(scratch):
    save({"a": torch.ones(1).expand(1 << 20, 1 << 20)}, scratch)
    with pytest.raises(ModelError, match="the limit is"):
        open_tensors(scratch).tensors["a"].floats()


def test_shared_containers_are_visited_once(scratch):
    nested = [torch.ones(1)]
    for _ in range(25):
        nested = [nested, nested, nested]
    assert len(open_tensors(save(nested, scratch)).tensors) == 1


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=12,
)


@given(plain_data, st.integers(1, 5))
def test_plain_data_is_read_as_pickle_reads_it(value, protocol):
    assert unpickle(io.BytesIO(pickle.dumps(value, protocol))) == value


def test_operations_are_limited(monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPERATIONS", 100)
    with pytest.raises(PickleError, match="more than 100 operations"):
        unpickle(io.BytesIO(pickle.dumps(list(range(200)))))


def test_a_huge_memo_index_or_length_costs_nothing():
    assert unpickle(io.BytesIO(b"\x80\x02Nr\xff\xff\xff\x7f.")) is None
    with pytest.raises(PickleError):
        unpickle(io.BytesIO(b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little")))
