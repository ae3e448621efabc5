"""Downloads from servers on loopback: resuming, hashes, tokens, refusals and waits."""

import hashlib
import json
import logging
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

from sdnet.context import Context, Events
from sdnet.files import web
from sdnet.files.containers import open_tensors
from sdnet.files.digests import to_weights
from sdnet.files.download import bytes_left, download
from sdnet.files.errors import ModelError
from sdnet.files.hosts import CIVITAI, HUGGING_FACE, host_of
from sdnet.files.integrity import remembered_sha256
from sdnet.files.listings import list_files
from sdnet_proto.errors import Cancelled
from sdnet_proto.sizes import MIB
from sdnet_worker.tabs.certificate import certificate
from support.hub import local_hub
from support.preparing import reporting_to

DATA, OTHER = (random.Random(seed).randbytes(3 * MIB) for seed in (0, 1))
CHILD = """
import sys
from pathlib import Path
from sdnet.files.download import download
from sdnet.files.listings import list_files
[file], target = list_files("owner/name").files, Path(sys.argv[1])
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    with local_hub(monkeypatch, tmp_path) as hub:
        hub.add("owner/name", {"a.safetensors": DATA})
        yield hub


@pytest.fixture
def target(tmp_path):
    return tmp_path / "models" / "a.safetensors"


def pull(address, target):
    download(list_files(address).files[0], target)
    return target.read_bytes()


def interrupt(address, target):
    """Stop a download after its first piece."""

    def stop(task, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), reporting_to(stop):
        pull(address, target)


def tokens_seen(hub):
    return {(seen.server, seen.headers["Authorization"]) for seen in hub.requests}


def test_a_killed_download_resumes(hub, target):
    hub.stall_at = 2 * MIB
    announce = """
from sdnet.context import Context, Events
events = Events()
events.reading = lambda task, done, total: print(done, flush=True)
sys.modules["sdnet.files.download"].REPORT_SECONDS = 0
with Context(events).active():
    download(file, target)
"""
    with subprocess.Popen([sys.executable, "-c", CHILD + announce, target], stdout=subprocess.PIPE) as child:
        assert any(int(line) >= 2 * MIB for line in child.stdout)
        child.kill()
    assert all(name.startswith(".") for name in os.listdir(target.parent))
    [file] = list_files("owner/name").files
    assert bytes_left(file, target) == MIB
    hub.stall_at, hub.sent = None, 0
    assert pull("owner/name", target) == DATA
    assert hub.sent == MIB + 1
    assert os.listdir(target.parent) == [target.name]


def test_a_download_that_fills_the_disk_says_what_it_needs_and_resumes(hub, target):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a mount namespace")
    script = """
import json, os
from sdnet.context import Context, Events
from sdnet.files.errors import ModelError
filler, events, errors = target.with_name("filler"), Events(), []
events.reading = lambda *report: filler.exists() or filler.write_bytes(bytes(2 << 20))
for _ in range(2):
    try:
        with Context(events).active():
            download(file, target)
    except ModelError as error:
        errors.append(str(error))
