"""What sdnet keeps is private, and a file that it replaces keeps its permissions and its links."""

import os
import re
import stat
import tempfile
from pathlib import Path

import pytest

from sdnet_kernels.engine.budget import HostLedger
from sdnet_proto.errors import SdnetError
from sdnet_proto.home import home, is_kept_in_home
from sdnet_proto.storage import locked, write_atomically
from sdnet_worker.cache import WeightCache

ROOT = Path(__file__).resolve().parents[2]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    before = os.umask(0o022)
    yield tmp_path / "home"
    os.umask(before)


def test_a_new_home_and_an_earlier_releases_are_private(folder):
    assert mode(home()) == 0o700
    (folder / "uploads").mkdir()
    (folder / "key.previous").touch()
    folder.chmod(0o755)
    assert mode(home()) == 0o700


@pytest.mark.parametrize("reason", ["it holds other things", "it is sticky", "it is another user's"])
def test_in_a_folder_that_must_stay_open_each_entry_is_private(folder, reason):
    (folder / "gallery").mkdir(parents=True)
    (folder / "workers.json").touch()
    if reason == "it holds other things":
        (folder / "key.png").touch()
    elif reason == "it is sticky":
        folder.chmod(0o1777)
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    before = mode(folder)
    write_atomically(home() / "uploads/v1/photo", b"")
    write_atomically(folder / "timings.json", b"")
    with locked(folder / "hub/v1/lock"):
        write_atomically(folder / "Pictures/mine.png", b"")
    assert mode(folder) == before
    assert {path.name for path in folder.iterdir() if mode(path) & 0o077} - {"key.png"} == {"Pictures"}
    assert mode(folder / "Pictures/mine.png") == 0o644


def test_every_name_that_the_source_puts_in_the_home_is_listed(folder):
    sources = (
        path for package in ("coordinator", "worker", "kernels", "proto") for path in ROOT.glob(f"{package}/**/*.py")
    )
    names = {name for path in sources for name in re.findall(r'\bhome\(\)[\w.()]* / "([^"/]+)', path.read_text())}
    assert "uploads" in names
    assert [name for name in names if not is_kept_in_home(folder / name)] == [], "add them to home.ENTRIES"


def test_an_unknown_users_home_is_refused(monkeypatch):
    monkeypatch.setenv("SDNET_HOME", "~nosuchuser/sdnet")
    with pytest.raises(SdnetError, match="set SDNET_HOME"):
        home()


def test_a_workers_cache_is_private_in_a_new_folder_and_in_a_shared_one(tmp_path):
    (tmp_path / "shared/v1").mkdir(parents=True)
    for name in ("new", "shared"):
        WeightCache(tmp_path / name, None).create()
    assert [mode(tmp_path / name) for name in ("new", "new/v1", "shared", "shared/v1")] == [0o700, 0o700, 0o755, 0o700]


def test_the_memory_ledger_is_private_and_follows_no_link_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    HostLedger().claim(7)
    [ledger] = tmp_path.glob("sdnet-*")
    assert mode(ledger) == 0o700
    ledger.symlink_to(ledger.rename(tmp_path / "elsewhere"))
    assert HostLedger().claimed_by_others() == 0


@pytest.mark.parametrize(
    ("before", "asked", "after"), [(0o600, 0o666, 0o600), (0o664, 0o666, 0o664), (0o644, 0o600, 0o600)]
)
def test_a_replaced_file_is_no_more_open_than_it_was(tmp_path, before, asked, after):
    path = tmp_path / "out.png"
    path.touch()
    path.chmod(before)
    write_atomically(path, b"new", mode=asked)
    assert (mode(path), path.read_bytes()) == (after, b"new")


def test_a_link_is_written_through(tmp_path):
    link, target = tmp_path / "latest.png", tmp_path / "real.png"
    link.symlink_to(target.name)
    for content in (b"first", b"second"):
        write_atomically(link, content)
        assert link.is_symlink() and target.read_bytes() == content


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "pipe", "r+b", buffering=0, opener=lambda name, _: os.open(name, os.O_RDWR)) as reader:
        write_atomically(tmp_path / "pipe", b"picture")
        assert (tmp_path / "pipe").is_fifo() and reader.read(7) == b"picture"
