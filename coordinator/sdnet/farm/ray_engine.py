"""Draws a farm's pictures on a Ray cluster.

Each picture is a Ray task, so Ray chooses its node and retries it when a node is lost. The task hands the picture to
an actor on its own node, which keeps an ordinary Pipeline warm for that node's device.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import socket
import sys
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from sdnet.cluster import NoWorker
from sdnet.farm.engine import Drawn
from sdnet.option_parts import NamedPicture
from sdnet.options import Options
from sdnet.pipeline import kept_inputs
from sdnet.pipeline.naming import with_absolute_paths
from sdnet.pipeline.pipeline import Pipeline
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

RETRIES = 5
_SURVEY_SECONDS = 2.0
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


class _Returned(NamedTuple):
    drawn: Drawn
    private: dict[tuple[str, str], bytes]  # what --from needs, which the user's machine keeps and the node does not


class _Painter:
    """The actor. Its failures return as values, because Ray would bury their text under a traceback."""

    def __init__(self, node: str, gpu: str | None, settings: dict[str, Any]) -> None:
        # Ray gives an actor that holds no resources one thread and no GPU, and the worker would inherit both.
        os.environ.pop("OMP_NUM_THREADS", None)
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        self._node = node
        self._pipeline = Pipeline(discover=False, **settings)

    def draw(self, options: Options) -> _Returned | SdnetError:
        try:
            result = self._pipeline.generate(options)
            png, private = result.pictures[0].for_another_machine()
        except SdnetError as error:
            return (NoWorker if isinstance(error, NoWorker) else SdnetError)(f"on the Ray node {self._node}: {error}")
        drawn = Drawn.of(result, png)
        workers = tuple(f"{self._node}/{name.removeprefix('local-')}" for name in drawn.workers)
        return _Returned(drawn._replace(workers=workers), private)


_painters: dict[str, Any] = {}  # Ray ends an actor once nobody holds its handle


def _draw_here(options: Options, settings: dict[str, Any]) -> _Returned | SdnetError:
    """The task."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node_id = ray.get_runtime_context().get_node_id()
    gpu = next(map(str, ray.get_gpu_ids()), None)
    node = f"{socket.gethostname()}-{node_id[:6]}" + (f"-gpu{gpu}" if gpu else "")
    # The task holds the node's resources, so the actor asks for none.
    here = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(_Painter).options(name=node, get_if_exists=True, num_cpus=0, scheduling_strategy=here)
    if node not in _painters:
        _painters[node] = actor.remote(node, gpu, settings)
    try:
        # ray.get would lend this task's processors to another task while it waits.
        return _painters[node].draw.remote(options).future().result()
    except ray.exceptions.RayActorError:
        del _painters[node]
        raise


def _portable(options: Options) -> Options:
    """Input pictures travel with the job. Models are too large to, so each node reads them at the same full path."""

    def content(picture: Any) -> Any:
        try:
            return NamedPicture(Path(picture).read_bytes(), Path(picture).name) if isinstance(picture, str) else picture
        except OSError as error:
            raise SdnetError(f"cannot read the picture {picture}: {error.strerror}") from None

    options = with_absolute_paths(options)
    return replace(
        options,
        controls=tuple(replace(unit, image=content(unit.image)) for unit in options.controls),
        init_img=content(options.init_img),
        mask=content(options.mask),
        ref_image=tuple(map(content, options.ref_image)),
        ip_adapter_image=tuple(map(content, options.ip_adapter_image)),
    )


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise NoWorker("--engine ray needs Ray: install sdnet's `ray` extra") from None
    return ray


def _start_local() -> Any:
    """A Ray that listens on loopback, needs a token and calls nobody."""
    # Read when Ray is imported. Despite its name it confines Ray to loopback on any system, and so stops it from
    # looking for its own address by way of a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray = _import_ray()
    # Ray starts its API server even with no dashboard, and that asks cloud metadata addresses where it is running
    # even with usage statistics off. No setting prevents this, and nothing here needs the server.
    with mock.patch("ray._private.node.Node.start_api_server"):
        try:
            ray.init("local", include_dashboard=False, object_store_memory=256 << 20, **_QUIET)
        except Exception as error:  # Ray raises a plain Exception when it is slow to start
            raise NoWorker(
                f"a local Ray did not start: {_gist(error)}. Try again on a quieter machine, or leave out --engine ray"
            ) from None
    return ray