kept = target.with_name(f".{target.name}.part").stat().st_size
filler.unlink()
download(file, target)
import hashlib
print(json.dumps([errors, kept, hashlib.sha256(target.read_bytes()).hexdigest()]))
"""
    target.parent.mkdir()
    on_small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4M none "$0" && exec "$@"']
    command = [*on_small_disk, target.parent, sys.executable, "-c", CHILD + script, target]
    errors, kept, sha256 = json.loads(subprocess.check_output(command))
    assert len(errors) == 2 and sha256 == hashlib.sha256(DATA).hexdigest()
    assert all("no room" in error and "a.safetensors needs 1" in error for error in errors), errors
    # The second run was refused before it asked for anything, and the third went on from what was kept.
    ranges = [seen.headers["Range"] for seen in hub.requests if seen.server == "store"]
    assert ranges == [None, f"bytes={kept - 1}-"] and kept > MIB


def test_a_file_too_large_for_the_disk_is_refused_before_it_is_asked_for(hub, target):
    [file] = list_files("owner/name").files
    with pytest.raises(ModelError, match=r"no room in .*a\.safetensors needs .* more, and .* is free"):
        download(replace(file, size=1 << 59), target)
    assert not hub.fetched()


@pytest.mark.parametrize("kind", ["hub", "link", "link with no ETag"])
def test_a_file_that_changed_on_its_host_is_started_again(hub, target, kind):
    hub.etags = kind == "link"
    address = "owner/name" if kind == "hub" else hub.add_link("a.safetensors", DATA)
    interrupt(address, target)
    hub.repositories["owner/name"].files["a.safetensors"] = hub.links["a.safetensors"] = OTHER
    assert pull(address, target) == OTHER


def test_a_link_with_no_hash_resumes_by_its_etag(hub, target):
    link = hub.add_link("a.safetensors", DATA)
    interrupt(link, target)
    assert pull(link, target) == DATA
    assert hub.requests[-1].headers["Range"] == f"bytes={web.CHUNK_BYTES - 1}-"


def test_two_downloads_at_once_fetch_the_file_once(hub, target):
    hub.stall_at = MIB

    def second():
        with reporting_to(lambda *report: hub.resume.set()):  # it shows the first one's progress while it waits
            return pull("owner/name", target)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(pull, "owner/name", target)
        assert hub.stalled.wait(60)
        assert second() == first.result() == DATA
    assert hub.sent == len(DATA)


def test_a_stalled_download_can_be_cancelled(hub, target, monkeypatch):
    hub.stall_at, context = MIB, Context()

    def cancelled():
        with context.active():
            pull("owner/name", target)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(cancelled)
        assert hub.stalled.wait(60)
        context.cancellation.cancel()
        assert isinstance(running.exception(web.STALL_SECONDS / 2), Cancelled)
    assert not target.exists()


@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_file_is_kept_if_it_is_another_and_not_fetched_if_it_is_the_same(hub, target, is_link):
    address = hub.add_link("a.safetensors", DATA) if is_link else "owner/name"
    target.parent.mkdir()
    target.write_bytes(OTHER)
    with pytest.raises(ModelError, match="exists, and is not the published"):
        pull(address, target)
    assert target.read_bytes() == OTHER
    target.unlink()
    pull(address, target)
    hub.sent = 0
    assert pull(address, target) == DATA and hub.sent <= 1


def test_a_copy_in_hugging_faces_cache_is_used(hub, target):
    [file] = list_files("owner/name").files
    blob = HUGGING_FACE.cache_of("owner/name") / "blobs" / file.sha256
    blob.parent.mkdir(parents=True)
    blob.write_bytes(DATA)
    assert bytes_left(file, target) == 0
    assert pull("owner/name", target) == DATA and not hub.fetched()


def test_a_download_leaves_nothing_to_hash_even_when_it_was_resumed(hub, target):
    tensors = {f"t{size}": np.random.default_rng(size).random(size, np.float32) for size in (1, 7, 3 << 20, 6 << 20)}
    content = save(tensors)
    hub.add("owner/name", {"a.safetensors": content})
    interrupt("owner/name", target)
    hub.most = 11 * MIB
    pull("owner/name", target)
    with reporting_to(lambda task, *_: pytest.fail(task)):
        weights = to_weights(open_tensors(target).tensors)
        assert remembered_sha256(target) == hashlib.sha256(content).hexdigest()
    assert {name: weight.digest for name, weight in weights.items()} == {
        name: hashlib.sha256(values).hexdigest() for name, values in tensors.items()
    }


def test_each_token_goes_to_its_own_host_alone(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", hub.token)
    monkeypatch.setenv("CIVITAI_API_TOKEN", hub.civitai_token)
    hub.add("owner/name", {"a.safetensors": DATA}, gated=True)
    page = hub.add_civitai(7, 70, {"a.safetensors": DATA}, needs_login=True)
    moved = hub.add_link("moved.safetensors", {"Location": hub.add_link("a.safetensors", DATA)})
    for number, address in enumerate(("owner/name", page, moved)):
        assert pull(address, tmp_path / str(number)) == DATA
    assert tokens_seen(hub) == {
        ("hub", f"Bearer {hub.token}"),
        ("civitai", f"Bearer {hub.civitai_token}"),
        ("store", None),
    }


def test_a_host_is_known_by_its_scheme_name_and_port(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hf")
    monkeypatch.delenv("CIVITAI_ENDPOINT", raising=False)
    assert host_of("https://mirror.example:443/hf/a") is host_of("https://HuggingFace.co/a") is HUGGING_FACE
    assert host_of("https://civitai.com/api") is CIVITAI
    for other in (
        *("http://huggingface.co/a", "https://huggingface.co:8443/a", "https://cdn-lfs.huggingface.co/a"),
        *("https://huggingface.co.example/a", "https://huggingface.co@other.example/a", "http://civitai.com/a"),
    ):
        assert host_of(other) not in (HUGGING_FACE, CIVITAI)


def test_a_token_in_a_link_is_used_but_never_shown_or_stored(hub, target, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    hub.add_civitai(7, 70, {"a.safetensors": DATA}, needs_login=True)
    link = f"https://civitai.com/api/download/models/70?token={hub.civitai_token}"
    shown = [repr(list_files(link))]
    hub.most = 0
    for address in (link, link.replace("70", "71"), f"{hub.store_url}/gone?token={hub.civitai_token}"):
        with pytest.raises(ModelError) as refused:
            pull(address, target)
        shown.append(repr(refused.value.problem))
    stored = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    hub.most = None
    assert pull(link, target) == DATA
    stored += [path.read_text("latin-1") for path in tmp_path.rglob("*.json")]
    assert not any(hub.civitai_token in text for text in (*shown, *stored, caplog.text))


@pytest.mark.parametrize(
    ("address", "token", "message"),
    [
        ("owner/gated", "", r"is gated; accept its licence at https://huggingface\.co/owner/gated, and put .*HF_TOKEN"),
        ("owner/gated", "hf_stranger", r"your token has no access.*licence at https://huggingface\.co/owner/gated "),
        ("owner/gated", "hf_expired", "does not accept your token"),
        ("owner/absent", "", "does not have owner/absent, or it is private"),
        ("owner/absent", "hf_accepted", r"does not have owner/absent \(404\)"),
        ("owner/name@missing", "", "has no such revision"),
        ("https://civitai.com/models/7", "", "only to people who are logged in.*CIVITAI_API_TOKEN"),
        ("https://civitai.com/models/7?token=old", "", "Civitai does not accept your token"),
    ],
)
def test_a_refusal_says_what_to_do(hub, target, monkeypatch, address, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.add("owner/gated", {"a.safetensors": DATA}, gated=True)
    hub.add_civitai(7, 70, {"a.safetensors": DATA}, needs_login=True)
    with pytest.raises(ModelError, match=message):
        pull(address, target)


def test_a_429_is_waited_out_for_as_long_as_the_hub_asks(hub, target):
    said, waits, context = [], [], Context(Events())
    context.events.decision = lambda worker, text, warning: said.append(text)
    context.cancellation.wait = waits.append
    hub.busy = [
        {"Retry-After": "90"},
        {"Date": "Sat, 02 Jan 2027 12:00:00 GMT", "Retry-After": "Sat, 02 Jan 2027 12:02:00 GMT"},
    ]
    with context.active():
        [file] = list_files("owner/name").files
        hub.busy = [{"RateLimit": '"resolvers";r=0;t=287'}, {"RateLimit": '"resolvers";r=12;t=287'}]
        download(file, target)
    assert waits == [90, 120, 287, web.BUSY_PAUSES[1]]
    assert "too many requests, so sdnet waits 287 s" in said[2]
    assert target.read_bytes() == DATA


def test_the_wait_after_a_429_can_be_cancelled(hub):
    hub.busy, context = [{"Retry-After": "3600"}], Context(Events())
    context.events.decision = lambda *said: context.cancellation.cancel()
    with pytest.raises(Cancelled), context.active():
        list_files("owner/name")
    assert len(hub.requests) == 1


def test_a_host_that_stays_busy_is_given_up_on(hub):
    hub.busy = [{"Retry-After": "0"}] * 100
    with pytest.raises(ModelError, match="too many requests"):
        list_files("owner/name")


def test_https_is_verified_and_never_left_for_http(hub, target, monkeypatch):
    monkeypatch.setattr("sdnet_worker.tabs.certificate.own_addresses", list)
    own = certificate()
    secure = hub.serve_with_tls("hub", own.cert_path, own.key_path)
    monkeypatch.setenv("HF_ENDPOINT", secure)
    with pytest.raises(ModelError, match="its certificate is not trusted"):
        list_files("owner/name")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(own.cert_path))
    with pytest.raises(ModelError, match="without HTTPS"):
        pull("owner/name", target)
    assert not hub.fetched()
