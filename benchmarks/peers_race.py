"""How peers.py runs its contenders: each in a process of its own, and in rounds that fit the card's memory.

Every process starts at once and *prepares*, which takes little of the card: it imports, writes files or compiles.
A round takes the families that fit together. Their contenders *load*, side by side, and are then timed in turns.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import queue
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from peers_cases import PORTABLE, UNETS, Entrant, card_gibibytes

PREPARING_GIBIBYTES = 5  # of the card, which diffusers takes at times while it compiles
FEWEST_TURNS, MOST_TURNS, SECONDS_FOR_TURNS = 3, 15, 6
BEGAN = time.monotonic()

Results = dict[Entrant, dict[str, Any]]


def note(text: str) -> None:
    print(f"[{time.monotonic() - BEGAN:3.0f} s] {text}", file=sys.stderr, flush=True)


def environment(home: Path, caches: Path) -> dict[str, str]:
    """Keeps the user's own home, caches and network out of a measurement."""
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    own = {name: str(caches / name.lower()) for name in names}
    return os.environ | own | {"SDNET_HOME": str(home), "SDNET_INTERFACE": "127.0.0.1"}


class Contender:
    """The parent's end of one contender's process. It sends "load" or a row's name, and gets figures as JSON."""

    def __init__(self, entrant: Entrant, folder: Path) -> None:
        self.entrant = entrant
        self.samples: dict[str, list[Any]] = defaultdict(list)
        self.failed = False
        command = [sys.executable, *sys.argv, "--folder", str(folder), "--contender", json.dumps(entrant)]
        home = folder / "homes" / f"{entrant.family} {entrant}".replace(":", " ")
        own = environment(home, folder / "caches") | {"TORCHINDUCTOR_COMPILE_THREADS": "4", "TQDM_DISABLE": "1"}
        self._process = subprocess.Popen(command, env=own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._replies: queue.Queue[bool] = queue.Queue()
        self._awaited = 1  # it reports that it is prepared without being asked
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            for figure, value in json.loads(line).items():
                self.samples[figure].append(value)
            self._replies.put(True)
        self._replies.put(False)

    @property
    def is_preparing(self) -> bool:
        return "preparing" not in self.samples and self._process.poll() is None

    def send(self, request: str) -> None:
        assert self._process.stdin
        self._awaited += 1
        with suppress(BrokenPipeError):  # `wait` reports it
            os.write(self._process.stdin.fileno(), f"{request}\n".encode())

    def wait(self, deadline: float) -> None:
        """One that has failed says why on standard error. One that is late is ended, so that it disturbs nobody."""
        while self._awaited and not self.failed:
            self._awaited -= 1
            try:
                problem = "" if self._replies.get(timeout=max(0, deadline - time.monotonic())) else "has failed"
            except queue.Empty:
                problem = "is late"
            if problem:
                note(f"{self.entrant.family}: {self.entrant} {problem}")
                self.failed = True
                self.signal("kill")

    def processes(self) -> list[psutil.Process]:
        if self._process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def signal(self, method: str) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                getattr(process, method)()

    def figures(self) -> dict[str, Any]:
        """Medians, and the memory of its processes. `private` leaves out mapped files, which the system can drop."""
        figures = {
            figure: values[-1] if isinstance(values[-1], str) else statistics.median(values)
            for figure, values in self.samples.items()
        }
        with suppress(psutil.Error):
            memory = [process.memory_info() for process in self.processes()]
            figures["resident_bytes"] = sum(each.rss for each in memory)
            figures["private_bytes"] = sum(each.rss - getattr(each, "shared", 0) for each in memory)
        return figures | {"failed": self.failed, "samples": self.samples}

    def dismiss(self) -> list[psutil.Process]:
        """Tell it to end, and return the processes that will."""
        assert self._process.stdin
        processes = self.processes()
        self._process.stdin.close()
        return processes


def _end(contenders: Sequence[Contender], seconds: float) -> None:
    processes = [process for contender in contenders for process in contender.dismiss()]
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)
            process.kill()


