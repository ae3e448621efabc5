"""gRPC channels and servers. Over TCP they always use mutual TLS.

A local worker's Unix socket has no TLS, since it lies in a folder that only its user can enter.
"""

from __future__ import annotations

import os

# gRPC reads these when it is first imported. It would print each failed handshake, which sdnet words better, and
# stall each start of a subprocess in its fork handlers.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import grpc

from sdnet_proto.addresses import join_address, split_address
from sdnet_proto.key import Key
from sdnet_proto.wire import FRAME_BYTES, MAX_MESSAGE_BYTES, SERVICE, messages

UNIX = "unix:"  # begins the address of a Unix socket, which only a local worker has
MAX_CALLS = 512  # open at once on a worker; each has a thread
_STREAMING = ("Attend", "Work")
_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.lookahead_bytes", 4 * FRAME_BYTES),
]


def is_of_this_cluster(certificate_der: bytes, key: Key) -> bool:
    """Whether the key signed this certificate. It tells which key to try, and authenticates nobody."""
    from sdnet_proto.certificates import is_signed_by

    return is_signed_by(certificate_der, key) is True


def is_of_another_cluster(certificate_der: bytes, key: Key) -> bool:
    """Whether this is an sdnet node's certificate that the key did not sign. It serves only to word an error."""
    from sdnet_proto.certificates import is_signed_by

    return is_signed_by(certificate_der, key) is False


def open_channel(address: str, key: Key, *, by_tag: bool = False) -> grpc.Channel:
    """Open a channel with a connection of its own, so that a heartbeat never queues behind an upload.

    `key` must be the worker's main key, or with `by_tag` any key that it holds.
    """
    options = [*_COMMON, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    if address.startswith(UNIX):
        return grpc.insecure_channel(address, options)
    from sdnet_proto.certificates import identity

    host, port = split_address(address)
    own = identity(key, by_tag)
    credentials = grpc.ssl_channel_credentials(own.authority, own.private_key, own.certificate)
    target = f"{'ipv6' if ':' in host else 'ipv4'}:{join_address(host, port)}"
    return grpc.secure_channel(target, credentials, [*options, ("grpc.ssl_target_name_override", own.name)])


def stub(channel: grpc.Channel) -> Any:
    """An object with a callable for each method of the service."""
    callables = {}
    for method in SERVICE.methods:
        make_callable = channel.stream_stream if method.name in _STREAMING else channel.unary_unary
        callables[method.name] = make_callable(
            f"/{SERVICE.full_name}/{method.name}",
            request_serializer=getattr(messages, method.input_type.name).SerializeToString,
            response_deserializer=getattr(messages, method.output_type.name).FromString,
        )
    return SimpleNamespace(**callables)


def open_server(handlers: Mapping[str, Callable[..., Any]], *, silent_seconds: float | None) -> grpc.Server:
    """The server drops a connection that answers no ping for `silent_seconds`. With None, it waits for ever."""
    options = [*_COMMON, ("grpc.so_reuseport", 0), ("grpc.server_handshake_timeout_ms", 20_000)]
    if silent_seconds is None:
        options += [(name, (1 << 31) - 1) for name in ("grpc.keepalive_time_ms", "grpc.http2.ping_timeout_ms")]
    else:
        answer_ms = int(silent_seconds * 750)
        options += [
            ("grpc.keepalive_time_ms", int(silent_seconds * 250)),
            # This one notices a peer whose system has stopped acknowledging packets, as when a link is cut.
            ("grpc.keepalive_timeout_ms", answer_ms),
            # A frozen peer's system still acknowledges them. Only this one notices, and its default is a minute.
            ("grpc.http2.ping_timeout_ms", answer_ms),
            ("grpc.http2.max_pings_without_data", 0),
        ]
    methods = {}
    for method in SERVICE.methods:
        streams = method.name in _STREAMING
        make_handler = grpc.stream_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        methods[method.name] = make_handler(
            handlers[method.name],
            request_deserializer=getattr(messages, method.input_type.name).FromString,
            response_serializer=getattr(messages, method.output_type.name).SerializeToString,
        )
    return grpc.server(
        ThreadPoolExecutor(MAX_CALLS, "rpc"),
        [grpc.method_handlers_generic_handler(SERVICE.full_name, methods)],
        options=options,
        maximum_concurrent_rpcs=MAX_CALLS,
    )


def _certificates(keys: Sequence[Key]) -> grpc.ServerCertificateConfiguration:
    from sdnet_proto.certificates import identity

    identities = [identity(keys[0], False), *(identity(key, True) for key in keys)]
    return grpc.ssl_server_certificate_configuration(
        [(each.private_key, each.certificate) for each in identities], b"".join(each.authority for each in identities)
    )


def listen(server: grpc.Server, host: str, port: int, keys: Callable[[], Sequence[Key]]) -> int | None:
    """Return the port that was bound, or None. `keys` is called at each handshake, and lists the main key first."""
    served = keys()

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served
        before = served
        served = keys()
        return None if served == before else _certificates(served)

    credentials = grpc.dynamic_ssl_server_credentials(
        _certificates(served), renewed, require_client_authentication=True
    )
    try:
        return server.add_secure_port(join_address(host, port), credentials) or None
    except RuntimeError:
        return None
