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
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sdnet.cluster import NoWorker
from sdnet.farm.engine import FinishedFile
from sdnet.lookup.files import with_absolute_paths
from sdnet.options import NamedPicture, Options
from sdnet.options.serialise import from_json, to_json
from sdnet.pipeline.pipeline import Pipeline
from sdnet.records import kept_inputs
from sdnet.remote import WorkerUnreachable
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

RETRIES = 5
_SURVEY_SECONDS = 2.0
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


class _NodeSetup(NamedTuple):
    pipeline: dict[str, Any]  # arguments of `Pipeline`
    environment: dict[str, str | None]  # variables to set, or with None to remove


class _NodeResult(NamedTuple):
    drawn: FinishedFile
    private: dict[tuple[str, str], bytes]  # what --from needs, which the user's machine keeps and the node does not


class _NodeActor:
    """It keeps one node's pipeline. It returns errors as values, since Ray would bury them under a traceback."""

    def __init__(self, node: str, gpu: str | None, setup: _NodeSetup) -> None:
        # Ray gives an actor that holds no resources one thread and no GPU, and the worker would inherit both.
        os.environ.pop("OMP_NUM_THREADS", None)
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        _set_environment(setup.environment)
        self._node = node
        self._pipeline = Pipeline(discover=False, **setup.pipeline)

    def draw(self, packed: dict[str, Any]) -> _NodeResult | SdnetError:
        try:
            options = unpack_options(packed)
            result = self._pipeline.generate(options)
            format = options.output_format or "png"
            data, private = result.pictures[0].for_another_machine(format, quality=options.quality)
        except SdnetError as error:
            kind = NoWorker if isinstance(error, NoWorker) else SdnetError
            return kind(f"on the Ray node {self._node}: {error}", field=error.problem.field)
        drawn = FinishedFile.of(result, data)
        workers = tuple(f"{self._node}/{name.removeprefix('local-')}" for name in drawn.workers)
        return _NodeResult(drawn._replace(workers=workers), private)


_actors: dict[str, Any] = {}  # Ray ends an actor once nobody holds its handle


def _draw_here(packed: dict[str, Any], setup: _NodeSetup) -> _NodeResult | SdnetError:
    """This is the Ray task. It starts its node's actor if there is none yet."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node_id = ray.get_runtime_context().get_node_id()
    gpu = next(map(str, ray.get_gpu_ids()), None)
    node = f"{socket.gethostname()}-{node_id[:6]}" + (f"-gpu{gpu}" if gpu else "")
    # The task holds the node's resources, so the actor asks for none.
    here = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor: Any = ray.remote(_NodeActor).options(name=node, get_if_exists=True, num_cpus=0, scheduling_strategy=here)
    if node not in _actors:
        _actors[node] = actor.remote(node, gpu, setup)
    try:
        # ray.get would lend this task's processors to another task while it waits.
        return _actors[node].draw.remote(packed).future().result()
    except ray.exceptions.RayActorError:
        del _actors[node]
        raise


def pack_options(options: Options) -> dict[str, Any]:
    """The form in which options travel to a node.

    It holds the input pictures. Models are too large for that, so each node reads them at the same full path.
    """

    def content(name: str, picture: Any) -> Any:
        if not isinstance(picture, str):
            return picture
        try:
            return NamedPicture(Path(picture).read_bytes(), Path(picture).name)
        except OSError as error:
            raise SdnetError(f"cannot read the picture {picture}: {error.strerror}", field=name) from None

    return to_json(with_absolute_paths(options), store_picture=content)


def unpack_options(packed: dict[str, Any]) -> Options:
    return from_json(packed, load_picture=lambda _, picture: picture)


def _set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _proxy_settings() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in _PROXY_VARIABLES}


@contextlib.contextmanager
def web_requests_refused(port_holder: socket.socket) -> Iterator[None]:
    """Processes that start inside send their web requests to a proxy on loopback that refuses every connection.

    Ray's API server runs even with no dashboard, and it asks cloud metadata addresses where it is even with usage
    statistics off. Ray has no setting against that, but it obeys the usual proxy variables, which win over their
    upper-case forms. `port_holder` is bound and never listens, so while it is open no program can become that proxy.
    """
    port_holder.bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{port_holder.getsockname()[1]}"
    before = _proxy_settings()
    os.environ.update(http_proxy=proxy, https_proxy=proxy, no_proxy="127.0.0.1,localhost")
    try:
        yield
    finally:
        _set_environment(before)


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise NoWorker("--engine ray needs Ray: install sdnet's `ray` extra") from None
    return ray


def _start_local(port_holder: socket.socket) -> Any:
    """Start a Ray that listens on loopback only, needs a token and contacts nobody."""
    # Ray reads this when it is imported. Despite its name, it confines Ray to loopback on any system, and so stops it
    # from looking for its own address by way of a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray = _import_ray()
    with web_requests_refused(port_holder):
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
            if address:
                self._ray = _connect(address)
                self._setup = _NodeSetup(settings, {})
            else:
                self._ray = _start_local(stack.enter_context(socket.socket()))
                # The actor gets the user's own proxy settings back, so that it can download models.
                self._setup = _NodeSetup(settings, _proxy_settings())
            self._resources = stack.pop_all()
        self._nodes = 0
        self._slots = 0  # how many pictures the cluster can draw at once
        self._surveyed = -_SURVEY_SECONDS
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
            self._needs = {"num_gpus": 1, "num_cpus": 0}
            self._slots = int(sum(offers))
        else:
            offers = [node["CPU"] for node in nodes if node.get("CPU", 0) >= 1]
            share = min(offers, default=1)
            self._needs = {"num_cpus": share}
            self._slots = int(sum(offer // share for offer in offers))
        self._nodes = len(offers)

    @property
    def capacity(self) -> int:
        self._survey()
        return 2 * self._slots + 2

    def draw(self, options: Options) -> Future[FinishedFile]:
        future: Future[FinishedFile] = Future()
        task = self._task.options(**self._needs).remote(pack_options(options), self._setup)
        task.future().add_done_callback(partial(self._finish, future, task))
        return future

    def _finish(self, future: Future[FinishedFile], _task: object, done: Future[_NodeResult | SdnetError]) -> None:
        """`_task` is only held, so that Ray keeps its result until now."""
        if self._closed:
            return
        outcome: _NodeResult | BaseException
        try:
            outcome = done.result()
        except BaseException as error:
            outcome = self._explained(error)
        if isinstance(outcome, _NodeResult):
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
        with self._resources, contextlib.suppress(ConnectionError):
            self._ray.shutdown()
