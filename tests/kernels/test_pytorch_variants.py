"""Every variant of the torch back ends against the oracle. The CUDA cases need a card."""

import copy

import pytest

from sdnet_kernels.backend import Precision
from sdnet_kernels.devices import list_devices, open_backend
from support import kernel_cases

PRECISIONS = [Precision(*names.split()) for names in ("f32 f32", "f32 f16", "f32 bf16", "f16 f16", "bf16 bf16")]


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def backend(request):
    if not list_devices([request.param]):
        pytest.skip(f"no {request.param} device")
    return open_backend(request.param, threads=1)


@pytest.fixture(params=PRECISIONS, ids=lambda precision: f"{precision.activations}-{precision.weights}")
def precision(request, backend):
    if request.param.activations not in backend.device.dtypes:
        pytest.skip(f"{backend.device.name} does not compute in {request.param.activations}")
    return request.param


def with_blocks_of(variant, nbytes):
    variant = copy.copy(variant)
    variant.block_bytes = nbytes
    return variant


@pytest.mark.parametrize("name", kernel_cases.cases(PRECISIONS[0]))
def test_every_variant_matches_torch_whole_and_in_small_blocks(backend, precision, name):
    task = kernel_cases.cases(precision)[name]
    variants = backend.variants(task)
    assert variants
    for variant in variants:
        kernel_cases.check(backend, task, variant)
        if variant.block_bytes:
            kernel_cases.check(backend, task, with_blocks_of(variant, 3000), pieces=3)