def _free_gibibytes() -> float:
    """Other devices than NVIDIA's get one family at a time."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query)) / 1024


def _next_round(waiting: dict[str, list[Contender]], args: argparse.Namespace) -> list[str]:
    """The families that fit the card together, in their order. If none ever does, the first is tried alone."""
    deadline = time.monotonic() + args.patience
    while True:
        compiling = {
            family
            for family, contenders in waiting.items()
            if any(each.is_preparing and each.entrant.name == "diffusers" for each in contenders)
        }
        room = _free_gibibytes() - PREPARING_GIBIBYTES * len(compiling)
        chosen: list[str] = []
        for family, contenders in waiting.items():
            needed = sum(card_gibibytes(each.entrant, args.rows) for each in contenders)
            needed -= PREPARING_GIBIBYTES * (family in compiling)
            would_hold_up = family in compiling and family in UNETS and chosen  # a UNet compiles for minutes
            if needed <= room and not would_hold_up:
                chosen.append(family)
                room -= needed
        first = next(iter(waiting))
        if first in chosen:
            return chosen
        if ready := [family for family in chosen if family not in compiling]:
            return ready
        if compiling <= {first} or time.monotonic() > deadline:
            return [first]
        time.sleep(1)


def _load(contenders: Sequence[Contender], patience: float) -> None:
    """The portable back ends choose their kernels by timing them, so each gets the device to itself."""
    are_probes_on = os.environ.get("SDNET_PROBE_SECONDS") != "0"
    probing = [each for each in contenders if each.entrant.device in PORTABLE and are_probes_on]
    for group in ([each for each in contenders if each not in probing], *([each] for each in probing)):
        deadline = time.monotonic() + patience
        for contender in group:
            contender.send("load")
        for contender in group:
            contender.wait(deadline)


@contextmanager
def _paused(contenders: Sequence[Contender]) -> Iterator[None]:
    for contender in contenders:
        contender.signal("suspend")
    try:
        yield
    finally:
        for contender in contenders:
            contender.signal("resume")


def _time_in_turns(contenders: Sequence[Contender], row: str, args: argparse.Namespace) -> None:
    enough = time.monotonic() + SECONDS_FOR_TURNS
    for turn in range(args.turns or MOST_TURNS):
        if not args.turns and turn >= FEWEST_TURNS and time.monotonic() > enough:
            break
        for contender in contenders:
            contender.send(row)
            contender.wait(time.monotonic() + args.patience)
            if samples := contender.samples.get(row):  # a run that is cut short still leaves these
                note(f"{contender.entrant.family}: {contender.entrant}: {row} {samples[-1]:.4f} s")


def race(entrants: Sequence[Entrant], rows: Sequence[str], args: argparse.Namespace) -> Iterator[Results]:
    """Yield each family's results as soon as it has been timed."""
    waiting: dict[str, list[Contender]] = defaultdict(list)
    everyone = [Contender(entrant, args.folder) for entrant in entrants]
    for contender in everyone:
        waiting[contender.entrant.family].append(contender)
    try:
        while waiting:
            families = {family: waiting.pop(family) for family in _next_round(waiting, args)}
            present = list(itertools.chain(*families.values()))
            note(f"loading {', '.join(families)}")
            _load(present, args.patience)
            if args.wait_for:
                note(f"waiting for {args.wait_for}")
                while not args.wait_for.exists():
                    time.sleep(0.2)
            note(f"timing {', '.join(families)}, with {_free_gibibytes():.0f} GiB free on the card")
            with _paused([each for each in itertools.chain(*waiting.values()) if each.is_preparing]):
                for contenders in families.values():
                    for row in rows:
                        _time_in_turns(contenders, row, args)
                    yield {contender.entrant: contender.figures() for contender in contenders}
            _end(present, 10)
    finally:
        _end(everyone, 1)
