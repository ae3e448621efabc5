"""The queue outlasts the server. All servers here share one worker, and most run in this process, to start quickly."""

import base64
import errno
import json
import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdnet import Control, Options, options_from_picture
from sdnet.families import load_model
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options.expansion import expand
from sdnet.pictures import encode_picture
from sdnet.server.gallery import Gallery
from sdnet.server.job_store import JobStore
from sdnet.server.page_jobs import JobReader, PageJob
from sdnet.server.schemas import Txt2Img
from sdnet.server.service import JobService
from sdnet.server.settings import Settings
from sdnet_proto.errors import SdnetError
from sdnet_proto.storage import partial_beside
from support import small_models
from support.models_folder import write_models
from support.pixels import psnr
from support.server import Server, install_queue_sample
from support.upscalers import write_upscaler
from support.workers import Worker, pipeline_on, wait_until

SMALL = {"prompt": "a red house", "width": 64, "height": 64, "steps": 2, "seed": 1}
JOB = Options(model="demo", type="f32", **SMALL)
ENDLESS = replace(JOB, prompt="for ever", steps=1000, batch_count=60)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8)).resize((64, 64))


@pytest.fixture(scope="module")
def worker():
    with Worker("cpu", "ann", args=["-t", 1]) as running:
        yield running


@pytest.fixture(scope="module")
def pipeline(worker):
    with pipeline_on(worker) as pipeline:
        yield pipeline


@pytest.fixture
def serving(pipeline, tmp_path):
    @contextmanager
    def start(port=7860, gallery=tmp_path / "gallery", queue_size=16):
        settings = Settings(Options(model="demo", type="f32"), ModelsFolder(None))
        with (
            closing(JobStore(tmp_path / "queue", gallery, port)) as store,
            closing(JobService(pipeline, settings, Gallery(gallery), store, queue_size=queue_size)) as service,
        ):
            service.restore()
            yield service

    return start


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
    return [Image.open(service.gallery.path(name)) for name in reversed(service.gallery.names())]


def said(service):
    return " ".join(notice.text for notice in service.notices())


def seeds_in(gallery):
    return sorted(int(path.stem.rpartition("-")[2]) for path in gallery.glob("[0-9]*.png"))


def are_equal(a, b):
    return np.array_equal(np.asarray(a), np.asarray(b))


def test_jobs_outlast_a_kill_and_a_clean_stop(worker, pipeline, tmp_path):
    gallery = tmp_path / "gallery"

    def start():
        return Server("--type", "f32", workers=[worker], gallery=gallery)

    def queue(server):
        return [(job["id"], job["restored"]) for job in server.state()["jobs"]]

    with ThreadPoolExecutor(1) as pool, start() as server:
        batch = server.post("/page/txt2img", SMALL | {"seed": 100, "n_iter": 60, "steps": 100}).json()["id"]
        start_picture = {"init_images": [base64.b64encode(encode_picture(PHOTO)).decode()], "denoising_strength": 0.5}
        waiting = server.post("/page/img2img", SMALL | start_picture).json()["id"]
        cut_off = pool.submit(server.post, "/sdapi/v1/txt2img", SMALL | {"prompt": "unheard"})
        wait_until(lambda: len(queue(server)) == 3 and seeds_in(gallery), 120)
        server.kill()
    assert cut_off.exception()
    before = {path: path.read_bytes() for path in gallery.glob("[0-9]*.png")}

    with start() as server:
        assert queue(server) == [(batch, True), (waiting, True)]
        back, dropped = (notice["text"] for notice in server.state()["notices"])
        assert "2 unfinished jobs are back" in back and '"unheard" from 127.0.0.1' in dropped
        job = server.state()["jobs"][0]
        assert (job["pictures"], job["steps"]) == (60, 100 * (60 - len(before)))
        wait_until(lambda: len(seeds_in(gallery)) > len(before), 120)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)

    with start() as server:
        assert queue(server) == [(batch, True), (waiting, True)]
        server.session.delete(f"{server.url}/page/jobs/{batch}")
        wait_until(lambda: not queue(server), 120)
    first, *others = seeds_in(gallery)
    assert first == 1 and others == list(range(100, 100 + len(others))) and len(others) > len(before)
    assert all(path.read_bytes() == data for path, data in before.items())
    expected = pipeline.generate(replace(JOB, init_img=PHOTO, strength=0.5)).image
    assert are_equal(Image.open(next(gallery.glob("*-1.png"))), expected)


