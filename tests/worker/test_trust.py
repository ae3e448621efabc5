"""What a worker refuses. It serves on after each."""

import pytest

from sdnet.remote import WorkerClient, WorkerUnreachable
from sdnet_proto import wire
from sdnet_proto.certificates import NODE_NAME, identity
from sdnet_proto.channel import grpc, open_channel, stub
from sdnet_proto.encoding import encode_graph, handle_of
from sdnet_proto.failures import problem_in
from sdnet_proto.key import Key
from sdnet_proto.wire import Message, messages
from support.small_graphs import F32, X, affine, assert_close, projection
from support.workers import KEY

OURS, THEIRS = Key.parse(KEY), Key.generate()
GRAPH, _ = projection(30)
[DIGEST] = map(bytes.fromhex, GRAPH.stored)
PLAIN = encode_graph(affine(2), F32)
DEFINE_PLAIN, DEFINE_WEIGHTED = ({"define": {"definition": data}} for data in (PLAIN, encode_graph(GRAPH, F32)))
RUN = {"kind": messages.Call.RUN, "handle": handle_of(PLAIN)}


@pytest.fixture(autouse=True)
def serves_on(client):
    yield
    assert_close(client.graph(affine(2), F32).run({"x": X}), 2 * X)


def call(channel, method, headers):
    request: Message = getattr(messages, method.input_type.name)()
    if method.name == "Work":
        request.padding.last = True
    rpc = getattr(stub(channel), method.name)
    streams = isinstance(rpc, grpc.StreamStreamMultiCallable)
    reply = rpc(iter([request]) if streams else request, metadata=headers, timeout=20)
    return next(reply) if streams else reply


def channel_with(address, own):
    """It trusts the worker, so that only the worker's own check stands in the way."""
    proof = (identity(own).private_key, identity(own).certificate) if own else ()
    credentials = grpc.ssl_channel_credentials(identity(OURS).authority, *proof)
    options = [("grpc.ssl_target_name_override", NODE_NAME), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, credentials, options)


@pytest.mark.parametrize("method", list(wire.SERVICE.methods), ids=lambda method: method.name)
def test_every_rpc_needs_the_key(worker, client, method):
    headers = client._headers if method.name != "Attend" else (client._headers[0], (wire.COORDINATOR_HEADER, "new"))
    plain = grpc.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)])
    for channel in (plain, channel_with(worker.address, None), channel_with(worker.address, THEIRS)):
        with channel, pytest.raises(grpc.RpcError) as refusal:
            call(channel, method, headers)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    with channel_with(worker.address, OURS) as channel:
        assert call(channel, method, headers).DESCRIPTOR.name == method.output_type.name


def test_a_wrong_key_is_named(worker):
    with pytest.raises(WorkerUnreachable, match=r"another cluster's key.*sdnet join"):
        WorkerClient(worker.address, THEIRS)


def test_the_key_is_in_no_report_or_log(worker, client):
    assert KEY not in worker.log() + repr(client.status()) + repr(vars(client))
    assert "SDNET_KEY" not in worker.processes()[1].environ()


def pieces(**piece):
    return {"weights": {"pieces": [{"digest": DIGEST, **piece}], "last": True}}


@pytest.mark.parametrize(
    ("requests", "complaint"),
    [
        ([{}], "out of turn"),
        ([pieces(data=b"1")], "out of turn"),
        ([{"call": {"kind": 77}}], "no known kind"),
        ([{"call": {**RUN, "handle": b"unknown"}}], "not defined"),
        ([{"define": {"definition": b"\xff\xff"}}], "well-formed"),
        ([{"define": {"definition": PLAIN.replace(b"Affine", b"Pickle")}}], "not an operation"),
        ([DEFINE_PLAIN, {"call": RUN, "frames": [{"name": "x", "data": bytes(X.nbytes + 4)}]}], "do not make a tensor"),
        ([DEFINE_PLAIN, {"call": RUN}, {"call": RUN}], "before the run had all its inputs"),
        ([DEFINE_WEIGHTED, pieces(digest=b"../key", data=b"1")], "not asked for"),
        ([DEFINE_WEIGHTED, pieces(data=bytes(257))], "do not make its 256 bytes"),
        ([DEFINE_WEIGHTED, pieces(data=b"1", offset=1 << 60)], "do not make its 256 bytes"),
        ([DEFINE_WEIGHTED, pieces(data=bytes(256))], "did not match their hashes"),
    ],
)
def test_malformed_work_is_refused_with_the_cause(worker, client, requests, complaint):
    with open_channel(f"127.0.0.1:{worker.port}", OURS) as channel:
        *_, last = stub(channel).Work((messages.Request(**each) for each in requests), metadata=client._headers)
    assert complaint in str(problem_in(last.failure))
    assert not client.held(GRAPH.stored)


def test_oversized_and_unreadable_messages_and_bad_hashes_are_refused(worker, client):
    with open_channel(f"127.0.0.1:{worker.port}", OURS) as channel:
        work, holds = channel.stream_stream("/sdnet.Worker/Work"), stub(channel).Holds
        oversized = messages.Request(padding={"data": bytes(wire.MAX_MESSAGE_BYTES), "last": True}).SerializeToString()
        attempts = {
            "RESOURCE_EXHAUSTED": lambda: list(work(iter([oversized]), metadata=client._headers)),
            "INTERNAL": lambda: list(work(iter([b"\xff\xff"]), metadata=client._headers)),
            "INVALID_ARGUMENT": lambda: holds(messages.Digests(digests=[b"../key"]), metadata=client._headers),
            "ABORTED": lambda: holds(messages.Digests(), metadata=(client._headers[0], (wire.COORDINATOR_HEADER, "?"))),
        }
        for code, attempt in attempts.items():
            with pytest.raises(grpc.RpcError) as refusal:
                attempt()
            assert refusal.value.code().name == code
