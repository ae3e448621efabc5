"""Opening a connection to a worker, and saying why that failed."""

from __future__ import annotations

import socket
import ssl

from sdnet.remote.errors import WorkerUnreachable
from sdnet_proto import wire
from sdnet_proto.addresses import join_address, split_address
from sdnet_proto.authority import is_of_another_cluster
from sdnet_proto.channel import grpc, open_channel, stub
from sdnet_proto.key import Key

CONNECT_SECONDS = 4.0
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


def dial(address: str, key: Key, seconds: float = CONNECT_SECONDS) -> tuple[grpc.Channel, str]:
    """A channel to a worker of our cluster and protocol at IP:PORT, and that worker's release."""
    host, port = split_address(address)
    channel = open_channel(host, port, key)
    try:
        greeting = stub(channel).Hello(wire.messages.Empty(), timeout=seconds)
    except grpc.RpcError as error:
        channel.close()
        reason = _diagnose(host, port, key, error.code())
        raise WorkerUnreachable(f"cannot reach the worker at {address}: {reason}") from None
    if problem := wire.version_problem(f"at {address}", greeting.protocol):
        channel.close()
        raise WorkerUnreachable(problem)
    return channel, wire.printable(greeting.release, wire.MAX_NAME)


def _diagnose(host: str, port: int, key: Key, code: grpc.StatusCode) -> str:
    """gRPC reports a wrong key much as it does a closed port, so look at the certificate. Nothing of ours is sent."""
    silent = "no answer. Check that the device is awake and on this network, and that no firewall blocks the port"
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return silent
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return "it has too many calls open"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        connection = socket.create_connection((host, port), 1.5)
    except ConnectionRefusedError:
        return "nothing listens there. Start `sdnet serve-worker` on that device; it prints its address"
    except TimeoutError:
        return silent
    except OSError as error:
        return f"{str(error.strerror).lower()}. Check the address, and that both devices are on one network"
    stranger = "what listens there is not an sdnet worker. Check the port"
    try:
        with connection, context.wrap_socket(connection) as secured:
            certificate = secured.getpeercert(binary_form=True) or b""
    except OSError:
        return stranger
    return f"it has another cluster's key; {JOIN_REMEDY}" if is_of_another_cluster(certificate, key) else stranger