def test_every_kind_of_job_comes_back_as_it_was(serving, pipeline, tmp_path, monkeypatch):
    mask = Image.new("L", PHOTO.size)
    mask.paste(255, (8, 8, 40, 40))
    monkeypatch.chdir(tmp_path)
    jobs = [
        replace(JOB, init_img=encode_picture(PHOTO), mask=mask, only_masked=True, mask_fill="noise:5"),
        replace(JOB, controls=(Control("demo", PHOTO, 0.8, canny=True),), prompt="a {red|blue} house \ud83d é"),
        Options(mode="upscale", init_img=PHOTO, upscale_model=write_upscaler("x2.safetensors", scale=2), type="f32"),
        Options(mode="upscale", init_img=PHOTO, upscale_model="Lanczos"),
    ]
    expected = [pipeline.generate(job).image for job in jobs]
    leave(serving, *jobs)
    monkeypatch.chdir(tmp_path / "queue")
    with serving(queue_size=1) as service:
        drawn = finish(service)
    assert len(drawn) == 4 and all(any(are_equal(each, wanted) for each in drawn) for wanted in expected)
    assert not rows(tmp_path) and not rows(tmp_path, "SELECT job FROM inputs")


@pytest.mark.parametrize(
    "job",
    [
        replace(JOB, batch_count=3, seed=-1, prompt="a {red|blue|green} house"),
        replace(JOB, batch_count=3, subseed=-1, subseed_strength=0.5),
        replace(JOB, vary=("seed=1-3",)),
    ],
    ids=["random seed", "variations", "grid"],
)
def test_a_job_goes_on_after_the_pictures_that_it_saved(serving, pipeline, tmp_path, job):
    leave(serving, job)
    with only_stored_job(tmp_path) as stored:
        whole = pipeline.generate(stored.options())
        stored.update(kept=[0])
    with serving() as service:
        drawn = finish(service)
    expected = [*whole.pictures[1:], *filter(None, [whole.grid])]
    assert len(drawn) == len(expected) and all(map(are_equal, drawn, (each.image for each in expected)))


@pytest.mark.parametrize("was_saved", [False, True])
def test_a_kill_while_a_picture_is_saved_neither_loses_nor_doubles_it(serving, tmp_path, monkeypatch, was_saved):
    add = Gallery.add

    def add_and_copy(gallery, png, seed):
        copy_queue(tmp_path, "at the kill")
        return add(gallery, png, seed) if was_saved else ""

    with monkeypatch.context() as patch, serving() as service:
        patch.setattr(Gallery, "add", add_and_copy)
        service.submit_options(JOB).outcome.result(120)
    put_back(tmp_path, "at the kill")
    with serving() as service:
        assert len(finish(service)) == 1 and ("back in the queue" in said(service)) != was_saved


def test_damaged_jobs_and_newer_queues_are_reported_and_left_alone(serving, tmp_path):
    *bad, good = leave(serving, *[JOB] * 5)
    texts = ["", '{"id": ', "[]", json.dumps(entry(tmp_path, good))]
    for id, text in zip(bad, texts, strict=True):
        rows(tmp_path, "UPDATE jobs SET entry = ? WHERE id = ?", text, id)
    newer = tmp_path / "queue/v4/jobs.sqlite"
    newer.parent.mkdir()
    newer.write_text("newer")
    with serving() as service:
        assert len(finish(service)) == 1
        assert all(f"Job {id} from before the restart is damaged" in said(service) for id in bad)
        assert f"A newer sdnet has stored its queue in {newer.parent}" in said(service)
        for notice in service.notices():
            service.dismiss(notice.id)
    assert rows(tmp_path, "SELECT entry FROM jobs ORDER BY id") == [(text,) for text in texts]
    assert newer.read_text() == "newer"


