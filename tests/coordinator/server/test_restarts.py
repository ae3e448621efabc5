"""The queue outlasts the server. Most servers here run in this process, to start quickly."""

import base64
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from PIL import Image

from sdnet import Control, Options, options_from_picture
from sdnet.families import load_model
from sdnet.options.expansion import expand
from sdnet.pictures import encode_picture
from sdnet.pictures.grid import labelled_grid
from sdnet.server.gallery import Gallery
from sdnet.server.schemas import Txt2Img
from sdnet_proto.storage import partial_beside
from support import small_models
from support.job_service import (
    ENDLESS,
    JOB,
    PHOTO,
    SMALL,
    are_equal,
    copy_queue,
    entry,
    finish,
    leave,
    only_stored_job,
    put_back,
    rows,
    said,
    seeds_in,
)
from support.models_folder import write_models
from support.pixels import psnr
from support.server import Server, install_queue_sample
from support.upscalers import write_upscaler
from support.workers import wait_until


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
def test_a_kill_while_a_picture_is_saved_neither_loses_nor_doubles_it(
    serving, tmp_path, monkeypatch, caplog, was_saved
):
    add = Gallery.add

    def add_and_copy(gallery, png, seed):
        copy_queue(tmp_path, "at the kill")
        return add(gallery, png, seed) if was_saved else ""

    with monkeypatch.context() as patch, serving() as service:
        patch.setattr(Gallery, "add", add_and_copy)
        service.submit_options(JOB).outcome.result(120)
    put_back(tmp_path, "at the kill")
    with serving() as service:
        assert len(finish(service)) == 1 and ("back in the queue" in caplog.text) != was_saved


def test_the_notice_of_a_restart_goes_with_the_last_of_its_jobs_and_cancel_all_starts_none(serving, tmp_path):
    first, second = leave(serving, ENDLESS, ENDLESS)
    with serving() as service:
        outcome = service.job(first).outcome
        service.dismiss(first)
        outcome.result(120)
        wait_until(lambda: service.job(second).job.state == "running")
        assert "back in the queue" in said(service)
        waiting = [service.submit_options(JOB) for _ in range(3)]
        service.cancel_all()
        assert not rows(tmp_path) and not finish(service)
        assert not any(each.job.placement for each in waiting)
        wait_until(lambda: not said(service))


def test_a_grid_of_the_page_has_the_pages_labels_also_after_a_restart(serving):
    job = replace(JOB, vary=("cfg-scale=3,5",))
    with serving() as service:
        blocker = service.submit_options(ENDLESS)
        wait_until(lambda: blocker.job.state == "running")
        service.submit_once(job, "before")
    blocker.stored.remove()
    with serving() as service:
        service.submit_once(job, "after")
        service.submit_request(lambda: job, "127.0.0.1", keep=True).outcome.result(120)
        drawn = finish(service)
    cells, grids = ([each for each in drawn if (each.width > 64) == is_grid] for is_grid in (False, True))
    cells = sorted(cells, key=lambda cell: options_from_picture(cell.filename).cfg_scale)[::3]
    for name, count in [("Guidance", 2), ("cfg-scale", 1)]:
        expected = labelled_grid(cells, [[f"{name}: 3", f"{name}: 5"]])
        assert sum(are_equal(grid, expected) for grid in grids) == count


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
def test_a_queue_of_an_earlier_format_draws_the_same_pictures(serving, tmp_path, caplog, name, jobs, pictures):
    """Its server was killed halfway through a batch. finished/ is what it drew from the same jobs when left alone."""
    sample = install_queue_sample(name, tmp_path).sample
    with serving() as service:
        back = f"The server was restarted, and {jobs} unfinished jobs are back in the queue."
        others = [notice.text for notice in service.notices() if notice.text != back]
        assert back in caplog.messages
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
