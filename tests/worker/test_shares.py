"""A worker's side of a run that sends and receives, also with a coordinator that gets it wrong."""

from contextlib import closing

import numpy as np
import pytest

from sdnet.context import Context
from sdnet.remote import ShareRun
from sdnet_proto.errors import GraphError
from sdnet_proto.failures import ProtocolError
from sdnet_proto.framing import Assembler, framed
from sdnet_proto.graph import Builder
from sdnet_proto.transformer_ops import Receive, Send
from sdnet_proto.wire import messages
from support.small_graphs import F32, SHAPE, X, affine, assert_close


def trading():
    b = Builder("unet")
    x = b.input("x", SHAPE)
    own = b.apply(Send(), twice := x + x)
    return b.finish(own=own, y=twice + b.apply(Receive("theirs", SHAPE)))


def answered(client, answer):
    """The peer answers only once it has heard, so the value must leave in the middle of the run."""
    heard = Assembler({"own": SHAPE})
    with closing(ShareRun(client.graph(trading(), F32), {"x": X}, None, (), Context())) as run:

        def on_sent(frame):
            if heard.add([frame]):
                for request in framed(messages.Request, {"theirs": answer(heard.tensors["own"])}):
                    run.offer(request.frames[0])

        return run.result(on_sent)


def test_a_value_leaves_before_the_peers_has_come(client):
    assert_close(answered(client, lambda own: own + 1), 4 * X + 1)


def test_a_peers_value_of_the_wrong_size_is_refused_and_the_worker_goes_on(client):
    with pytest.raises(ProtocolError, match="'theirs' do not make a tensor"):
        answered(client, lambda own: np.concatenate([own, own]))
    assert_close(client.graph(affine(2), F32).run({"x": X}), 2 * X)


def test_a_graph_may_neither_read_what_it_sends_nor_keep_what_it_receives():
    b = Builder("unet")
    sent = b.apply(Send(), b.input("x", SHAPE))
    with pytest.raises(GraphError, match="reads a value that is sent"):
        b.finish(y=sent + sent)
    with pytest.raises(GraphError):
        b.apply(Receive("theirs", SHAPE, "job"))
