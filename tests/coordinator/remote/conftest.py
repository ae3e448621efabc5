import pytest

from support.workers import KEY


@pytest.fixture
def member(monkeypatch, shared_home):
    """This machine has the cluster's key, and has met no worker yet."""
    monkeypatch.setenv("SDNET_KEY", KEY)
    yield
    (shared_home / "workers.json").unlink(missing_ok=True)
