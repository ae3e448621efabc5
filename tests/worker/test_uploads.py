"""The weight cache, through a real worker."""

import subprocess
import threading

import pytest

from sdnet.context import Cancellation, Context, Traffic
from sdnet.remote import CacheFull
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.sizes import MIB
from sdnet_worker.cache import LAYOUT, WeightCache
from support import netns
from support.small_graphs import F32, Recorder, X, assert_close, projection
from support.workers import Worker, wait_until

ROWS_IN_A_MIB = MIB // 32


def entry(worker, graph):
    [digest] = graph.stored
    return worker.cache / LAYOUT / digest


def test_a_second_coordinator_uploads_nothing(worker, tmp_path):
    graph, expected = projection(10, 3 * ROWS_IN_A_MIB + 1, tmp_path / "model")
    for held, sent in ((set(), 3 * MIB + 32), (set(graph.stored), 0)):
        with worker.connect() as client:
            assert client.held(graph.stored) == held
            assert_close(client.graph(graph, F32, "tiny unet").run({"x": X}), expected)
            assert client.traffic.weights_sent == sent
            assert "tiny unet" in client.status().models


def test_an_interrupted_upload_resumes(worker, client):
    graph, expected = projection(11, 12 * ROWS_IN_A_MIB)
    token, partial = Cancellation(), entry(worker, graph).with_suffix(".partial")

    class Interrupter(Recorder):
        def progress(self, name, stage, done, total):
            if done >= 4 * MIB:
                wait_until(lambda: any(f.stat().st_size >= 2 * MIB for f in partial.parent.glob(f"{partial.stem}.*")))
                token.cancel()

    with pytest.raises(Cancelled):
        client.graph(graph, F32).upload(Context(Interrupter(), token))
    wait_until(partial.exists)
    have, traffic = partial.stat().st_size, Traffic()
    assert_close(client.graph(graph, F32).run({"x": X}, context=Context(traffic=traffic)), expected)
    assert traffic.weights_sent == 12 * MIB - have <= 10 * MIB


def test_a_graph_that_needs_no_upload_does_not_wait_for_one(client):
    graph, expected = projection(9)
    client.graph(graph, F32).upload()
    with client.upload_lock:
        assert_close(client.graph(graph, F32, "a file name that is not UTF-8: \udcff").run({"x": X}), expected)


def test_a_damaged_beginning_is_not_built_on(worker, client):
    graph, expected = projection(12, 64)
    entry(worker, graph).parent.mkdir(parents=True, exist_ok=True)
    entry(worker, graph).with_suffix(".partial").write_bytes(bytes(100))
    assert_close(client.graph(graph, F32).run({"x": X}), expected)


@pytest.mark.parametrize("damage", ["flipped", "cut short", "deleted"])
def test_a_damaged_entry_is_sent_again(worker, client, damage):
    graph, expected = projection(20 + len(damage) + ord(damage[0]), 64)
    remote, path, events = client.graph(graph, F32), entry(worker, graph), Recorder()
    remote.upload()
    sound = path.read_bytes()
    threading.Event().wait(0.02)  # a file's time is only as fine as the kernel's tick
    if damage == "deleted":
        path.unlink()
    else:
        path.write_bytes(sound[:100] if damage == "cut short" else sound[:-1] + bytes([sound[-1] ^ 64]))
    assert_close(remote.run({"x": X}, context=Context(events)), expected)
    assert path.read_bytes() == sound
    assert any("damaged" in text for text in events.warnings) == (damage != "deleted")


def test_two_coordinators_may_send_one_weight_at_once(worker, client):
    graph, expected = projection(13, 8 * ROWS_IN_A_MIB)
    with worker.connect() as other:
        rival = threading.Thread(target=other.graph(graph, F32).upload)
        rival.start()
        assert_close(client.graph(graph, F32).run({"x": X}), expected)
        rival.join()
    assert list(entry(worker, graph).parent.glob(f"{entry(worker, graph).name}*")) == [entry(worker, graph)]


@pytest.mark.parametrize(("content", "complaint"), [(bytes(262), "do not match their hashes"), (b"", "was changed")])
def test_a_model_file_that_changed_is_named_and_never_cached(worker, client, tmp_path, content, complaint):
    graph, _ = projection(14, path=tmp_path / "model")
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(SdnetError, match=complaint):
        client.graph(graph, F32).upload()
    assert client.alive and not entry(worker, graph).exists()


def test_the_limit_evicts_what_was_used_longest_ago(client):
    first, second, third = (projection(seed, 15 * ROWS_IN_A_MIB)[0] for seed in (15, 16, 17))
    for graph, label in ((first, "first"), (second, "second"), (first, "first"), (third, "third")):
        client.graph(graph, F32, label).upload()
    status = client.status()
    assert status.cache_bytes <= status.cache_limit_bytes == 40 * MIB
    assert {"first", "second", "third"} & set(status.models) == {"first", "third"}
    with pytest.raises(CacheFull, match=r"41 MiB.*40 MiB.*--cache-size"):
        client.graph(projection(18, 41 * ROWS_IN_A_MIB)[0], F32).upload()
    assert client.status().models == status.models


@pytest.mark.skipif(not netns.available(), reason="mounting a small disk needs root")
def test_a_full_disk_is_named_and_survived(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], check=True)
    try:
        with Worker(args=["--cache-dir", tmp_path]) as worker, worker.connect() as client:
            with pytest.raises(CacheFull, match="disk is full"):
                client.graph(projection(1, 9 * ROWS_IN_A_MIB)[0], F32).upload()

            class Filler(Recorder):
                def progress(self, name, stage, done, total):
                    if done == 0:
                        (tmp_path / "other program's").write_bytes(bytes(6 * MIB))

            graph, expected = projection(2, 4 * ROWS_IN_A_MIB)
            with pytest.raises(CacheFull, match="No space left"):
                client.graph(graph, F32).upload(context=Context(Filler()))
            (tmp_path / "other program's").unlink()
            assert_close(client.graph(graph, F32).run({"x": X}), expected)
            graph, expected = projection(3, 5 * ROWS_IN_A_MIB)  # fits only in place of the last
            assert_close(client.graph(graph, F32).run({"x": X}), expected)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_restart_checks_entries_again_and_resumes_what_a_killed_worker_was_writing(tmp_path):
    ended = subprocess.Popen(["true"])
    ended.wait()
    (tmp_path / LAYOUT).mkdir()
    (tmp_path / LAYOUT / f"{'a' * 64}.{ended.pid}-12ab").write_bytes(bytes(10))
    (tmp_path / LAYOUT / ("b" * 64)).write_bytes(bytes(20))
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2" / ("c" * 64)).write_bytes(bytes(20))
    cache = WeightCache(tmp_path, 100)
    assert cache.resume_offset("a" * 64, 50) == 10
    assert cache.find("b" * 64, 20) is None and not cache.path("b" * 64).exists()
    with cache.room_for(100):
        assert cache.contents().nbytes == 0
    assert (tmp_path / "v2" / ("c" * 64)).exists()
