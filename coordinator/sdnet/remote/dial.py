"""Opening a connection to a worker, and saying why that failed."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sdnet.remote.errors import NoAnswer, OtherKey, WorkerUnreachable
from sdnet_proto import wire
from sdnet_proto.addresses import join_address, split_address
from sdnet_proto.authority import is_of_another_cluster, is_of_this_cluster
from sdnet_proto.channel import grpc, open_channel, stub
from sdnet_proto.errors import Cancelled
from sdnet_proto.key import Key

CONNECT_SECONDS = 4.0
RETRY_SECONDS = 0.5
JOIN_REMEDY = "run `sdnet key` on the worker's machine, and then `sdnet join KEY` on this one"


def resolve(address: str) -> list[str]:
    """Every IP:PORT that an address stands for. A name with several, as in Kubernetes, may be several workers."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise WorkerUnreachable(f"cannot reach the worker at {address}: the name {host} is not known") from None
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return list(dict.fromkeys(join_address(host if "%" in host else str(entry[4][0]), port) for entry in found))


class Dialler:
    """Tries to connect several times side by side. TCP's own retries are too far apart for a link that comes and goes.

    Each try calls `method`, and `on_end` when it is over. For one thread.
    """

    def __init__(
        self, address: str, key: Key, method: str, headers: Any, seconds: float, on_end: Callable[[], None]
    ) -> None:
        self.address = address
        self.failure: grpc.StatusCode | None = None  # of the latest try that failed
        self._key, self._method, self._headers, self._seconds, self._on_end = key, method, headers, seconds, on_end
        self._tries: dict[grpc.Future, grpc.Channel] = {}

    def try_again(self) -> None:
        channel = open_channel(*split_address(self.address), self._key)
        call = getattr(stub(channel), self._method).future(wire.messages.Empty(), self._seconds, self._headers)
        self._tries[call] = channel
        call.add_done_callback(lambda _: self._on_end())

    def answer(self) -> tuple[grpc.Channel, wire.Message] | None:
        """Of a try that got through. The others then end."""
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
    """A channel to a worker of our cluster and protocol at IP:PORT, and that worker's release."""
    ended = threading.Event()
    dialler, due = Dialler(address, key, "Hello", None, seconds, ended.set), time.monotonic() + RETRY_SECONDS
    try:
        dialler.try_again()
        while not (answer := dialler.answer()):
            if cancelled():
                raise Cancelled
            if dialler.failure:
                raise _unreachable(address, key, dialler.failure)
            if insistent and time.monotonic() >= due:
                due = time.monotonic() + RETRY_SECONDS
                dialler.try_again()
            ended.wait(0.05)
    finally:
        dialler.hang_up()
    channel, greeting = answer
    if problem := wire.version_problem(f"at {address}", greeting.protocol):
        channel.close()
        raise WorkerUnreachable(problem)
    return channel, wire.printable(greeting.release, wire.MAX_NAME)


def _unreachable(address: str, key: Key, code: grpc.StatusCode) -> WorkerUnreachable:
    kind, reason = _diagnose(*split_address(address), key, code)
    return kind(f"cannot reach the worker at {address}: {reason}")


def _diagnose(host: str, port: int, key: Key, code: grpc.StatusCode) -> tuple[Callable[[str], WorkerUnreachable], str]:
    """gRPC reports a wrong key much as it does a closed port, so look at the certificate. Nothing of ours is sent."""
    silent = "no answer. Check that the device is awake and on this network, and that no firewall blocks the port"
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return NoAnswer, silent
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return WorkerUnreachable, "it has too many calls open"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        connection = socket.create_connection((host, port), 1.5)
    except ConnectionRefusedError:
        return (
            WorkerUnreachable,
            "nothing listens there. Start `sdnet serve-worker` on that device; it prints its address",
        )
    except TimeoutError:
        return NoAnswer, silent
    except OSError as error:
        return NoAnswer, f"{str(error.strerror).lower()}. Check the address, and that both devices are on one network"
    stranger = "what listens there is not an sdnet worker. Check the port"
    try:
        with connection, context.wrap_socket(connection) as secured:
            certificate = secured.getpeercert(binary_form=True) or b""
    except TimeoutError:
        return NoAnswer, silent
    except OSError:
        return WorkerUnreachable, stranger
    if is_of_this_cluster(certificate, key):
        return NoAnswer, "the connection failed, though the worker is there. Check the link"
    if is_of_another_cluster(certificate, key):
        return partial(OtherKey, certificate=certificate), f"it has another cluster's key; {JOIN_REMEDY}"
    return WorkerUnreachable, stranger
