"""`sdnet serve` as a real process, and the queues that earlier servers have stored."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import requests

from support.workers import KEY, wait_until


def install_queue_sample(name, home):
    """Copy a sample of tests/releases into `home`, as if a server on port 7860 had left it there."""
    sample = Path(__file__).parents[1] / "releases" / name
    for part in ("gallery", "models"):
        shutil.copytree(sample / part, home / part)
    gallery_hash = hashlib.sha256(bytes(home.resolve() / "gallery")).hexdigest()[:12]
    [stored] = (sample / "queue").iterdir()
    folder = shutil.copytree(stored, home / "queue" / f"{gallery_hash}-7860")
    for job in folder.glob("*/job.json"):
        text = job.read_text().replace("/tmp/sdnet-sample/home", str(home))
        job.write_text(text.replace("/tmp/sdnet-sample", str(home)))
    return SimpleNamespace(sample=sample, folder=folder)


class Server:
    """Use it as a context manager. It ends as it does for a user: by Ctrl-C.

    It has a gallery of its own, and so a queue of its own, unless it is given the `gallery` of an earlier one.
    """

    def __init__(self, *args, workers=(), env=None, codes=(0,), gallery=None, model="demo"):
        self._codes = codes
        self._temporary = tempfile.TemporaryDirectory(prefix="sdnet-server-")
        self.folder = Path(self._temporary.name)
        self.gallery = gallery or self.folder / "gallery"
        command = [sys.executable, "-m", "sdnet", "serve", "--port", "0", "-o", self.gallery]
        command += [*(["-m", model] if model else []), *args]
        command += [f"--worker={worker.address}" for worker in workers]
        env = {**os.environ, **({"SDNET_KEY": KEY} if workers else {}), **(env or {})}
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)
        self.session = requests.Session()
        self.session.trust_env = False

    def __enter__(self):
        def serving():
            assert self.process.poll() is None, f"the server ended:\n{self.log()}"
            return re.search(r"Serving on (https?)://\S+:(\d+)", self.log())

        try:
            found = wait_until(serving, 120, "the server to start")
        except BaseException:
            self.process.kill()
            raise
        self.port, self.url = int(found[2]), f"{found[1]}://127.0.0.1:{found[2]}"
        return self

    def log(self):
        return (self.folder / "log").read_text()

    def get(self, path, **options):
        return self.session.get(self.url + path, **options)

    def post(self, path, body=None, **options):
        return self.session.post(self.url + path, json=body, **options)

    def client(self, **defaults):
        import webuiapi  # the benchmarks run where it is not installed

        client = webuiapi.WebUIApi(port=self.port, **defaults)
        client.session.trust_env = False
        return client

    def state(self):
        return self.get("/page/state").json()

    def kill(self):
        """As a crash or a power cut would."""
        self._codes = (-signal.SIGKILL,)
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        try:
            code, log = self.process.wait(60), self.log()
        finally:
            self.process.kill()
            self._temporary.cleanup()
        assert code in self._codes and "Traceback" not in log, log
