"""What the server keeps on disk, with nothing drawn: stored options, the gallery's order, and leftovers."""

import dataclasses
import os
import stat
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from sdnet import Control, Lora, Options
from sdnet.options import PROMPT_SYNTAXES, OptionError
from sdnet.server import gallery as gallery_module
from sdnet.server.gallery import Gallery
from sdnet.server.redaction import Redactor
from sdnet.server.store import Store, StoredJob
from sdnet_proto.storage import clear_partials, partial_beside

CANDIDATES = [
    *(True, False, 0, 1, 3, 128, 2**62, 0.1, 1 / 3, 1e-7, 2.5, (14.6, 1 / 3, 0)),
    *("a {red|blue} house, \ud83d é", "a:1|b:te=2", " x ", "Lanczos", "noise:5", "auto,vae=off"),
    *("cuda", "v", "f16", "layers", "upscale", "no-norm", *PROMPT_SYNTAXES),
]
names = st.sampled_from(["/no/such/ink.safetensors", "odd:0.5", "a|b:te=1", "demo"])
weights = st.floats(-100, 100)
files = st.binary(min_size=1, max_size=4)
loras = st.builds(Lora, names, weights, st.none() | weights, st.none() | st.integers(1, 64))
canny = st.sampled_from([False, True, "10:30", "0.5:1"])
controls = st.builds(Control, names, files, st.floats(0, 10), st.floats(0, 0.5), st.floats(0.5, 1), canny)
OWN_VALUES = {
    "lora": st.lists(loras, min_size=1, max_size=2),
    "controls": st.lists(controls, min_size=1, max_size=2),
    "vary": st.just(("cfg-scale=3,5", "prompt-sr=a|b,c", "lora=ink:0.5:te=0,none")),
    "prompt_files": st.just((("lora-tag", "a=b", "/no/such/ink.safetensors"), ("embedding", "fog", None))),
    **dict.fromkeys(("init_img", "mask"), files),
    **dict.fromkeys(("ref_image", "ip_adapter_image"), st.lists(files, min_size=1, max_size=2)),
}


def values_for(name):
    """A new field is covered as soon as it is added, or fails here until it has a value."""
    accepted = []
    for value in CANDIDATES:
        with suppress(OptionError):
            if Options(**{name: value}) != Options():
                accepted.append(value)
    assert accepted or name in OWN_VALUES, name
    return OWN_VALUES[name] if name in OWN_VALUES else st.sampled_from(accepted)


FIELDS = {field.name: values_for(field.name) for field in dataclasses.fields(Options)}


def stored_and_read(folder, options):
    with closing(Store(folder / "queue", folder / "gallery", 1)) as store:
        job = store.new(1, "a job", None, None)
        job.write(options)
        return StoredJob.read(job.folder).options()


@given(st.fixed_dictionaries(FIELDS) | st.fixed_dictionaries({}, optional=FIELDS))
def test_every_option_survives_the_store_unchanged(tmp_path, fields):
    options = Options()
    for name, value in fields.items():
        with suppress(OptionError):  # it contradicts an earlier one
            options = dataclasses.replace(options, **{name: value})
    assert stored_and_read(tmp_path, options) == options


def test_relative_files_and_folders_are_stored_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models", "ink", "Lanczos", "demo"):
        Path(name).mkdir()
    options = Options(model="demo", models_dir="models", upscale_model="Lanczos", vary=("lora=ink:0.5,none",))
    back = stored_and_read(tmp_path, options)
    assert (back.models_dir, back.vary) == (str(tmp_path / "models"), (f"lora={tmp_path}/ink:0.5,none",))
    assert (back.model, back.upscale_model) == ("demo", "Lanczos")


def test_a_new_picture_is_filed_first_after_the_clock_goes_back(tmp_path, monkeypatch):
    class Clock(datetime):
        times = iter([datetime(2026, 10, 25, 2, 59, 59, 999999), *[datetime(2026, 10, 25, 2, 0)] * 3])
        now = classmethod(lambda cls: next(cls.times))

    monkeypatch.setattr(gallery_module, "datetime", Clock)
    added = [Gallery(tmp_path).add(b"png", seed) for seed in (9, 5, 1, 5)]  # each by a server that has just started
    assert added[0] == "20261025-025959-999999-9.png" and Gallery(tmp_path).names() == added[::-1]


def test_the_queue_and_the_default_gallery_are_private_and_a_chosen_gallery_is_left(tmp_path):
    queue, default, chosen = (tmp_path / name for name in ("queue", "default", "chosen"))
    for folder in (queue, default, chosen):  # as earlier releases made them
        folder.mkdir()
        folder.chmod(0o755)
    Store(queue, default, 1).close()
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
