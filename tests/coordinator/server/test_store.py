"""What the server keeps on disk, with nothing drawn: the queue, its migration, the gallery and leftovers."""

import json
import os
import random
import shutil
import stat
import subprocess
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given

from sdnet import Options
from sdnet.lookup.files import with_absolute_paths
from sdnet.options import NamedPicture
from sdnet.server import gallery as gallery_module
from sdnet.server.gallery import Gallery
from sdnet.server.job_store import JobStore
from sdnet.server.messages import Redactor
from sdnet_proto.storage import clear_partials, locked, partial_beside
from support.any_options import any_options
from support.server import install_queue_sample


def opened(folder, port=7860):
    return closing(JobStore(folder / "queue", folder / "gallery", port))


def stored_and_read(folder, options):
    with opened(folder) as store:
        store.new(1, "a job", None, None).write(options)
    with opened(folder) as store:
        [job] = store.jobs()
        back = job.options()
        job.remove()
    return back


@given(any_options())
def test_any_options_survive_the_queue_unchanged(tmp_path, options):
    assert stored_and_read(tmp_path, options) == options


def test_an_input_picture_keeps_its_name(tmp_path):
    name = "caf\udce9.png"
    assert stored_and_read(tmp_path, Options(init_img=NamedPicture(b"png", name))).init_img.name == name


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_nothing_of_a_job_stays_on_the_disk_once_it_has_ended(tmp_path):
    chance = random.Random(0)
    with opened(tmp_path) as store:
        jobs = {}
        for id in range(300):
            secret = f"<secret {id}>"
            jobs[secret] = store.new(id, secret, None, None)
            picture = secret.encode() * chance.choice([2, 20, 100, 300, 3000])
            jobs[secret].write(Options(prompt=secret * chance.randrange(1, 80), init_img=picture))
            jobs[chance.choice(list(jobs))].mark_kept(id)
            while len(jobs) > chance.randrange(40):
                ended = chance.choice(list(jobs))
                assert ended.encode() in all_bytes(tmp_path)
                jobs.pop(ended).remove()
                assert ended.encode() not in all_bytes(tmp_path)


def test_a_job_can_end_on_a_disk_that_is_really_full(tmp_path):
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode
    ):
        pytest.skip("a small disk can only be mounted by root on Linux")
    try:
        with opened(tmp_path) as store:
            ended, waiting, late = (store.new(id, "a job", None, None) for id in range(3))
            ended.write(Options(init_img=b"secret" * 1000))
            waiting.write(Options(init_img=b"other"))
            with pytest.raises(OSError, match="No space"):
                (tmp_path / "filler").write_bytes(bytes(1 << 20))
            with pytest.raises(OSError, match="full"):
                late.write(Options(init_img=bytes(100_000)))
            ended.remove()
            assert b"secret" not in all_bytes(tmp_path)
            (tmp_path / "filler").unlink()
            store.flush()
            assert [job.options().init_img for job in store.jobs()] == [b"other", bytes(100_000)]
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_queue_that_is_deleted_under_a_server_is_made_again(tmp_path):
    with opened(tmp_path) as store:
        shutil.rmtree(tmp_path / "queue")
        store.new(1, "a job", None, None).write(Options(prompt="a boat"))
    with opened(tmp_path) as store:
        assert [job.options().prompt for job in store.jobs()] == ["a boat"]


def test_a_queue_of_version_2_is_taken_in_whole(tmp_path):
    old = install_queue_sample("queue-v2", tmp_path).folder
    entries = [json.loads(path.read_text()) for path in sorted(old.glob("*/job.json"))]
    files = [path.read_bytes() for path in sorted(old.glob("*/picture-*"))]
    (old / "17").mkdir()  # A kill left this while a job was being removed.
    (old / "17/picture-1").write_bytes(b"private")
    partial_beside(old / "a.png").touch()
    with opened(tmp_path) as store:
        batch, inpainting, with_lora, unheard = jobs = store.jobs()
        for job, entry in zip(jobs, entries, strict=True):
            expected = {key: value for key, value in entry.items() if key not in ("version", "options", "names")}
            assert job.entry.model_dump(mode="json", exclude={"options"}) == expected
        assert batch.entry.kept == [0, 1] and unheard.entry.options is None
        options = inpainting.options()
        inputs = [options.init_img, options.mask, options.controls[0].image]
        assert inputs == files and [each.name for each in inputs] == ["photo.png", "mask.png", "lines.png"]
        options = with_lora.options()
        assert (options.lora[0].text_weight, options.lora[0].rank, options.prompt_syntax) == (0, 2, None)
        assert [file.seed for file in store.waiting_files()] == [11] and not store.problems
    assert set(os.listdir(old)) <= {".lock"}


