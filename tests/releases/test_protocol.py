"""A peer of another protocol version gets one sentence that says which side to upgrade.

e26d022/sdnet.binpb and e26d022/exchange.json are the schema and some real messages of protocol 1.
"""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from sdnet.cli.main import main
from sdnet.remote import Roster, WorkerUnreachable
from sdnet.remote.saved import SavedWorkers
from sdnet_proto import graph, wire
from sdnet_proto.chain import ARITHMETIC
from sdnet_proto.channel import grpc, open_channel, stub
from sdnet_proto.key import Key, KeyFile, KeyRing
from sdnet_proto.ops import ACTIVATIONS
from sdnet_proto.weights import DTYPES, KINDS
from sdnet_proto.wire import PROTOCOL, messages
from support.workers import Worker, start_workers, wait_until

SAMPLES = Path(__file__).with_name("e26d022")
SCHEMA = Path(wire.__file__).with_name("sdnet.binpb")
# The workers announce themselves on loopback. With a key of their own, no other test takes them for its cluster's.
KEY = Key.generate()
SECOND_KEY = Key.generate()
VERSIONS = {"older": 1, "newer": PROTOCOL + 1}
ADVICE = {"older": "upgrade sdnet on that worker", "newer": "upgrade sdnet on the coordinator (this machine)"}
# Such a worker checks the protocol before it shares its keys, as those of protocol 1 do.
SPEAKING = """
from sdnet_proto import wire
wire.PROTOCOL = {}
from sdnet_worker.service import WorkerService
share = WorkerService.share_keys
WorkerService.share_keys = lambda self, keys, call: self._caller_name(call) and share(self, keys, call)
"""
each_version = pytest.mark.parametrize("name", VERSIONS)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "key").write_text(f"sdnet key file 2\n{KEY.text}\n{SECOND_KEY.text}\n")
    settings = {"key": "", "env": {"SDNET_HOME": str(home)}}
    others = [
        Worker(name=name, announce=True, prelude=SPEAKING.format(version), **settings)
        for name, version in VERSIONS.items()
    ]
    with start_workers(Worker(name="same", **settings), *others) as started:
        yield {worker.name: worker for worker in started}


@pytest.fixture(autouse=True)
def member(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.delenv("SDNET_KEY", raising=False)
    monkeypatch.setattr(Roster, "local_devices", lambda *_: [])  # spares the import of torch
    KeyFile().change(lambda _: KeyRing.of([KEY]))


def sentence(name, called):
    return f"the worker {called} speaks protocol {VERSIONS[name]} and the coordinator speaks {PROTOCOL}: {ADVICE[name]}"


def warnings_about(name, caplog):
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    return [text for text in warnings if text.endswith(ADVICE[name])]


@each_version
def test_a_worker_that_was_asked_for_is_an_error_and_no_warning(workers, name, caplog):
    address = workers[name].address
    with Roster([address]) as roster, pytest.raises(WorkerUnreachable) as refusal:
        roster.settle()
    assert str(refusal.value) == sentence(name, f"at {address}")
    assert not warnings_about(name, caplog)


@each_version
def test_a_worker_that_shares_only_a_second_key_is_not_taken_for_a_stranger(workers, name):
    KeyFile().change(lambda _: KeyRing.of([SECOND_KEY]))
    with Roster([workers[name].address], discover=False) as roster, pytest.raises(WorkerUnreachable) as refusal:
        roster.settle()
    assert str(refusal.value) == sentence(name, name)


@each_version
@pytest.mark.parametrize("also_saved", [False, True])
def test_a_discovered_worker_is_one_warning(workers, name, also_saved, caplog):
    address = workers[name].address
    if also_saved:
        SavedWorkers().remember(address, name, KEY.tag)
    with Roster() as roster:
        assert roster.settle() == []
        wait_until(lambda: warnings_about(name, caplog))
        assert not roster.wait_for(lambda _: True, 2.5), "meanwhile it announces itself again, and is dialled again"
    assert warnings_about(name, caplog) in ([sentence(name, name)], [sentence(name, f"at {address}")])


@pytest.mark.parametrize("by_address", [False, True])
def test_the_list_of_workers_says_it_once(workers, by_address, capsys, caplog, monkeypatch):
    monkeypatch.setattr("sdnet.cli.workers.LISTEN_SECONDS", 5)
    flags = ["--worker", workers["older"].address] if by_address else []
    assert main(["workers", *flags]) == (2 if by_address else 0)
    printed = "".join(capsys.readouterr()) + caplog.text
    assert [printed.count(advice) for advice in ADVICE.values()] == [1, 1]


@pytest.mark.parametrize(("theirs", "side"), [(1, "the coordinator"), (PROTOCOL + 1, "that worker")])
def test_a_coordinator_of_another_version_is_greeted_and_given_keys_but_no_work(workers, theirs, side):
    headers = (wire.PROTOCOL_HEADER, str(theirs)), (wire.COORDINATOR_HEADER, "a")
    exchange = json.loads((SAMPLES / "exchange.json").read_text())
    requests = [bytes.fromhex(data) for kind, data in exchange if kind == "request"]
    with open_channel(f"127.0.0.1:{workers['same'].port}", KEY) as channel:
        assert stub(channel).Hello(messages.Empty()).protocol == PROTOCOL
        assert SECOND_KEY.text in stub(channel).ShareKeys(messages.Keys(keys=[KEY.text]), metadata=headers).keys
        with pytest.raises(grpc.RpcError) as refusal:
            list(channel.stream_stream("/sdnet.Worker/Work")(iter(requests), metadata=headers))
    assert f"speaks protocol {PROTOCOL} and the coordinator speaks {theirs}: upgrade sdnet on {side}" in (
        refusal.value.details()
    )
    assert requests


def test_the_greeting_is_that_of_protocol_1():
    def greeting(schema):
        [file] = descriptor_pb2.FileDescriptorSet.FromString(schema.read_bytes()).file
        [service] = file.service
        [hello] = [method for method in service.method if method.name == "Hello"]
        [message] = [message for message in file.message_type if message.name == "Greeting"]
        return file.package, service.name, hello, message

    assert greeting(SCHEMA) == greeting(SAMPLES / "sdnet.binpb")
    assert [(field.name, field.number) for field in messages.Keys.DESCRIPTOR.fields] == [("keys", 1), ("revoked", 2)]


def test_nothing_that_two_machines_agree_on_changes_without_the_protocol_number():
    operations = {
        name: [(field.name, str(field.type)) for field in dataclasses.fields(kind)]
        for name, kind in graph.WIRE_OPS.items()
    }
    agreed = [SCHEMA.read_bytes().hex(), operations, *map(sorted, (ACTIVATIONS, ARITHMETIC, KINDS, DTYPES))]
    digest = hashlib.sha256(json.dumps(agreed, sort_keys=True).encode()).hexdigest()[:16]
    assert (PROTOCOL, digest) == (2, "c3c9f8a93b4d5fda"), "raise PROTOCOL in wire.py, and put both new values here"
