"""A full disk loses no job and no picture."""

import errno
import os
import sqlite3
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from sdnet.server.schemas import Txt2Img
from support.job_service import JOB, SMALL, finish, leave, rows, said, seeds_in
from support.workers import wait_until


@pytest.fixture
def full(monkeypatch):
    """The folders in this set are on a full disk."""
    folders, replace_file = set(), os.replace

    def replace_unless_full(source, target):
        if folders & set(Path(target).parents):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace_file(source, target)

    class Connection(sqlite3.Connection):
        def __init__(self, path, *arguments, **options):
            super().__init__(path, *arguments, **options)
            self.path = Path(path)

        def __exit__(self, *failure):
            """A transaction needs room for its journal."""
            if self.in_transaction and folders & set(self.path.parents):
                self.rollback()
                raise sqlite3.OperationalError("database or disk is full")
            return super().__exit__(*failure)

    monkeypatch.setattr(os, "replace", replace_unless_full)
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Connection))
    monkeypatch.setattr("sdnet.server.upkeep.RETRY_SECONDS", 0.05)
    return folders


def block(service, count):
    """Queue these jobs once a first has found that the gallery cannot be written."""
    service.submit_options(replace(JOB, batch_count=2, seed=100)).outcome.result(120)
    return [service.submit_options(replace(JOB, seed=seed)) for seed in range(count)]


@pytest.mark.parametrize("folders", [["gallery"], ["gallery", "queue"]], ids="+".join)
def test_a_full_disk_loses_nothing_and_work_goes_on_when_there_is_room(serving, tmp_path, full, folders):
    with serving() as service:
        full.update(tmp_path / name for name in folders)
        waiting = block(service, 3)
        called = service.submit(Txt2Img(**SMALL | {"seed": 200}, save_images=True), "127.0.0.1")
        assert (
            len(called.outcome.result(120).pictures) == 1
            and "gallery cannot be written" in service.warnings_of(called)[-1]
        )
        assert [(each.job.state, each.job.held) for each in waiting] == [("queued", True)] * 3
        assert "Pictures cannot be saved" in said(service) and "No space left on device" in said(service)
        assert ("a restart would lose them" in said(service)) == ("queue" in folders)

        full.discard(tmp_path / "queue")
        wait_until(lambda: len(rows(tmp_path)) == 3 and "restart" not in said(service))
        wait_until(lambda: len(list(tmp_path.glob("queue/*/*.png"))) == 3)
        full.clear()
        finish(service)
        wait_until(lambda: not service.notices())
    assert seeds_in(tmp_path / "gallery") == [0, 1, 2, 100, 101, 200] and not service.failures()
    assert not rows(tmp_path) and {path.suffix for path in tmp_path.glob("queue/*/*")} <= {".lock", ".sqlite"}


def test_pictures_that_wait_for_the_gallery_outlast_a_restart_on_another_port(serving, tmp_path, full):
    with serving() as service:
        full.add(tmp_path / "gallery")
        block(service, 1)
    with serving(port=1) as service:
        assert service.jobs()[0].job.held and "Pictures cannot be saved" in said(service)
        full.clear()
        finish(service)
    assert seeds_in(tmp_path / "gallery") == [0, 100, 101]


def test_a_stop_while_every_disk_is_full_leaves_the_job_stored(serving, tmp_path, full, monkeypatch):
    [id] = leave(serving, JOB)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    full.update([tmp_path / "gallery", tmp_path / "queue"])
    with serving() as service:
        assert not finish(service)
    assert rows(tmp_path) == [(id,)] and len(list(tmp_path.glob("sdnet-*/*.png"))) == 1
    full.clear()
    with serving() as service:
        assert len(finish(service)) == 1
