import pytest

from sdnet import Pipeline
from support.workers import KEY


@pytest.fixture(scope="module", autouse=True)
def key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_KEY", KEY)
        yield


@pytest.fixture(scope="module")
def pipeline(workers):
    with Pipeline([worker.address for worker in workers.values()], discover=False) as pipeline:
        yield pipeline
