"""Connecting to a worker by whichever of this machine's keys it holds, and sharing keys with it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from sdnet.remote.client import WorkerClient, new_headers
from sdnet.remote.dial import CONNECT_SECONDS
from sdnet.remote.errors import NoAnswer, OtherKey, WorkerLost
from sdnet_proto.addresses import split_address
from sdnet_proto.authority import is_of_this_cluster
from sdnet_proto.channel import grpc, open_channel, stub
from sdnet_proto.key import Key, KeyRing
from sdnet_proto.membership import Membership
from sdnet_proto.wire import messages

KEY_GIVEN_UP = "this machine no longer has its key"


def connect(address: str, membership: Membership, likely_tag: str, **dialling: Any) -> WorkerClient:
    """The worker at IP:PORT, with which keys have been shared. The key with `likely_tag` is tried first."""
    ring = membership.ring
    try:
        client = WorkerClient(address, ring.with_tag(likely_tag) or ring.keys[0], **dialling)
    except OtherKey as refusal:
        key = _signer(refusal.certificate, ring)
        if key is None:
            _ask_for_keys(address, membership)
            key = _signer(refusal.certificate, membership.ring)
        if key is None:
            raise
        client = WorkerClient(address, key, **dialling)
    try:
        share_keys(client, membership)
    except BaseException:
        client.close()
        raise
    if not client.alive:
        raise NoAnswer(f"cannot use the worker at {address}: the connection closed")
    return client


def share_keys(client: WorkerClient, membership: Membership) -> None:
    """A worker that was reached by a key that this machine has since given up is told nothing, and is dropped."""
    ring = membership.current()
    if client.key not in ring.keys:
        client.drop(KEY_GIVEN_UP)
        return
    with suppress(WorkerLost):
        membership.learn(client.share_keys(ring))


def _signer(certificate: bytes, ring: KeyRing) -> Key | None:
    return next((key for key in ring.keys if is_of_this_cluster(certificate, key)), None)


def _ask_for_keys(address: str, membership: Membership) -> None:
    """This machine lacks the worker's main key. The worker gives it to whoever holds one of its others."""
    ring = membership.current()
    offer = messages.Keys(keys=ring.texts, revoked=ring.revoked)
    for key in ring.keys:
        with open_channel(*split_address(address), key, by_tag=True) as channel:
            try:
                reply = stub(channel).ShareKeys(offer, CONNECT_SECONDS, new_headers())
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise NoAnswer(f"cannot reach the worker at {address}: no answer") from None
                continue
        membership.learn(KeyRing.parse(reply.keys, reply.revoked))
        return
