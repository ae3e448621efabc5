"""A link between two tap devices, with a delay, a rate and seeded loss. netns.py runs it as a process.

Not every kernel has netem, and a firewall's drop on the sending host is reported to TCP, which no radio's is.
SIGUSR1 cuts the link and SIGUSR2 restores it. The process ends when its standard input closes.
"""

import fcntl
import os
import random
import select
import signal
import struct
import sys
import time
from collections import deque
from contextlib import suppress

QUEUE_SECONDS = 0.1  # what an access point buffers before it drops


class Medium:
    """The air that several of these processes share. A file holds the time at which it is next free."""

    def __init__(self, path):
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def reserve(self, now, seconds):
        """Takes the next turn, and returns the time at which it ends."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        [free_at] = struct.unpack("d", os.pread(self._file, 8, 0) or bytes(8))
        end = max(free_at, now) + seconds
        os.pwrite(self._file, struct.pack("d", end), 0)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return end


def relay(taps, round_trip, loss, bits_per_second, seed, medium):
    chance, cut = random.Random(seed), False
    flying, free_at = {tap: deque() for tap in taps}, dict.fromkeys(taps, 0.0)
    flying_bytes = dict.fromkeys(taps, 0)
    other = dict(zip(taps, reversed(taps), strict=True))

    def switch(number, _):
        nonlocal cut
        cut = number == signal.SIGUSR1

    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, switch)
    print("ready", flush=True)
    while True:
        due = min((queue[0][0] for queue in flying.values() if queue), default=None)
        wait = None if due is None else max(due - time.monotonic(), 0.001)
        readable = select.select([0, *taps], [], [], wait)[0]
        if 0 in readable:
            return
        now = time.monotonic()
        for tap in readable:
            with suppress(BlockingIOError):
                for _ in range(256):
                    frame = os.read(tap, 65536)
                    # On a shared medium each sender has a queue of its own, which the others' frames do not fill.
                    queued = 8 * flying_bytes[tap] / bits_per_second if medium else free_at[tap] - now
                    if not cut and queued < QUEUE_SECONDS and chance.random() >= loss:
                        seconds = 8 * len(frame) / bits_per_second
                        free_at[tap] = medium.reserve(now, seconds) if medium else max(free_at[tap], now) + seconds
                        flying_bytes[tap] += len(frame)
                        flying[tap].append((free_at[tap] + round_trip / 2, frame))
        for tap, queue in flying.items():
            while queue and queue[0][0] <= now:
                _, frame = queue.popleft()
                flying_bytes[tap] -= len(frame)
                with suppress(OSError):  # that end is not up yet
                    os.write(other[tap], frame)


if __name__ == "__main__":
    relay([int(fd) for fd in sys.argv[1:3]], *map(float, sys.argv[3:7]), sys.argv[7] and Medium(sys.argv[7]))
