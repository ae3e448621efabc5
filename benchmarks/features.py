#!/usr/bin/env python3
"""Times each feature through the command, the Python API, HTTP and the farm, small and ten times larger.

    features.py idle                      a card that only sleeps, so it needs no GPU
    features.py cuda --rows and sde --interfaces api --sizes small

A cell gives the wall time of one warm request from a new prompt, up to the saved picture, and then how much of it the
device was idle. The command and the farm are timed from start to exit, and the farm gets all the repeats as one job
file. The models are SD 1.5 and FLUX.2 klein 4B at full size, with random weights, on one served worker.
"""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
from model_files import model_files
from PIL import Image, ImageDraw

from sdnet import Options, Pipeline
from sdnet.context import Events, Step
from sdnet.families.sd.synthetic import synthetic_controlnet, synthetic_model
from support.idle_device import IDLE
from support.made_up_files import MadeUpFile
from support.server import Server
from support.trials import fresh_home
from support.upscalers import write_upscaler
from support.workers import KEY, Worker

SIDE, LARGE_SIDE = 512, 1600  # ten times the pixels
STEPS = 20
WARMING_STEPS = 4  # after so many runs, the engine replays a graph
POLL_SECONDS = 0.05  # between a client's requests for a preview
GAPS_SHOWN = 8

Flags = dict[str, Any]  # options, by the names of their flags
Draw = Callable[[Flags, Sequence[Flags]], None]  # takes the options that requests share, and then each one's own


def _adapted_layers(family: str) -> dict[str, tuple[int, ...]]:
    """The shapes of the layers that trainers usually adapt."""
    if family == "sd15":
        weights = synthetic_model().unet.weights.items()
        matrices = {name: weight.shape for name, weight in weights if ".attentions." in name and len(weight.shape) > 1}
        return {name.removesuffix(".weight"): shape for name, shape in matrices.items()}
    width, layers = 3072, {}
    for block, stream in itertools.product(range(5), ("img", "txt")):
        layers[f"double_blocks.{block}.{stream}_attn.qkv"] = (3 * width, width)
        layers[f"double_blocks.{block}.{stream}_attn.proj"] = (width, width)
    for block in range(20):
        layers[f"single_blocks.{block}.linear1"] = (9 * width, width)
        layers[f"single_blocks.{block}.linear2"] = (width, 4 * width)
    return layers


