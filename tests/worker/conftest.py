import pytest

from support.faulty_device import FAULTY
from support.workers import Worker


@pytest.fixture(scope="session")
def worker():
    with Worker(name="phone", args=["--cache-size", "40M", "--max-memory", "256M"], settings=FAULTY) as worker:
        yield worker


@pytest.fixture
def client(worker):
    with worker.connect() as client:
        yield client
