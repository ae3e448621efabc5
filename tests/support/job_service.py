"""Jobs and helpers for the tests that run the server's queue in their own process."""

import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from PIL import Image

from sdnet import Options
from sdnet.server.job_store import JobStore
from support.workers import wait_until

SMALL = {"prompt": "a red house", "width": 64, "height": 64, "steps": 2, "seed": 1}
JOB = Options(model="demo", type="f32", **SMALL)
ENDLESS = replace(JOB, prompt="for ever", steps=1000, batch_count=60)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8)).resize((64, 64))


def leave(serving, *jobs, **where):
    """Stop a server while these wait. Gives their ids."""
    with serving(**where) as service:
        blocker = service.submit_options(ENDLESS)
        wait_until(lambda: blocker.job.state == "running")
        ids = [service.submit_options(job).id for job in jobs]
    blocker.stored.remove()
    return ids


def rows(folder, query="SELECT id FROM jobs ORDER BY id", *parameters):
    """Run a statement on the database of the queue in `folder`."""
    with closing(sqlite3.connect(folder / "queue/v3/jobs.sqlite")) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def entry(folder, id):
    [(text,)] = rows(folder, "SELECT entry FROM jobs WHERE id = ?", id)
    return json.loads(text)


@contextmanager
def only_stored_job(folder):
    with closing(JobStore(folder / "queue", folder / "gallery", 7860)) as store:
        [job] = store.jobs()
        yield job


def copy_queue(folder, name):
    """Save what a kill at this moment would leave."""
    with (
        closing(sqlite3.connect(folder / "queue/v3/jobs.sqlite")) as source,
        closing(sqlite3.connect(folder / name)) as copy,
    ):
        source.backup(copy)


def put_back(folder, name):
    shutil.copy(folder / name, folder / "queue/v3/jobs.sqlite")


def finish(service):
    """Gives the gallery's pictures, oldest first."""
    wait_until(lambda: not service.jobs(), 120)
    return [Image.open(service.gallery.folder / name) for name in reversed(service.gallery.names())]


def said(service):
    return " ".join(notice.text for notice in service.notices())


def seeds_in(gallery):
    return sorted(int(path.stem.rpartition("-")[2]) for path in gallery.glob("[0-9]*.png"))


def are_equal(a, b):
    return np.array_equal(np.asarray(a), np.asarray(b))