class Files:
    """Each is written when it is first asked for, into a folder that is laid out like A1111's."""

    def __init__(self, folder: Path, models: Path) -> None:
        self.folder = folder
        self._models = models
        self._numbers = itertools.count()
        for kind in ("Lora", "ControlNet", "ESRGAN"):
            (folder / kind).mkdir(parents=True, exist_ok=True)

    @cached_property
    def sd15(self) -> Flags:
        return model_files("sd15", self._models, overlapping=True)

    @cached_property
    def klein(self) -> Flags:
        return model_files("klein", self._models, "q4_0", overlapping=True)

    @cached_property
    def controlnet(self) -> str:
        shapes = {name: weight.shape for name, weight in synthetic_controlnet().weights.items()}
        return self._write("ControlNet/edges.safetensors", shapes)

    @cached_property
    def upscaler(self) -> str:
        return str(write_upscaler(self.folder / "ESRGAN/anime.safetensors", width=64, depth=6))

    def new_lora(self, rank: int, family: str = "sd15", kind: str = "lora") -> str:
        """One that nobody has seen, on the denoiser alone. `kind` is lora or loha."""
        pairs = [("lora_up.weight", "lora_down.weight")]
        if kind == "loha":
            pairs = [("hada_w1_a", "hada_w1_b"), ("hada_w2_a", "hada_w2_b")]
        shapes = {}
        for name, shape in _adapted_layers(family).items():
            key = "lora_unet_" + name.replace(".", "_")
            for up, down in pairs:
                shapes |= {f"{key}.{up}": (shape[0], rank), f"{key}.{down}": (rank, shape[1])}
        return self._write(f"Lora/style{next(self._numbers)}.safetensors", shapes)

    def photo(self, side: int) -> str:
        """It is smooth with a little grain, so that it takes about as long to decode as a photograph."""
        path = self.folder / f"photo{side}.png"
        if not path.exists():
            rng = np.random.default_rng(0)
            smooth = Image.fromarray(rng.integers(0, 248, (16, 16, 3), np.uint8)).resize((side, side))
            grain = rng.integers(0, 8, (side, side, 3), np.uint8)
            Image.fromarray(np.minimum(smooth, 247) + grain).save(path, compress_level=1)
        return str(path)

    def mask(self, side: int) -> str:
        mask = Image.new("L", (side, side))
        ImageDraw.Draw(mask).ellipse([side // 4, side // 4, side // 2, side // 2], fill=255)
        mask.save(path := self.folder / f"mask{side}.png")
        return str(path)

    def _write(self, name: str, shapes: dict[str, tuple[int, ...]]) -> str:
        return str(MadeUpFile(name, shapes, seed=name).save(self.folder / name))


class Feature(NamedTuple):
    grows: str  # what is ten times larger
    shared: Callable[[Files, bool], Flags]  # given whether it is the large size
    own: Callable[[Files, bool], Flags] = lambda files, large: {}  # what is new in each request, besides the prompt
    family: str = "sd15"
    prompt: str = "a lighthouse at dusk"


def _square(side: int) -> Flags:
    return {"width": side, "height": side}


def _side(large: bool) -> int:
    return LARGE_SIDE if large else SIDE


def _steps(files: Files, large: bool, **more: Any) -> Flags:
    return {"steps": STEPS * 10 if large else STEPS, **more}


def _nothing(files: Files, large: bool) -> Flags:
    return {}


def _controlled(files: Files, large: bool) -> Flags:
    return {"control-net": files.controlnet, "control-image": files.photo(_side(large)), "canny": True, **_square(SIDE)}


def _hires(files: Files, large: bool) -> Flags:
    first = SIDE if large else 160
    return {**_square(first), "hires-width": _side(large), "hires-height": _side(large)}


def _exact(files: Files, large: bool, **saving: Any) -> Flags:
    """No side is a multiple of 8. A1111's API answers with a PNG, whatever the format."""
    return {"width": 2205 if large else 697, "height": 1157 if large else 366, **saving}


def _inpainted(files: Files, large: bool) -> Flags:
    return {"init-img": files.photo(_side(large)), "mask": files.mask(_side(large)), "only-masked": True}


def _upscaled(files: Files, large: bool) -> Flags:
    return {"mode": "upscale", "init-img": files.photo(810 if large else 256), "upscale-model": files.upscaler}


def _referring(files: Files, large: bool) -> Flags:
    return {"ref-image": files.photo(1024 if large else 320), **_square(1024)}


def _new_lora(files: Files, large: bool, **kinds: str) -> Flags:
    return {"lora": files.new_lora(160 if large else 16, **kinds)}


FEATURES = {
    "plain": Feature("pixels", lambda files, large: _square(_side(large))),
    "jpeg": Feature("pixels", partial(_exact, output_format="jpeg", quality=85)),
    "webp": Feature("pixels", partial(_exact, output_format="webp", quality=85)),
    "and": Feature("steps", _steps, prompt="a stormy sea AND a lighthouse at dusk"),
    "sde": Feature("steps", partial(_steps, sampling_method="dpm++3m_sde")),
    "ancestral": Feature("steps", partial(_steps, sampling_method="euler_a")),
    "preview": Feature("steps", partial(_steps, preview="proj")),
    "batch": Feature("pictures", lambda files, large: {"batch-count": 20 if large else 2}),
    "inpaint": Feature("pixels of the photo", _inpainted),
    "controlnet": Feature("pixels of the photo", _controlled),
    "lora": Feature("rank", _nothing, _new_lora),
    "hires": Feature("pixels", _hires),
    "upscale": Feature("pixels", _upscaled),
    "klein": Feature("pictures", lambda files, large: {"batch-count": 10 if large else 1}, family="klein"),
    "reference": Feature("pixels of the photo", _referring, family="klein"),
    "klein-lora": Feature("rank", _nothing, partial(_new_lora, family="klein"), "klein"),
    "klein-loha": Feature("rank", _nothing, partial(_new_lora, family="klein", kind="loha"), "klein"),
}


class _Previewing(Events):
    def step(self, step: Step) -> None:
        step.preview()


def _arguments(flags: Flags) -> list[str]:
    flags = {name.replace("_", "-"): value for name, value in flags.items()}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]


def _encoded(path: str) -> str:
    return base64.b64encode(Path(path).read_bytes()).decode()


def a1111_request(flags: Flags) -> tuple[str, dict[str, Any]]:
    """The route and the body that ask a server for the same picture."""
    if flags.get("mode") == "upscale":
        body = {"image": _encoded(flags["init-img"]), "upscaler_1": Path(flags["upscale-model"]).stem}
        return "extra-single-image", body | {"upscaling_resize": 4}
    names = {"batch-count": "n_iter", "sampling_method": "sampler_name", "hires-width": "hr_resize_x"}
    names |= {"hires-height": "hr_resize_y", **{name: name for name in ("prompt", "steps", "width", "height")}}
    body = {names[name]: value for name, value in flags.items() if name in names}
    body["enable_hr"] = "hires-width" in flags
    if "lora" in flags:
        body["lora"] = [{"path": Path(flags["lora"]).name}]
    if "ref-image" in flags:
        body["ref_images"] = [_encoded(flags["ref-image"])]
    if "control-net" in flags:
        unit = {"model": Path(flags["control-net"]).stem, "module": "canny", "image": _encoded(flags["control-image"])}
        body["alwayson_scripts"] = {"controlnet": {"args": [unit]}}
    if "mask" in flags:
        body |= {"init_images": [_encoded(flags["init-img"])], "mask": _encoded(flags["mask"]), "inpainting_fill": 1}
    return "img2img" if "mask" in flags else "txt2img", body


@contextmanager
def _polling_previews(server: Server) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            server.get("/sdapi/v1/progress")

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Interfaces:
    """Each method is a `Draw` for the model that it is given."""

    def __init__(self, worker: Worker, files: Files, scratch: Path, stack: ExitStack) -> None:
        self._worker = worker
        self._files = files
        self._scratch = scratch
        self._stack = stack
        self._pipeline = stack.enter_context(Pipeline([worker.address], discover=False))
        self._server = cache(self._start_server)

    def busy_seconds(self) -> float:
        return self._pipeline.cluster.roster.connect(self._worker.address).status().busy_seconds

    def api(self, model: Flags, shared: Flags, requests: Sequence[Flags]) -> None:
        for own in requests:
            flags = {**model, **shared, **own, "place": "card", "output": self._scratch / "picture"}
            events = _Previewing() if flags.pop("preview", None) else None
            self._pipeline.generate(Options.from_dict(flags), events)

    def command(self, model: Flags, shared: Flags, requests: Sequence[Flags]) -> None:
        for own in requests:
            self._run("generate", *_arguments(model | shared | own), "-o", "picture")

    def farm(self, model: Flags, shared: Flags, requests: Sequence[Flags]) -> None:
        (self._scratch / "jobs.jsonl").write_text("".join(json.dumps(own) + "\n" for own in requests))
        self._run("farm", "jobs.jsonl", *_arguments(model | shared), "-o", tempfile.mkdtemp(dir=self._scratch))

    def http(self, model: Flags, shared: Flags, requests: Sequence[Flags]) -> None:
        server = self._server(*_arguments(model))
        with ExitStack() as stack:
            if "preview" in shared:
                stack.enter_context(_polling_previews(server))
            for own in requests:
                route, body = a1111_request(shared | own)
                answer = server.post(f"/sdapi/v1/{route}", body)
                if not answer.ok:
                    raise RuntimeError(answer.text)

    def _start_server(self, *model: str) -> Server:
        arguments = (*model, "--models-dir", self._files.folder, "--place", "card")
        return self._stack.enter_context(Server(*arguments, workers=[self._worker], model=None))

    def _run(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "sdnet", *arguments, "--worker", self._worker.address, "--place", "card"]
        done = subprocess.run(command, cwd=self._scratch, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)


class Cell(NamedTuple):
    title: str
    seconds: float
    idle_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:7.0f} {f'({self.idle_seconds * 1e3:.0f})':<8}"


