"""The messages of sdnet.proto, the protocol's version, and reports as messages.

The classes are built from a descriptor set. Generated code would refuse a protobuf or grpcio older than its
generator, and Termux cannot choose its versions.
"""

from __future__ import annotations

import dataclasses
import hashlib
import socket
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from sdnet_proto.errors import UNPRINTABLE
from sdnet_proto.sizes import MIB

# Raise this whenever the messages, the operations or the kinds of weight change. Only equal numbers work together.
PROTOCOL = 2
FRAME_BYTES = MIB
MAX_MESSAGE_BYTES = 8 * MIB
MAX_NAME = 63
TAB_HOST_PREFIX = "tab-"  # begins the host of a worker whose device is a browser tab on another machine
PROTOCOL_HEADER = "sdnet-protocol"
COORDINATOR_HEADER = "sdnet-coordinator"

Message = Any
Report = TypeVar("Report")


def _load() -> Any:
    files = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("sdnet.binpb").read_bytes())
    return descriptor_pool.DescriptorPool().AddSerializedFile(files.file[0].SerializeToString())


_FILE = _load()
SERVICE = _FILE.services_by_name["Worker"]
messages: Any = SimpleNamespace(
    **{name: message_factory.GetMessageClass(kind) for name, kind in _FILE.message_types_by_name.items()}
)


def _sent_fields(report: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(report) if field.metadata.get("is_sent", True)]


def pack(report: Any) -> Message:
    """Turn a flat dataclass of reports.py into the message of the same name."""
    return getattr(messages, type(report).__name__)(**{name: getattr(report, name) for name in _sent_fields(report)})


def unpack(kind: type[Report], message: Message, **given: Any) -> Report:
    """Turn a message into the dataclass with the same fields. The fields in `given` are not read from the message."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return printable(value)
        return value if isinstance(value, int | float) else tuple(map(plain, value))

    names = (name for name in _sent_fields(kind) if name not in given)
    return kind(**{name: plain(getattr(message, name)) for name in names}, **given)


def printable(text: str, limit: int = 2000) -> str:
    """Make text from another machine into one line that cannot drive a terminal."""
    return UNPRINTABLE.sub(" ", text[:limit]).replace("\n", " ")


@cache
def release() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("sdnet")
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def host_identity() -> str:
    """An id that is equal for all processes on one running system, whatever their containers and addresses."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        import psutil  # slow to import

        try:
            boot = f"{socket.gethostname()} {psutil.virtual_memory().total}"
        except OSError:
            boot = socket.gethostname()
    return hashlib.sha256(boot.encode()).hexdigest()[:16]


def version_problem(worker: str, worker_protocol: int, coordinator_protocol: int) -> str | None:
    """The sentence that says which side to upgrade, or None if the two can work together."""
    if worker_protocol == coordinator_protocol:
        return None
    older = "that worker" if worker_protocol < coordinator_protocol else "the coordinator (this machine)"
    return (
        f"the worker {worker} speaks protocol {worker_protocol} and the coordinator speaks {coordinator_protocol}: "
        f"upgrade sdnet on {older}"
    )
