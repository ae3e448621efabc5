"""A pytest plugin that keeps the suite's use of the processor down. pyproject.toml loads it before anything else."""

import gc
import os

import pytest

# numpy's idle threads would spin after each import and each product, in hundreds of processes.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Looking for garbage among torch's, diffusers' and transformers' modules would take a third of their import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def survivors_frozen():
    """What outlives a file of tests is mostly imports and caches, which later collections need not walk through."""
    yield
    gc.collect()
    gc.freeze()
