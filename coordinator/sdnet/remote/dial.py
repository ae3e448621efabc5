"""Opens a connection to a worker, or finds out why that is not possible."""

from __future__ import annotations

import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from sdnet.remote.errors import JOIN_REMEDY, JOIN_USAGE, NoAnswer, OtherKey, ProtocolMismatch, WorkerUnreachable
from sdnet_proto import wire
from sdnet_proto.addresses import join_address, split_address
from sdnet_proto.channel import UNIX, grpc, is_of_another_cluster, is_of_this_cluster, open_channel, stub
from sdnet_proto.errors import Cancelled
from sdnet_proto.key import Key, KeyRing

CONNECT_SECONDS = 4.0
RETRY_SECONDS = 0.5


def new_headers() -> tuple[tuple[str, str], ...]:
    """The metadata for a coordinator's calls: its protocol, and a random name by which the worker knows it."""
    return (wire.PROTOCOL_HEADER, str(wire.PROTOCOL)), (wire.COORDINATOR_HEADER, secrets.token_hex(12))


def resolve(address: str) -> list[str]:
    """Every IP:PORT that an address stands for. A name with several, as in Kubernetes, may be several workers."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise WorkerUnreachable(f"cannot reach the worker at {address}: the name {host} is not known") from None
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    if "%" in host:  # an IPv6 address with its interface, which the lookup would leave out
        return [join_address(host, port)]
    return list(dict.fromkeys(join_address(str(entry[4][0]), port) for entry in found))


class Dialler:
    """Tries to connect several times side by side. TCP's own retries are too far apart for a link that comes and goes.

    Each try calls `method`, and `on_end` when it is over. Only one thread may use a dialler.
    """

    def __init__(
        self, address: str, key: Key, method: str, headers: Any, seconds: float, on_end: Callable[[], None]
    ) -> None:
        self.address = address
        self.failure: grpc.StatusCode | None = None  # of the latest try that failed
        self._key = key
        self._method = method
        self._headers = headers
        self._seconds = seconds
        self._on_end = on_end
        self._tries: dict[grpc.Future, grpc.Channel] = {}

    def try_again(self) -> None:
        channel = open_channel(self.address, self._key)
        call = getattr(stub(channel), self._method).future(wire.messages.Empty(), self._seconds, self._headers)
        self._tries[call] = channel
        call.add_done_callback(lambda _: self._on_end())

    def answer(self) -> tuple[grpc.Channel, wire.Message] | None:
        """The channel and the reply of a try that got through, if there is one. The other tries then end."""
        for call in [call for call in self._tries if call.done()]:
            channel = self._tries.pop(call)
            if call.code() == grpc.StatusCode.OK:
                self.hang_up()
                return channel, call.result()
            self.failure = call.code()
            channel.close()
        return None

    def hang_up(self) -> None:
        while self._tries:
            self._tries.popitem()[1].close()


def dial(
    address: str,
    key: Key,
    seconds: float = CONNECT_SECONDS,
    *,
    insistent: bool = True,
    cancelled: Callable[[], bool] = lambda: False,
) -> tuple[grpc.Channel, str]:
    """Return a channel to a worker of this cluster and protocol at IP:PORT, and that worker's release.

    With `insistent`, a further try starts twice a second while the earlier ones are still waiting.
    """
    ended = threading.Event()
    dialler = Dialler(address, key, "Hello", None, seconds, ended.set)
    due = time.monotonic() + RETRY_SECONDS
    try:
        dialler.try_again()
        while not (answer := dialler.answer()):
            if cancelled():
                raise Cancelled
            if dialler.failure:
                raise _diagnose(address, key, dialler.failure)
            if insistent and time.monotonic() >= due:
                due = time.monotonic() + RETRY_SECONDS
                dialler.try_again()
            ended.wait(0.05)
    finally:
        dialler.hang_up()
    channel, greeting = answer
    if mismatch := wire.version_problem(f"at {address}", greeting.protocol, wire.PROTOCOL):
        channel.close()
        raise ProtocolMismatch(mismatch)
    return channel, wire.printable(greeting.release, wire.MAX_NAME)


def fetch_keys(address: str, ring: KeyRing) -> KeyRing:
    """Ask for the keys of a worker whose main key this machine lacks. It gives them to a holder of any other.

    The result is empty if the two have no key in common.
    """
    offer = wire.messages.Keys(keys=ring.texts, revoked=ring.revoked)
    for key in ring.keys:
        with open_channel(address, key, by_tag=True) as channel:
            try:
                reply = stub(channel).ShareKeys(offer, CONNECT_SECONDS, new_headers())
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise NoAnswer(f"cannot reach the worker at {address}: no answer") from None
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:  # its words say which side to upgrade
                    raise ProtocolMismatch(wire.printable(error.details() or "")) from None
                continue
        return KeyRing.parse(reply.keys, reply.revoked)
    return KeyRing()


def _diagnose(address: str, key: Key, code: grpc.StatusCode) -> WorkerUnreachable:
    """gRPC reports a wrong key much as it does a closed port, so this looks at the certificate. It sends no secret."""
    failed = f"cannot reach the worker at {address}: "
    if address.startswith(UNIX):
        return NoAnswer(failed, "no answer")
    silence = NoAnswer(
        failed,
        "no answer",
        remedy="check that the device is awake and on this network, and that no firewall blocks the port",
    )
    stranger = WorkerUnreachable(failed, "what listens there is not an sdnet worker", remedy="check the port")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return silence
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return WorkerUnreachable(failed, "it has too many calls open")
    try:
        connection = socket.create_connection(split_address(address), 1.5)
    except ConnectionRefusedError:
        return WorkerUnreachable(
            failed,
            "nothing listens there",
            remedy="start the worker on that device",
            usage="start `sdnet serve-worker` on that device, which prints its address",
        )
    except TimeoutError:
        return silence
    except OSError as error:
        remedy = "check the address, and that both devices are on one network"
        return NoAnswer(failed, str(error.strerror).lower(), remedy=remedy)
    try:
        certificate = _certificate_of(connection)
    except TimeoutError:
        return silence
    except OSError:
        return stranger
    if is_of_this_cluster(certificate, key):
        return NoAnswer(failed, "the connection failed, though the worker is there", remedy="check the link")
    if is_of_another_cluster(certificate, key):
        refusal = OtherKey(failed, "it has another cluster's key", remedy=JOIN_REMEDY, usage=JOIN_USAGE)
        refusal.certificate = certificate
        return refusal
    return stranger


def _certificate_of(connection: socket.socket) -> bytes:
    """The peer's certificate, unverified. The connection is closed afterwards."""
    import ssl  # imported late, since only a failure needs it

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with connection, context.wrap_socket(connection) as secured:
        return secured.getpeercert(binary_form=True) or b""
