"""The connection between a worker and its device process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sdnet_worker.pipe import Pipe


def test_arrays_of_any_size_and_order_arrive_whole():
    large = np.random.default_rng(0).standard_normal((1, 1200, 1100, 3), np.float32)
    frozen = np.frombuffer(large.tobytes(), np.float32)
    sent = {"large": large, "small": large[0, 0].copy(), "strided": large[:, ::2], "turned": large.T, "frozen": frozen}
    near, far = map(Pipe, socket.socketpair())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (near.send("done", sent), near.send("alive")))
        (kind, received), following = far.receive(), far.receive()
    assert (kind, following) == ("done", ("alive",))
    assert all(np.array_equal(received[name], array) for name, array in sent.items())