def _gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _connect(address: str) -> Any:
    ray = _import_ray()
    try:
        if address != "auto":  # Ray itself would try a wrong address for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError("it must be HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, **_QUIET)
    except Exception as error:
        raise WorkerUnreachable(
            f"cannot join the Ray cluster at {address}: {_gist(error)}. "
            "Give the address that `ray start --head` printed, or leave out --ray-address to start a local Ray"
        ) from None
    return ray


class RayEngine:
    """`settings` are the threads, max_memory and max_alloc of each node's worker."""

    def __init__(self, address: str | None = None, **settings: Any) -> None:
        with contextlib.ExitStack() as stack:
            # Ray reports a lost node on standard output, which belongs to --json.
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            self._ray = _connect(address) if address else _start_local()
            self._redirection = stack.pop_all()
        self._settings = settings
        self._nodes, self._slots, self._surveyed = 0, 0, -_SURVEY_SECONDS
        self._needs: dict[str, float] = {}
        self._closed = False
        retried = [self._ray.exceptions.RayActorError]
        # Ray would otherwise end a task's process after each use of a GPU, and the actor with it.
        self._task = self._ray.remote(max_calls=0, max_retries=RETRIES, retry_exceptions=retried)(_draw_here)
        self._survey()
        if not self._slots:
            log.warning("no node of the Ray cluster offers a processor or a GPU; waiting for one to join")

    def _survey(self) -> None:
        """A picture takes one GPU, or in a cluster with none as many processors as the smallest node has."""
        if time.monotonic() - self._surveyed < _SURVEY_SECONDS:
            return
        self._surveyed = time.monotonic()
        try:
            nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        except Exception as error:
            raise NoWorker(f"lost the Ray cluster: {_gist(error)}") from None
        if offers := [node["GPU"] for node in nodes if node.get("GPU", 0) >= 1]:
            self._needs, self._slots = {"num_gpus": 1, "num_cpus": 0}, int(sum(offers))
        else:
            offers = [node["CPU"] for node in nodes if node.get("CPU", 0) >= 1]
            share = min(offers, default=1)
            self._needs, self._slots = {"num_cpus": share}, int(sum(offer // share for offer in offers))
        self._nodes = len(offers)

    @property
    def capacity(self) -> int:
        self._survey()
        return 2 * self._slots + 2

    def draw(self, options: Options) -> Future[Drawn]:
        future: Future[Drawn] = Future()
        task = self._task.options(**self._needs).remote(_portable(options), self._settings)
        task.future().add_done_callback(partial(self._finish, future, task))
        return future

    def _finish(self, future: Future[Drawn], _task: object, done: Future[_Returned | SdnetError]) -> None:
        """`_task` is only held, so that Ray keeps its result until now."""
        if self._closed:
            return
        outcome: _Returned | BaseException
        try:
            outcome = done.result()
        except BaseException as error:
            outcome = self._explained(error)
        if isinstance(outcome, _Returned):
            kept_inputs.keep({name: partial(bytes, data) for name, data in outcome.private.items()})
            future.set_result(outcome.drawn)
        else:
            future.set_exception(outcome)

    def _explained(self, error: BaseException) -> BaseException:
        errors = self._ray.exceptions
        if "No module named 'sdnet" in str(error):
            return NoWorker("a Ray node lacks sdnet; install the same version of it on every node")
        lost = (errors.RayActorError, errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError)
        if isinstance(error, lost):
            return SdnetError(f"Ray gave up after {RETRIES} retries: {str(error).strip().splitlines()[-1]}")
        return error

    def drain(self) -> None:
        """Ray needs no notice of the end."""

    def activity(self) -> str:
        return f"{self._nodes} Ray node{'' if self._nodes == 1 else 's'}"

    def close(self) -> None:
        """The job's tasks and actors end with its connection, and a local Ray stops."""
        self._closed = True
        with self._redirection, contextlib.suppress(ConnectionError):
            self._ray.shutdown()
