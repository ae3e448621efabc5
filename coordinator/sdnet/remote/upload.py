"""Reading weights into messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from sdnet_proto.errors import GraphError, SdnetError
from sdnet_proto.weights import FileSpan, Weight
from sdnet_proto.wire import FRAME_BYTES, Message, messages


def changed_file(path: object) -> SdnetError:
    return SdnetError(f"{path} was changed, moved or deleted while it was in use; load the model again")


def _pieces(weight: Weight, offset: int) -> Iterator[bytes]:
    """Files are read and not mapped: one that shrinks would otherwise kill the coordinator."""
    location, size = weight.location, weight.stored_bytes
    if location is None:
        raise GraphError(f"the weight {weight.digest[:12]} is not on this machine")
    if not isinstance(location, FileSpan):
        if len(location) != size:
            raise GraphError(f"the weight {weight.digest[:12]} has {len(location)} bytes, not {size}")
        yield from (bytes(location[start : start + FRAME_BYTES]) for start in range(offset, size, FRAME_BYTES))
        return
    try:
        with open(location.path, "rb") as file:
            file.seek(location.offset + offset)
            for start in range(offset, size, FRAME_BYTES):
                length = min(FRAME_BYTES, size - start)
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
    """Each weight from its offset on. Small ones share a message."""
    request, filled = messages.Request(), 0
    for digest, offset in offsets.items():
        for data in _pieces(weights[digest], offset):
            if filled and filled + len(data) > FRAME_BYTES:
                yield request
                on_sent(filled)
                request, filled = messages.Request(), 0
            request.weights.pieces.add(digest=bytes.fromhex(digest), offset=offset, data=data)
            offset, filled = offset + len(data), filled + len(data)
    request.weights.last = True
    on_sent(filled)  # before the worker can answer
    yield request
