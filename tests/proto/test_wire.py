import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet_proto import reports, wire
from sdnet_proto.errors import Cancelled, DeviceError, DoesNotFit, Flag, GraphError, Problem, SdnetError
from sdnet_proto.failures import CacheFull, ProtocolError, WorkerBusy, from_failure, portable, to_failure
from sdnet_proto.framing import Assembler, framed
from sdnet_proto.wire import FRAME_BYTES, messages

ROOT = Path(__file__).resolve().parents[2]


def test_the_shipped_descriptor_is_that_of_the_proto_file(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/build_descriptor.py", tmp_path / "built"], check=True)
    shipped = Path(wire.__file__).with_name("sdnet.binpb")
    assert (tmp_path / "built").read_bytes() == shipped.read_bytes(), "run tools/build_descriptor.py"


@pytest.mark.full_size
@pytest.mark.timeout(900)
def test_a_worker_runs_on_the_lowest_supported_libraries(tmp_path):
    lowest = ["protobuf==5.29.*", "grpcio==1.83.*", "zeroconf==0.132.*", "cryptography==42.*", "psutil==5.9.*"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, *lowest], check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    versions = "import grpc, google.protobuf as p; assert (grpc.__version__[:4], p.__version__[:4]) == ('1.83', '5.29')"
    subprocess.run([sys.executable, "-c", versions], env=env, check=True)
    tests = ["tests/proto/test_encoding.py", "tests/worker", "tests/coordinator/remote"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=env, cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["DeviceInfo", "LoadReport", "MemoryReport", "Speed", "OpTiming"])
def test_reports_cross_the_wire_whole(name):
    kind = getattr(reports, name)
    samples = {"str": "text", "int": 7, "float": 0.1, "bool": True, "tuple[str, ...]": ("a", "b")}
    report = kind(**{field.name: samples[field.type] for field in dataclasses.fields(kind)})
    assert wire.unpack(kind, getattr(messages, name).FromString(wire.pack(report).SerializeToString())) == report


@pytest.mark.parametrize("kind", [SdnetError, Cancelled, DeviceError, GraphError, WorkerBusy, CacheFull])
def test_errors_keep_their_class_and_name_the_worker(kind):
    error = from_failure(to_failure(kind("why\x1b[2J")), "phone")
    assert (type(error), str(error)) == (kind, "phone: why [2J")


def test_errors_keep_their_cause_field_and_advice():
    class OfTheKernels(DeviceError):
        pass

    error = OfTheKernels("no kernel suits ", Flag("type"), remedy="choose another\x1b", usage="try --type f32")
    assert pickle.loads(pickle.dumps(portable(error))).problem == error.problem
    arrived = from_failure(messages.Failure.FromString(to_failure(error).SerializeToString()), "phone")
    cause = ("phone: ", "no kernel suits ", Flag("type"))
    assert (type(arrived), arrived.worker) == (DeviceError, "phone")
    assert arrived.problem == Problem(cause, "type", "choose another ", "try --type f32")


def test_does_not_fit_keeps_its_figures():
    error = from_failure(to_failure(DoesNotFit("the vae", 5 << 30, 1 << 30)), "phone")
    assert (type(error), error.what, error.needed, error.available) == (DoesNotFit, "the vae", 5 << 30, 1 << 30)


def test_a_mismatch_names_the_side_to_upgrade():
    assert wire.version_problem("phone", 3, 3) is None
    assert wire.version_problem("phone", 2, 3).endswith("upgrade sdnet on that worker")
    assert "upgrade sdnet on the coordinator" in wire.version_problem("phone", 4, 3)


@given(st.lists(st.tuples(st.sampled_from([1, 7, 1 << 18, (1 << 18) + 1, 700_001]), st.booleans()), max_size=4))
def test_tensors_survive_framing(sizes):
    rng = np.random.default_rng(0)
    tensors = {
        f"t{i}": rng.random((size, 2), np.float32).astype(np.float16 if half else np.float64)[:, 0].reshape(1, 1, 1, -1)
        for i, (size, half) in enumerate(sizes)
    }
    assembler = Assembler({name: tensor.shape for name, tensor in tensors.items()})
    for message in framed(messages.Request, tensors):
        assert message.ByteSize() < FRAME_BYTES + 200
        assembler.add(message.frames)
    assert assembler.complete
    for name, tensor in tensors.items():
        assert assembler.tensors[name].dtype == (np.float16 if tensor.dtype == np.float16 else np.float32)
        np.testing.assert_array_equal(assembler.tensors[name], tensor)


def test_pixels_stay_bytes():
    pixels = np.random.default_rng(0).integers(0, 256, (1, 700, 701, 3), np.uint8)
    assembler = Assembler({"y": pixels.shape})
    for message in framed(messages.Reply, {"y": pixels}):
        assembler.add(message.frames)
    np.testing.assert_array_equal(assembler.tensors["y"], pixels, strict=True)


@pytest.mark.parametrize(
    "frames",
    [
        [{"name": "other", "data": b"1234"}],
        [{"name": "x", "data": b""}],
        [{"name": "x", "data": bytes(9)}],
        [{"name": "x", "data": bytes(4), "offset": 4}],
        [{"name": "x", "data": bytes(2)}, {"name": "x", "data": bytes(2), "offset": 2, "type": "F16"}],
        [{"name": "x", "data": bytes(8), "type": 9}],
        [{"name": "x", "data": bytes(8)}, {"name": "x", "data": bytes(8)}],
    ],
)
def test_frames_that_make_no_tensor_are_refused(frames):
    with pytest.raises(ProtocolError):
        Assembler({"x": (1, 1, 1, 2)}).add(messages.Request(frames=frames).frames)
