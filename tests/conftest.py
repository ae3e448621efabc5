"""Keeps every test on loopback and away from the user's own state."""

import math
import os
import signal
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["SDNET_INTERFACE"] = "127.0.0.1"
os.environ.pop("SDNET_KEY", None)
# No command leaves its worker behind. The tests of warm workers ask for them with --keep-warm.
os.environ["SDNET_KEEP_WARM"] = "0"
# Timing kernels is slow and makes the choice vary from run to run. The tests of probing ask for it themselves.
os.environ["SDNET_PROBE_SECONDS"] = "0"
# Tests run side by side, and OpenMP's idle threads would spin on the cores that the others need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A shell starts its background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Hypothesis also draws the literals of imported source, so its examples would depend on the tests that ran before.

    It has no setting for that. Every process collects the same tests, so the literals are fixed at that point.
    """
    literals = providers._get_local_constants()
    providers._get_local_constants = lambda: literals


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """One home for the whole run, so that kernels are compiled once. Tests that store a key make their own."""
    home = tmp_path_factory.mktemp("home")
    os.environ["SDNET_HOME"] = str(home)
    os.environ["STARTED_BY_PYTEST"] = str(os.getpid())
    yield home
    left = _warm_workers()
    for process in left:
        with suppress(psutil.Error):
            process.terminate()
    assert not left, "a test left a warm worker behind"


def _warm_workers():
    """Those that this process's tests have started, in whatever home. Only a warm worker leaves its folder for /."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_warm = "sdnet_worker.local" in process.cmdline() and process.cwd() == "/"
            if is_warm and process.environ().get("STARTED_BY_PYTEST") == str(os.getpid()):
                found.append(process)
    return found


@pytest.fixture(scope="module", autouse=True)
def no_remembered_workers(shared_home):
    """Other modules' workers may still be running under the same key, and a saved address would bring them in."""
    for name in ("workers.json", "timings.json"):
        (shared_home / name).unlink(missing_ok=True)


@pytest.fixture
def no_overtaking(monkeypatch):
    """For tests of who drew what. On a busy machine one worker may stall, and the other then repeats its task."""
    monkeypatch.setattr("sdnet.scheduler.timetable.OVERTAKE_SECONDS", math.inf)
