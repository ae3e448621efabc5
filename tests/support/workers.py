"""Real worker processes for tests and benchmarks."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

import sdnet
from sdnet.remote import WorkerClient
from sdnet_proto.key import Key

KEY = Key.generate().text  # give a coordinator SDNET_KEY=KEY
_TESTS = str(Path(__file__).resolve().parents[1])
# The real command, with defaults for the settings that have no flag. It ends with the process that started it.
_LAUNCH = """
import ast, dataclasses, os, sys, threading
from sdnet.cli import process, serve_worker
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
read, changes = serve_worker.read_settings, ast.literal_eval(sys.argv.pop(1))
serve_worker.read_settings = lambda args: dataclasses.replace(read(args), **changes)
process.script()
"""


def wait_until(condition, seconds=30, what="the condition"):
    """A condition that is costly to check, such as a request to a server, is checked less often."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < deadline, f"waited {seconds} s for {what}"
        time.sleep(min(0.02 + 20 * (now - began), 0.15))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Worker:
    """`sdnet serve-worker` with a weight cache of its own. Use it as a context manager.

    `namespace` is a netns.Host, `cpus` the cores to pin it to, and `settings` replaces fields of its Settings.
    `prelude` is Python that its service runs first.
    On loopback it announces itself only if asked to, so that tests which run at once do not find each other's workers.
    """

    def __init__(
        self,
        device="opencl",
        name=None,
        key=KEY,
        args=(),
        namespace=None,
        cpus=None,
        env=None,
        announce=None,
        settings=None,
        python=sys.executable,
        prelude="",
    ):
        self.python, self.prelude = python, prelude
        self.device, self.name, self.key, self.args = device, name, key, list(map(str, args))
        self.namespace, self.cpus, self.env, self.settings = namespace, cpus, env or {}, settings or {}
        self.announce = namespace is not None if announce is None else announce
        self.folder = Path(tempfile.mkdtemp(prefix="sdnet-worker-"))
        self.cache = self.folder / "weights"
        self.port = 0
        self.process = None

    def launch(self):
        command = [
            self.python,
            "-P",
            "-c",
            self.prelude + _LAUNCH,
            repr(self.settings),
            "serve-worker",
            "--device",
            self.device,
        ]
        command += ["--port", str(self.port), "--cache-dir", str(self.cache), *self.args]
        command += ["--name", self.name] if self.name else []
        command += [] if self.announce else ["--no-announce"]
        if self.cpus is not None:
            command = ["taskset", "-c", ",".join(map(str, self.cpus)), *command]
        env = {**os.environ, "SDNET_KEY": self.key, "SDNET_INTERFACE": "127.0.0.1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _TESTS]))
        if self.namespace:
            command, env["SDNET_INTERFACE"] = self.namespace.command(command), ""
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env={**env, **self.env}
            )
        return self

    def wait_ready(self):
        def listening():
            assert self.process.poll() is None, f"the worker ended:\n{self.log()}"
            return re.search(r"Listening on (\S+?):(\d+)[,\n]", self.log())

        found = wait_until(listening, 180, "the worker to start")
        self.port = int(found[2])
        self.address = f"{found[1]}:{self.port}"
        return self

    @property
    def pid(self):
        return self.process.pid

    def processes(self):
        """The service's process, and then its device's."""
        with suppress(psutil.NoSuchProcess):
            service = psutil.Process(self.pid)
            return [service, *service.children(recursive=True)]
        return []

    def connect(self):
        return WorkerClient(self.address, Key.parse(self.key))

    def log(self):
        return (self.folder / "log").read_text()

    def _signal(self, method):
        for process in self.processes() if self.process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                getattr(process, method)()

    def freeze(self):
        self._signal("suspend")

    def thaw(self):
        self._signal("resume")

    def kill(self):
        self._signal("kill")
        self.process.wait()
        self.process.stdin.close()

    def restart(self):
        """On the same port, with the same cache."""
        self.kill()
        return self.launch().wait_ready()

    def close(self):
        if self.process:
            self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return (self if self.process else self.launch()).wait_ready()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


@contextmanager
def start_workers(*workers):
    """Start them all at once, and end them all afterwards."""
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
            worker.launch()
        yield [worker.wait_ready() for worker in workers]


@contextmanager
def pipeline_on(worker, key=KEY):
    with mock.patch.dict(os.environ, SDNET_KEY=key), sdnet.Pipeline([worker.address], discover=False) as pipeline:
        yield pipeline
