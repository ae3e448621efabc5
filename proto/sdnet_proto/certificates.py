"""The certificates for mutual TLS. This module is slow to import, and a machine that works alone needs none.

Every machine derives the same certificate authority from a key of the cluster, and signs its own certificate with it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sdnet_proto.key import MAX_KEYS, Key

# Workers are dialled by address, so the certificate of every worker's main key bears this one name.
NODE_NAME = "node.sdnet.invalid"
_AUTHORITY_NAME = "sdnet cluster"
# gRPC's TLS library does not take Ed25519. This is the order of the P-256 group.
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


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


def is_signed_by(certificate_der: bytes, key: Key) -> bool | None:
    """Whether the key signed the certificate. It is None if the certificate is not an sdnet node's at all."""
    try:
        certificate = x509.load_der_x509_certificate(certificate_der)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(identity(key).authority))
    except InvalidSignature:
        return False
    except (ValueError, TypeError):
        return None
    return True
