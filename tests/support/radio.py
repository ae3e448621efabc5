"""A link between two tap devices, with a delay, a rate and seeded loss. netns.py runs it as a process.

Not every kernel has netem, and a firewall's drop on the sending host is reported to TCP, which no radio's is.
SIGUSR1 cuts the link and SIGUSR2 restores it. The process ends when its standard input closes.
"""

import os
import random
import select
import signal
import sys
import time
from collections import deque
from contextlib import suppress

QUEUE_SECONDS = 0.1  # what an access point buffers before it drops


def relay(taps, round_trip, loss, bits_per_second, seed):
    chance, cut = random.Random(seed), False
    flying, free_at = {tap: deque() for tap in taps}, dict.fromkeys(taps, 0.0)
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
                    if not cut and free_at[tap] - now < QUEUE_SECONDS and chance.random() >= loss:
                        free_at[tap] = max(free_at[tap], now) + 8 * len(frame) / bits_per_second
                        flying[tap].append((free_at[tap] + round_trip / 2, frame))
        for tap, queue in flying.items():
            while queue and queue[0][0] <= now:
                with suppress(OSError):  # that end is not up yet
                    os.write(other[tap], queue.popleft()[1])


if __name__ == "__main__":
    relay([int(fd) for fd in sys.argv[1:3]], *map(float, sys.argv[3:]))
