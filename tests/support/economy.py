"""A pytest plugin that keeps the suite's use of the processor down. pyproject.toml loads it before anything else."""

import gc
import os

import pytest

# numpy's idle threads would spin after each import and each product, in hundreds of processes.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# In alphabetical order these would still be running when the other processes had nothing left to do.
LONG_FILES = {"test_transformers.py", "test_ray.py", "test_tab_link.py"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Looking for garbage among torch's, diffusers' and transformers' modules would take a third of their import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The long files come first in their folders."""
    folders = list(dict.fromkeys(item.path.parent for item in items))
    items.sort(key=lambda item: (folders.index(item.path.parent), item.path.name not in LONG_FILES))