@pytest.mark.parametrize("spoilt", [slice(0, 100), slice(8192, None)], ids=["header", "pages"])
def test_a_damaged_database_is_set_aside_and_a_new_one_is_begun(serving, tmp_path, spoilt):
    leave(serving, JOB)
    database = tmp_path / "queue/v3/jobs.sqlite"
    data = bytearray(database.read_bytes())
    data[spoilt] = b"?" * len(data[spoilt])
    database.write_bytes(data)
    with serving() as service:
        [aside] = tmp_path.glob("queue/v3/damaged-*")
        assert aside.read_bytes() == data and f"moved to {aside}" in said(service)
        queued = service.submit_options(ENDLESS)
    assert rows(tmp_path) == [(queued.id,)]


def test_a_job_whose_files_are_gone_is_kept_until_it_is_dismissed(serving, tmp_path):
    network = write_upscaler(tmp_path / "x2.safetensors", scale=2)
    _, pictureless = leave(serving, replace(JOB, upscale_model=network), replace(JOB, init_img=PHOTO))
    network.unlink()
    rows(tmp_path, "DELETE FROM inputs")
    with serving() as service:
        model, picture = service.notices()
        assert "x2.safetensors" in model.text and "input pictures is missing" in picture.text
        service.dismiss(picture.id)
    write_upscaler(network, scale=2)
    with serving() as service:
        assert [each.size for each in finish(service)] == [(128, 128)] and (pictureless,) not in rows(tmp_path)


def test_a_job_that_the_server_dies_of_runs_alone_and_is_then_set_aside(serving, tmp_path):
    [deadly] = leave(serving, ENDLESS)

    def is_marked(service):
        return service.jobs()[0].job.step and entry(tmp_path, deadly)["drawing"]

    for crashes in range(3):
        with serving() as service:
            wait_until(lambda: is_marked(service), 120)
            assert service.jobs()[0].job.alone == (crashes == 2)
            if not crashes:
                service.submit_options(JOB)
            wait_until(lambda: not service.jobs()[1].stored.entry.drawing)
            copy_queue(tmp_path, "at the crash")
        assert not entry(tmp_path, deadly)["drawing"]  # a clean stop is not held against it
        put_back(tmp_path, "at the crash")
    with serving() as service:
        assert len(finish(service)) == 1
        assert 'died 3 times while it drew "for ever"' in said(service) and (deadly,) in rows(tmp_path)
        service.dismiss(service.notices()[0].id)
    assert not rows(tmp_path)


def test_two_servers_on_one_folder_draw_each_job_once(serving, tmp_path):
    with serving(port=1) as first:
        first.submit_options(ENDLESS)
        for port in (1, 2):  # the same number on another address, and another port
            with serving(port=port) as second:
                assert not second.jobs() and not second.notices()
    with serving(port=2) as known, serving(port=3, gallery=tmp_path / "other") as stranger:
        assert not known.jobs() and "this gallery and --port 1" in said(known)
        assert not stranger.jobs() and not stranger.notices()
    with serving(port=4) as heir, serving(port=1) as first:
        assert len(heir.jobs()) == 1 and not first.jobs()


def test_a_request_with_save_images_is_finished_into_the_gallery(serving):
    with serving() as service:
        blocker = service.submit_options(ENDLESS, "once")
        service.submit(Txt2Img(**SMALL, save_images=True), "127.0.0.1")
    with serving() as service:
        assert service.submit_once(ENDLESS, "once") == blocker.id  # as the page repeats an unanswered request
        service.dismiss(blocker.id)
        assert len(finish(service)) == 1


def test_a_queue_that_cannot_be_stored_is_told_and_still_drawn(serving, tmp_path):
    (tmp_path / "queue").touch()
    with serving() as service:
        blocker = service.submit_options(ENDLESS)
        service.submit_options(JOB)
        wait_until(lambda: "a restart would lose them" in said(service))
        service.dismiss(blocker.id)
        assert len(finish(service)) == 1