def test_a_job_of_version_1_keeps_a1111s_comments(tmp_path):
    [path, *_] = sorted(install_queue_sample("f0e39ad-queue", tmp_path).folder.glob("*/job.json"))
    path.write_text(path.read_text().replace("boat", "boat #ff0000"))
    with opened(tmp_path) as store:
        assert [job.options().prompt_syntax for job in store.jobs()] == ["a1111", None, None, None]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_kill_during_the_migration_neither_loses_nor_doubles_a_job(tmp_path, monkeypatch, is_stored):
    install_queue_sample("queue-v2", tmp_path)
    if not (child := os.fork()):
        import_job = JobStore.import_job

        def import_and_die(store, server, fields, options):
            if is_stored or not options.init_img:
                import_job(store, server, fields, options)
            if options.init_img:
                os._exit(9)

        try:
            monkeypatch.setattr(JobStore, "import_job", import_and_die)
            opened(tmp_path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    with opened(tmp_path, port=1) as heir, opened(tmp_path) as first:
        assert len(heir.jobs()) == 4 and heir.jobs()[1].options().init_img and not first.jobs()


def test_the_folder_of_an_older_server_is_left_alone_while_it_runs(tmp_path):
    old = install_queue_sample("queue-v2", tmp_path).folder
    before = sorted(old.rglob("*"))
    with locked(old / ".lock"), opened(tmp_path) as store:
        assert not store.jobs() and not store.waiting_files() and sorted(old.rglob("*")) == before
    with opened(tmp_path) as store:
        assert len(store.jobs()) == 4


def test_job_folders_that_cannot_be_taken_in_are_reported_and_left_alone(tmp_path):
    old = install_queue_sample("queue-v2", tmp_path).folder
    good, pictureless, *_ = sorted(old.glob("[0-9]*"))
    (pictureless / "picture-2").unlink()
    entry = json.loads((good / "job.json").read_text())
    texts = [json.dumps(entry | {"id": 0, "version": 3}), "", '{"version": 1, "id": ', "[]", json.dumps(entry)]
    texts.append(json.dumps(entry | {"id": 5, "kept": "all"}))
    for id, text in enumerate(texts):
        (old / str(id)).mkdir()
        (old / f"{id}/job.json").write_text(text)
    with opened(tmp_path) as store:
        assert len(store.jobs()) == 3
        said = " ".join(store.problems)
    reasons = ["newer sdnet", "is damaged", "not its own", "lacks one of its input pictures"]
    assert [said.count(reason) for reason in reasons] == [1, 4, 1, 1] and str(pictureless) in said
    assert [(old / f"{id}/job.json").read_text() for id in range(6)] == texts and (pictureless / "picture-1").exists()


def test_relative_files_and_folders_are_stored_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models", "ink", "Lanczos", "demo"):
        Path(name).mkdir()
    options = Options(model="demo", models_dir="models", upscale_model="Lanczos", vary=("lora=ink:0.5,none",))
    back = stored_and_read(tmp_path, with_absolute_paths(options))
    assert (back.models_dir, back.vary) == (str(tmp_path / "models"), (f"lora={tmp_path}/ink:0.5,none",))
    assert (back.model, back.upscale_model) == ("demo", "Lanczos")


def test_a_new_picture_is_filed_first_after_the_clock_goes_back(tmp_path, monkeypatch):
    class Clock(datetime):
        times = iter([datetime(2026, 10, 25, 2, 59, 59, 999999), *[datetime(2026, 10, 25, 2, 0)] * 3])
        now = classmethod(lambda cls: next(cls.times))

    monkeypatch.setattr(gallery_module, "datetime", Clock)
    added = [Gallery(tmp_path).add(b"png", seed) for seed in (9, 5, 1, 5)]  # each by a server that has just started
    assert added[0] == "20261025-025959-999999-9.png" and Gallery(tmp_path).names() == added[::-1]


def test_the_gallery_is_listed_only_for_its_first_picture(tmp_path, monkeypatch):
    gallery = Gallery(tmp_path)
    added = [gallery.add(b"png", 9)]
    with monkeypatch.context() as patch:
        patch.setattr(Gallery, "names", None)
        added.append(gallery.add(b"png", 1))
    assert gallery.names() == added[::-1]


def test_the_queue_and_the_default_gallery_are_private_and_a_chosen_gallery_is_left(tmp_path):
    queue, default, chosen = (tmp_path / name for name in ("queue", "default", "chosen"))
    for folder in (queue, default, chosen):  # as earlier releases made them
        folder.mkdir()
        folder.chmod(0o755)
    JobStore(queue, default, 1).close()
    gallery = Gallery(default, private=True)
    Gallery(chosen).add(b"png", 1)
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in (queue, default, chosen)] == [0o700, 0o700, 0o755]
    default.rmdir()
    gallery.add(b"png", 1)
    assert stat.S_IMODE(default.stat().st_mode) == 0o700


def test_only_partial_files_that_nobody_writes_are_cleared(tmp_path):
    old, killed, live = (partial_beside(tmp_path / "a.png") for _ in range(3))
    users = [tmp_path / "film.partial", tmp_path / ".notes.partial"]
    for path in (old, killed, live, *users):
        path.write_bytes(b"half")
    for path in (old, *users):
        os.utime(path, (0, 0))
    recent = clear_partials([tmp_path, tmp_path / "absent"], {})
    assert set(tmp_path.iterdir()) == {killed, live, *users}
    live.write_bytes(b"half and more")
    clear_partials([tmp_path], recent)
    assert set(tmp_path.iterdir()) == {live, *users}


def test_messages_lose_the_folders_of_files_that_lie_anywhere(shared_home):
    redacted = Redactor()
    redacted.add_options(Options(model="/srv/acme merger/a.ckpt", lora=["/b.ckpt"], embd_dir="/mnt/bob's/words"))
    assert redacted("/srv/acme merger/a.ckpt is cut short; see /v1/models") == "a.ckpt is cut short; see /v1/models"
    assert redacted("--embd-dir /mnt/bob's/words is gone") == "--embd-dir the server's folder is gone"
    assert redacted(f"it is in {shared_home}/queue/1.") == "it is in SDNET_HOME/queue/1."
