"""Graphs whose results are plain to work out, for tests of what carries them."""

import hashlib

import numpy as np

from sdnet.context import Events
from sdnet_proto.errors import DeviceError, Flag
from sdnet_proto.graph import Builder
from sdnet_proto.reports import LoadOptions
from sdnet_proto.weights import FileSpan, from_array, stored

F32 = LoadOptions("f32")
SHAPE = (1, 4, 4, 8)
X = np.random.default_rng(0).standard_normal(SHAPE, np.float32)

NO_DEVICE = DeviceError("no card suits ", Flag("type"), remedy="plug one in", usage="try `sdnet doctor`")


def no_device(device, threads):
    """A back end that never opens."""
    raise NO_DEVICE


def affine(factor, offset=0.0, times=1):
    b = Builder("unet")
    value = b.input("x", SHAPE)
    for _ in range(times):
        value = b.affine(value, factor, offset)
    return b.finish(y=value)


def sum_of_lifetimes(shape=SHAPE):
    """y = x + job + late."""
    b = Builder("unet")
    return b.finish(y=b.input("x", shape) + b.input("job", shape, "job") + b.input("late", shape, "late"))


def projection(seed, rows=8, path=None):
    """A linear layer cut from a stored matrix of `rows` by 8, and its result for X. `path` gets the matrix."""
    matrix = np.random.default_rng(seed).standard_normal((rows, 8), np.float32)
    weight = from_array(matrix)
    if path:
        path.write_bytes(b"header" + matrix.tobytes())
        digest = hashlib.sha256(matrix.tobytes()).hexdigest()
        weight = stored(digest, "f32", matrix.shape, FileSpan(path, 6, matrix.nbytes))
    b = Builder("unet")
    return b.finish(y=b.linear(b.input("x", SHAPE), weight.rows(rows - 8, rows))), X @ matrix[-8:].T


def assert_close(outputs, expected):
    np.testing.assert_allclose(outputs["y"], expected, rtol=1e-4, atol=1e-4)


class Recorder(Events):
    def __init__(self):
        self.stages, self.decisions, self.warnings = [], [], []

    def progress(self, worker, stage, done, total):
        self.stages.append((stage, done, total))

    def decision(self, worker, text, warning=False):
        (self.warnings if warning else self.decisions).append(text)
