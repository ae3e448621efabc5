"""gRPC channels and servers under mutual TLS. There is no insecure mode.

Every machine derives the same certificate authority from a key of the cluster, and signs its own certificate with it.
"""

from __future__ import annotations

import os

# gRPC reads these when it is first imported. It would print each failed handshake, which sdnet words better, and
# stall each start of a subprocess in its fork handlers.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sdnet_proto.addresses import join_address
from sdnet_proto.key import MAX_KEYS, Key
from sdnet_proto.wire import FRAME_BYTES, MAX_MESSAGE_BYTES, SERVICE, messages

# Workers are dialled by address, so the certificate of every worker's main key bears this one name.
NODE_NAME = "node.sdnet.invalid"
_AUTHORITY_NAME = "sdnet cluster"
# gRPC's TLS library does not take Ed25519. This is the order of the P-256 group.
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
MAX_CALLS = 512  # open at once on a worker; each has a thread
_STREAMING = ("Attend", "Work")
_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.lookahead_bytes", 4 * FRAME_BYTES),
]


@dataclass(frozen=True)
class TlsIdentity:
    """A node's name, and its credentials in PEM, which are never written to disk."""

    name: str
    authority: bytes
    certificate: bytes
    private_key: bytes = field(repr=False)


def _authority_key(key: Key) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(key.derive("authority")) % (_ORDER - 1) + 1, ec.SECP256R1())


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _certificate(
    name: str, subject: ec.EllipticCurvePrivateKey, issuer: str, signer: ec.EllipticCurvePrivateKey
) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=_named(issuer),
        subject_name=_named(name),
        public_key=subject.public_key(),
        serial_number=x509.random_serial_number(),
        # Valid whatever a device's clock says: the key is the credential, and a date would add nothing.
        not_valid_before=datetime(1969, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 1, 1, tzinfo=UTC),
    ).add_extension(x509.BasicConstraints(ca=subject is signer, path_length=None), critical=True)
    if subject is not signer:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


@lru_cache(maxsize=4 * MAX_KEYS)
def identity(key: Key, by_tag: bool = False) -> TlsIdentity:
    """This process's credentials under a key.

    With `by_tag`, the names contain the key's tag. A caller asks for such a name to pick one of a worker's keys.
    """
    name = f"{key.tag}.{NODE_NAME}" if by_tag else NODE_NAME
    issuer = f"{_AUTHORITY_NAME} {key.tag}" if by_tag else _AUTHORITY_NAME
    authority = _authority_key(key)
    own = ec.generate_private_key(ec.SECP256R1())
    private = own.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    root = _certificate(issuer, authority, issuer, authority)
    return TlsIdentity(name, root, _certificate(name, own, issuer, authority), private)


def _signed(certificate_der: bytes, key: Key) -> bool | None:
    """Whether the key signed the certificate. It is None if the certificate is not an sdnet node's at all."""
    try:
        certificate = x509.load_der_x509_certificate(certificate_der)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(identity(key).authority))
    except InvalidSignature:
        return False
    except (ValueError, TypeError):
        return None
    return True


def is_of_another_cluster(certificate_der: bytes, key: Key) -> bool:
    """Whether this is an sdnet node's certificate that the key did not sign. It serves only to word an error."""
    return _signed(certificate_der, key) is False


def is_of_this_cluster(certificate_der: bytes, key: Key) -> bool:
    """Whether the key signed this certificate. It tells which key to try, and authenticates nobody."""
    return _signed(certificate_der, key) is True


def open_channel(host: str, port: int, key: Key, *, by_tag: bool = False) -> grpc.Channel:
    """Open a channel with a TCP connection of its own, so that a heartbeat never queues behind an upload.

    `key` must be the worker's main key, or with `by_tag` any key that it holds.
    """
    own = identity(key, by_tag)
    credentials = grpc.ssl_channel_credentials(own.authority, own.private_key, own.certificate)
    options = [
        *_COMMON,
        ("grpc.ssl_target_name_override", own.name),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
    ]
    return grpc.secure_channel(f"{'ipv6' if ':' in host else 'ipv4'}:{join_address(host, port)}", credentials, options)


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