@pytest.mark.parametrize(("name", "jobs", "pictures"), [("f0e39ad-queue", 4, 9), ("queue-v2", 3, 5)])
def test_a_queue_of_an_earlier_format_draws_the_same_pictures(serving, tmp_path, name, jobs, pictures):
    """Its server was killed halfway through a batch. finished/ is what it drew from the same jobs when left alone."""
    sample = install_queue_sample(name, tmp_path).sample
    with serving() as service:
        back, *others = (notice.text for notice in service.notices())
        assert back == f"The server was restarted, and {jobs} unfinished jobs are back in the queue."
        assert ['"unheard" from 127.0.0.1' in text for text in others] == ([True] if name == "queue-v2" else [])
        drawn = finish(service)
    expected = [Image.open(path) for path in (sample / "finished").iterdir()]
    assert len(drawn) == len(expected) == pictures
    for wanted in expected:
        assert any(each.size == wanted.size and psnr(each, wanted) > 45 for each in drawn), wanted.filename


def test_a_job_keeps_its_wildcard_picks_when_the_lists_are_edited(serving, tmp_path):
    (lists := tmp_path / "lists").mkdir()
    (lists / "colour.txt").write_text("red\ngreen\nblue\n\\{grey|black}\n")
    job = replace(JOB, prompt="a __colour__ house", negative_prompt="__colour__", batch_count=4, wildcards_dir=lists)
    expected = [(cell.options.prompt, cell.options.negative_prompt) for cell in expand(job).cells]
    leave(serving, job)
    with only_stored_job(tmp_path) as stored:
        stored.update(kept=[0])
    shutil.rmtree(lists)
    with serving() as service:
        drawn = [options_from_picture(each.filename) for each in finish(service)]
    assert len(set(expected)) > 2
    assert [(each.prompt, each.negative_prompt) for each in drawn] == expected[1:]


def test_a_job_keeps_its_files_over_a_restart_or_waits_for_them(serving, pipeline, tmp_path):
    models, demo = write_models(tmp_path / "models"), load_model("demo")
    job = replace(JOB, prompt="a house in fog <lora:ink:0.5>", models_dir=models)
    expected, lora = pipeline.generate(job).image, models / "Lora/ink.safetensors"
    leave(serving, job)
    earlier = lora.read_bytes()
    small_models.write_lora(lora, demo, seed=5)
    small_models.write_embedding(models / "embeddings/house.safetensors", demo, seed=5)
    with serving() as service:
        assert not finish(service) and "ink.safetensors holds other weights" in said(service)
    lora.write_bytes(earlier)
    with serving() as service:
        assert are_equal(*finish(service), expected)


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


def test_a_start_clears_what_a_kill_left_half_written(serving, tmp_path, monkeypatch):
    monkeypatch.setattr("sdnet.server.upkeep.WRITE_SECONDS", 0.05)
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    folders = (tmp_path / "queue/v3", tmp_path / "gallery", tmp_path / "uploads/v1", tmp_path / "uploads/v2")
    partials = [partial_beside(each / "a.png") for each in folders]
    for path in partials:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with serving():
        wait_until(lambda: not any(path.exists() for path in partials))


def test_a_request_lists_a_folder_once_and_too_large_a_grid_lists_none(serving, tmp_path, monkeypatch):
    (tmp_path / "Lora").mkdir()
    for number in range(100):
        (tmp_path / f"Lora/f{number}.safetensors").touch()
    names, listed, listing = [f"f{number}" for number in range(100)], [], ModelsFolder.listing
    with serving() as service:
        service.settings.library = ModelsFolder(tmp_path)
        monkeypatch.setattr(ModelsFolder, "listing", lambda self, kind: listed.append(kind) or listing(self, kind))
        model = {"override_settings": {"sd_model_checkpoint": "demo"}}
        for axis in (",".join(names), "|".join(names), ",".join(["f1"] * 100)):
            with pytest.raises(SdnetError, match="100"):
                service.submit(Txt2Img(vary=[f"lora={axis}"], **model), "127.0.0.1")
            with pytest.raises(SdnetError, match="100"):
                JobReader(service.settings, service.uploads).options(PageJob(vary=[f"lora={axis}"], model="demo"))
        assert not listed

        for request in ({"vary": ["lora=" + ",".join(names[:60])]}, {"lora": [{"path": each} for each in names[:30]]}):
            with pytest.raises(SdnetError, match=r"f0\.safetensors"):
                service.submit(Txt2Img(**request), "127.0.0.1")
        reader = JobReader(service.settings, service.uploads)
        for name in names:
            reader.options(PageJob(lora=[{"name": name}]))
        assert listed.count("LoRA") == 3
