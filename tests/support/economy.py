"""A pytest plugin that keeps the suite's use of the processor down. pyproject.toml loads it before anything else."""

import gc
import os
from pathlib import Path

import pytest

# numpy's idle threads would spin after each import and each product, in hundreds of processes.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# These files run at the start of another folder, or of their own.
STARTS_WITH = {
    # They mostly wait, in namespaces of their own. Beside neighbours that also wait, they would leave a core idle.
    "coordinator/cluster/test_partitions.py": "kernels/engine",
    "coordinator/remote/test_networks.py": "system",
    # They would still be running when the other processes had nothing left to do.
    "system/test_ray.py": "system",
    "system/test_transformers.py": "system",
    "worker/test_tab_link.py": "worker",
}
TESTS = Path(__file__).parents[1]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Looking for garbage among torch's, diffusers' and transformers' modules would take a third of their import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(700, 10, 1000)  # Full collections would walk all the cached models again and again.
        gc.enable()


def pytest_collection_modifyitems(items):
    starts_with = {TESTS / file: TESTS / folder for file, folder in STARTS_WITH.items()}

    def folder_of(item):
        return starts_with.get(item.path, item.path.parent)

    staying_first = sorted(items, key=lambda item: item.path in starts_with)
    folders = list(dict.fromkeys(map(folder_of, staying_first)))
    items.sort(key=lambda item: (folders.index(folder_of(item)), item.path not in starts_with))