class Row:
    """One feature at one size."""

    _prompts = itertools.count()

    def __init__(self, name: str, large: bool, files: Files, interfaces: Interfaces) -> None:
        self._feature = FEATURES[name]
        self.title = f"{name}, 10x the {self._feature.grows}" if large else name
        self._large = large
        self._files = files
        self._interfaces = interfaces

    @cached_property
    def _shared(self) -> Flags:
        return self._feature.shared(self._files, self._large)

    def _request(self) -> Flags:
        number = next(self._prompts)
        own = self._feature.own(self._files, self._large)
        return {"prompt": f"{self._feature.prompt} {number}", "seed": number, **own}

    def _draw(self, interface: str) -> Draw:
        return partial(getattr(self._interfaces, interface), getattr(self._files, self._feature.family))

    def warm(self, interface: str) -> None:
        """The second picture replays the text encoder and the VAE, which a picture runs only once."""
        request = self._request()
        self._draw(interface)(self._shared | {"steps": WARMING_STEPS, "batch-count": 1}, [request] * 2)

    def time(self, interface: str, repeats: int) -> Cell:
        requests = [self._request() for _ in range(repeats)]
        busy = self._interfaces.busy_seconds()
        began = time.perf_counter()
        self._draw(interface)(self._shared, requests)
        seconds = time.perf_counter() - began
        idle = seconds - (self._interfaces.busy_seconds() - busy)
        return Cell(f"{self.title}, through {interface}", seconds / repeats, idle / repeats)

    def print(self, interfaces: Sequence[str], repeats: int) -> list[Cell]:
        """A cell that fails says why, and the rest go on."""
        cells, texts, failures = [], [], []
        began = time.perf_counter()
        for number, interface in enumerate(interfaces):
            try:
                if interface == "farm" and "preview" in self._shared:  # nobody watches a farm
                    texts.append(f"{'-':>7}{'':9}")
                    continue
                if interface in ("api", "http"):
                    self.warm(interface)
                elif not number:  # a new process is never warm, but the worker must be
                    self.warm("api")
                cells.append(self.time(interface, repeats))
                texts.append(str(cells[-1]))
            except Exception as error:
                texts.append(f"{'failed':>7}{'':9}")
                failures.append(f"    {interface}: {type(error).__name__}: {str(error).strip()[-400:]}")
        line = f"{self.title:<40}{''.join(texts)}{time.perf_counter() - began:5.1f} s"
        print(line, *failures, sep="\n", flush=True)
        return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    interfaces = ("api", "http", "command", "farm")
    parser.add_argument("device", help="idle, or a device such as cuda")
    parser.add_argument("--rows", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--interfaces", nargs="+", choices=interfaces, default=interfaces)
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    parser.add_argument("--repeats", type=int, default=3, help="requests in a small cell; a large one has one")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no row after this long")
    parser.add_argument("--folder", type=Path, help="where the two models' files are kept for the next run")
    args = parser.parse_args()
    deadline = time.perf_counter() + args.seconds
    os.environ["SDNET_KEY"] = KEY
    os.environ["SDNET_INTERFACE"] = "127.0.0.1"
    cells: list[Cell] = []
    with ExitStack() as stack:
        stack.enter_context(fresh_home())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        worker = Worker("cpu", "card", settings=IDLE) if args.device == "idle" else Worker(args.device, "card")
        files = Files(scratch / "models", (args.folder or scratch).absolute())
        ways = Interfaces(stack.enter_context(worker), files, scratch, stack)
        print(
            f"{'ms a request (of which idle)':<40}{''.join(f'{each:>7}{chr(32):9}' for each in args.interfaces)}  row"
        )
        for size, name in itertools.product(args.sizes, args.rows):
            if time.perf_counter() < deadline:
                row = Row(name, size == "large", files, ways)
                cells += row.print(args.interfaces, 1 if size == "large" else args.repeats)
        print("\nThe worst gaps:")
        for cell in sorted(cells, key=lambda cell: -cell.idle_seconds)[:GAPS_SHOWN]:
            print(f"{cell.idle_seconds * 1e3:7.0f} ms idle of {cell.seconds * 1e3:.0f}: {cell.title}", flush=True)


if __name__ == "__main__":
    main()
