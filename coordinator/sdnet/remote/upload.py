"""Reading weights into messages."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping

from sdnet_proto.errors import GraphError, SdnetError
from sdnet_proto.sizes import KIB
from sdnet_proto.weights import FileSpan, Weight
from sdnet_proto.wire import FRAME_BYTES, Message, messages

_LEAST_BYTES = 32 * KIB
_MESSAGE_SECONDS = 0.1


def changed_file(path: object) -> SdnetError:
    return SdnetError(f"{path} was changed, moved or deleted while it was in use; load the model again")


def _pieces(weight: Weight, offset: int, room: Callable[[], int]) -> Iterator[bytes]:
    """Files are read and not mapped: one that shrinks would otherwise kill the coordinator."""
    location, size = weight.location, weight.stored_bytes
    if location is None:
        raise GraphError(f"the weight {weight.digest[:12]} is not on this machine")
    if not isinstance(location, FileSpan):
        if len(location) != size:
            raise GraphError(f"the weight {weight.digest[:12]} has {len(location)} bytes, not {size}")
        while data := bytes(location[offset : offset + room()]):
            offset += len(data)
            yield data
        return
    try:
        with open(location.path, "rb") as file:
            file.seek(location.offset + offset)
            while length := min(room(), size - offset):
                offset += length
                if len(data := file.read(length)) < length:
                    raise changed_file(location.path)
                yield data
    except FileNotFoundError:
        raise changed_file(location.path) from None
    except OSError as error:
        raise SdnetError(f"cannot read {location.path}: {error.strerror}") from None


def weight_requests(
    weights: Mapping[str, Weight], offsets: Mapping[str, int], on_sent: Callable[[int], None]
) -> Iterator[Message]:
    """Each weight from its offset on. Small ones share a message.

    A worker keeps whole messages only, so they start small and grow with the link's rate: a link that is up for two
    seconds at a time must still carry some.
    """
    request, filled, sent, size, began = messages.Request(), 0, 0, _LEAST_BYTES, time.perf_counter()

    def room() -> int:
        return size - filled

    for digest, offset in offsets.items():
        for data in _pieces(weights[digest], offset, room):
            request.weights.pieces.add(digest=bytes.fromhex(digest), offset=offset, data=data)
            offset, filled = offset + len(data), filled + len(data)
            if not room():
                yield request
                on_sent(filled)
                sent += filled
                share = _MESSAGE_SECONDS / max(time.perf_counter() - began, 8 * _MESSAGE_SECONDS)
                request, filled, size = messages.Request(), 0, min(max(int(sent * share), _LEAST_BYTES), FRAME_BYTES)
    request.weights.last = True
    on_sent(filled)  # before the worker can answer
    yield request
