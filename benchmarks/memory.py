#!/usr/bin/env python3
"""How sdnet fits into small devices. Each row is NAME@DEVICE, and runs in a process of its own.

    memory.py decode@opencl controlnets@cuda
    memory.py buffers@opencl forecast@cuda --model sd15.safetensors --jobs 2

buffers      a 512x512 f32 picture with --max-alloc 64M, against the unlimited one (needs --model)
huge-decode  an untiled 2048x2048 decode under a 1024M buffer limit
decode       the working memory of the untiled 512x512 decode in half precision
controlnets  512x768 with two ControlNets in f32 under 4500M: peak and step time, beside diffusers with no limit
budget       a 512x512 picture under --max-memory 1G, against the unlimited one (needs --model)
forecast     a plan's memory against the measured peak: roomy, in bands and streamed (needs --model)
sdxl         SDXL with a ControlNet at 1024x1024 in f32 under 5500M, and the host memory that it takes

Rows that compare no picture use full-size networks with made-up weights. Linux only.
"""

from __future__ import annotations

import argparse
import fcntl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import psutil
from agreement import psnr

from sdnet import Options, Pipeline, Result
from sdnet.cluster import Cluster, ClusterReport, PlanRequest, Session, parse_place
from sdnet.context import Traffic
from sdnet.families import Model, load_model
from sdnet.families.sd.synthetic import synthetic_model
from sdnet.remote import Roster
from sdnet.runs import PhaseKind, graph_of
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import GIB, MIB
from support import invented


def mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class Row:
    """A row holds a shared lock while it works, and an exclusive one while it is timed."""

    def __init__(self, label: str, args: argparse.Namespace) -> None:
        self.label = label
        self.device = label.partition("@")[2] or "opencl"
        self.args = args
        self.passed = True
        self._lock = open(args.lock, "a")  # noqa: SIM115 (held until the process ends)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    @contextmanager
    def alone(self) -> Iterator[None]:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def side(self, pixels: int) -> int:
        return max(64, pixels // self.args.shrink // 8 * 8)

    def say(self, text: str, passed: bool | None = None) -> None:
        self.passed &= passed is not False
        verdict = {None: "", True: "ok", False: "MISS"}[passed]
        print(f"{verdict:<4} {self.label:<20} {text}", flush=True)

    def options(self, dtype: str) -> Options:
        if not self.args.model:
            sys.exit(f"{self.label} compares pictures, so it needs --model")
        size = {"width": self.side(512), "height": self.side(512), "steps": self.args.steps}
        return Options(prompt="a lighthouse at dusk", model=self.args.model, type=dtype, place=self.device, **size)


def worker_of(report: dict[str, Any]) -> dict[str, Any]:
    (worker,) = report["workers"].values()
    return worker


def worker_in(session: Session) -> dict[str, Any]:
    report = ClusterReport()
    report.add(session, replica=None)
    return worker_of(report.statistics(Traffic()))


def measures(worker: dict[str, Any]) -> str:
    return "; ".join(worker["measures"]) or "no measures"


@contextmanager
def free_and_limited(options: Options, **limit: int) -> Iterator[tuple[list[Pipeline], list[Result]]]:
    with Pipeline(discover=False) as free, Pipeline(discover=False, **limit) as limited, ThreadPoolExecutor() as pool:
        yield [free, limited], list(pool.map(lambda pipeline: pipeline.generate(options), (free, limited)))


def buffers(row: Row) -> None:
    with free_and_limited(row.options("f32"), max_alloc=64 * MIB) as (_, (free, limited)):
        largest = [worker_of(result.statistics)["largest_buffer_bytes"] for result in (limited, free)]
        decibels = psnr(free.image, limited.image)
        text = f"{decibels:.1f} dB (at least 50); largest buffer {mib(largest[0])}, unlimited {mib(largest[1])}"
        row.say(text, decibels >= 50 and largest[0] <= 64 * MIB)


def budget(row: Row) -> None:
    options = row.options(row.args.type)
    with free_and_limited(options, max_memory=GIB) as (pipelines, (free, limited)):
        worker, decibels = worker_of(limited.statistics), psnr(free.image, limited.image)
        text = f"{decibels:.1f} dB (at least 50) in {worker['types']['unet']}; peak {mib(worker['peak_bytes'])}"
        row.say(f"{text} (at most 1,024); {measures(worker)}", decibels >= 50 and worker["peak_bytes"] <= GIB)
        with row.alone():
            warm = [pipeline.generate(options) for pipeline in pipelines]
    steps = [statistics.median(result.step_seconds[1:]) for result in warm]
    row.say(
        f"a step takes {steps[1] * 1e3:.1f} ms against {steps[0] * 1e3:.1f} ({steps[1] / steps[0]:.2f}x); "
        f"a warm {options.steps}-step picture {warm[1].seconds:.2f} s against {warm[0].seconds:.2f}"
    )


def decoded(row: Row, side: int, dtype: str, max_alloc: int | None = None) -> tuple[Any, Any]:
    """Runs the decoder as one graph on a fresh worker, and gives its load report and its outputs."""
    shape = (1, side // 8, side // 8, 4)
    graph = graph_of(synthetic_model().latent.decoding(*shape[1:3]).blueprint)
    with Roster(discover=False, max_alloc=max_alloc) as roster:
        worker = roster.local(row.device)
        remote = worker.graph(graph, LoadOptions(dtype))
        report = remote.load()
        worker.reset_peak()  # probes are no part of a decode
        return report, remote.run({"x": noise(*shape)})


def decode(row: Row) -> None:
    report, outputs = decoded(row, row.side(512), "bf16" if row.device == "cpu" else "f16")
    working = outputs.memory.peak_bytes - report.weight_bytes
    text = f"{mib(working)} measured (at most 400) and {mib(report.working_bytes)} planned, in {report.dtype}"
    row.say(f"{text}, beside {mib(report.weight_bytes)} of weights", working <= 400 * MIB)


def huge_decode(row: Row) -> None:
    report, outputs = decoded(row, row.side(2048), row.args.type, GIB)
    memory, (_, height, width, _) = outputs.memory, outputs["y"].shape
    text = f"{width}x{height} in {report.dtype}, {outputs.seconds:.1f} s; peak {mib(memory.peak_bytes)}"
    whole = bool(np.isfinite(outputs["y"]).all()) and memory.largest_buffer_bytes <= GIB
    row.say(f"{text}; largest buffer {mib(memory.largest_buffer_bytes)} (at most 1,024)", whole)


@contextmanager
def picture(
    row: Row, model: Model, size: tuple[int, int], nets: int, dtype: str, max_memory: int | None = None
) -> Iterator[tuple[Session, Callable[[], float]]]:
    """Run the text, the steps and the decode on a fresh worker. Yield the session, and a function that times a step."""
    width, height = map(row.side, size)
    workload = invented.workload(nets, model=model, side=width, height=height, calls=row.args.steps)
    [(sampling, _)] = workload.runs_of("unet")
    inputs = invented.inputs_for(sampling)
    request = PlanRequest(workload, parse_place(row.device), LoadOptions(dtype))
    with Cluster(discover=False, max_memory=max_memory) as cluster, cluster.open_session(request) as session:

        def step() -> float:
            began = time.perf_counter()
            session.run(sampling, inputs, "job")
            return time.perf_counter() - began

        for phase in workload.phases:
            for _ in range(phase.calls):
                outputs = session.run(
                    phase, invented.inputs_for(phase), "job" if phase.stage == PhaseKind.SAMPLING else None
                )
        if not np.isfinite(outputs["y"]).all():
            row.say("the picture is not finite", False)
        yield session, step


def forecast(row: Row) -> None:
    options = row.options(row.args.type)
    for name, limits in (("roomy", {}), ("bands", {"max_alloc": 64 * MIB}), ("streamed", {"max_memory": GIB})):
        with Pipeline(discover=False, **limits) as pipeline:
            [planned] = pipeline.plan(options).memory.values()
            pipeline.generate(options)
            pipeline.cluster.roster.workers()[0].reset_peak()  # probes are no part of a picture
            worker = worker_of(pipeline.generate(options).statistics)
        error = planned / worker["peak_bytes"] - 1
        text = f"{name}, {worker['types']['unet']}: planned {mib(planned)}, measured {mib(worker['peak_bytes'])}"
        row.say(f"{text} ({error:+.1%}; within 10%); {measures(worker)}", abs(error) <= 0.1)


def diffusers_step(row: Row) -> tuple[Callable[[], float], Callable[[], str]]:
    """The same step in diffusers, with the VAE loaded too. Gives a function that times it, and one for its peak."""
    import torch
    from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    on_card, (width, height) = row.device.startswith("cuda"), map(row.side, (512, 768))
    with torch.device(row.device if on_card else "cpu"):
        unet = UNet2DConditionModel(cross_attention_dim=768)
        nets = [ControlNetModel(cross_attention_dim=768) for _ in range(2)]
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
        vae = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
        inputs = torch.randn(2, 4, height // 8, width // 8), torch.tensor(500.0), torch.randn(2, 77, 768)
        hint = torch.rand(2, 3, height, width)
    for network in (unet, *nets, vae):
        network.eval().to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def step(_loaded: Any = vae) -> float:
        began = time.perf_counter()
        (down_a, mid_a), (down_b, mid_b) = (net(*inputs, hint, return_dict=False) for net in nets)
        down = [a + b for a, b in zip(down_a, down_b, strict=True)]
        unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=mid_a + mid_b).sample.cpu()
        return time.perf_counter() - began

    step()
    return step, lambda: mib(torch.cuda.max_memory_allocated()) if on_card else "not measured"


def controlnets(row: Row) -> None:
    with ThreadPoolExecutor() as pool:
        peer = pool.submit(diffusers_step, row)
        with picture(row, synthetic_model(), (512, 768), 2, "f32", 4500 * MIB) as (session, step):
            step()  # the decode may have evicted some of its weights
            worker = worker_in(session)
            text = f"peak {mib(worker['peak_bytes'])} (at most 4,500); {measures(worker)}"
            row.say(text, worker["peak_bytes"] <= 4500 * MIB)
            their_step, their_peak = peer.result()
            with row.alone():
                rounds = [(step(), their_step()) for _ in range(2 * row.args.steps)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    row.say(f"a step takes {ours * 1e3:.0f} ms; diffusers {theirs * 1e3:.0f} ms, peak {their_peak()}", ours <= theirs)


def private_bytes_of(pid: int) -> int:
    """All that is resident and not a mapped file."""
    with suppress(OSError):
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        if "RssAnon" in fields:
            return sum(int(fields[name].split()[0]) << 10 for name in ("RssAnon", "RssShmem"))
        lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()  # sandboxed kernels leave those out
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Anonymous:"))
    return 0


def private_bytes() -> int:
    """Of this process and its workers."""
    return sum(private_bytes_of(each.pid) for each in (psutil.Process(), *psutil.Process().children(recursive=True)))


def sdxl(row: Row) -> None:
    samples, finished = [private_bytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.1):
            samples.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    model = load_model(row.args.sdxl) if row.args.sdxl else synthetic_model("sdxl")
    with picture(row, model, (1024, 1024), 1, "f32", 5500 * MIB) as (session, _):
        worker = worker_in(session)
    finished.set()
    row.say(f"peak {mib(worker['peak_bytes'])} (at most 5,500); {measures(worker)}", worker["peak_bytes"] <= 5500 * MIB)
    row.say(f"{max(samples) / 1e9:.2f} GB of host memory beyond mapped files (at most 4)", 0 < max(samples) <= 4e9)


ROWS = {
    row.__name__.replace("_", "-"): row for row in (buffers, huge_decode, decode, controlnets, budget, forecast, sdxl)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="NAME@DEVICE")
    parser.add_argument("--model", help="an SD 1.5 checkpoint")
    parser.add_argument("--sdxl", help="an SDXL checkpoint (default: made-up weights)")
    parser.add_argument("--type", default="auto", help="where a row does not fix it")
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 51), metavar="N")
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this, for a trial run")
    parser.add_argument("--jobs", type=int, default=1, help="rows run at once; those that are timed wait for quiet")
    parser.add_argument("--timeout", type=float, help="seconds for each row")
    parser.add_argument("--lock", help="a file on which other work holds `flock -s`, so that timed rows wait for it")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [label for label in args.rows if label.partition("@")[0] not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if args.only:
        row = Row(args.only, args)
        ROWS[args.only.partition("@")[0]](row)
        return 0 if row.passed else 3

    def launch(label: str) -> bool:
        command = [sys.executable, *sys.argv, "--only", label, "--lock", args.lock or lock.name]
        try:
            done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=args.timeout, check=False)
        except subprocess.TimeoutExpired:
            print(f"MISS {label:<20} did not finish in {args.timeout:g} s", flush=True)
            return False
        if done.returncode not in (0, 3):
            print(f"MISS {label:<20} failed: {done.stderr[-900:]}", flush=True)
        return done.returncode == 0

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(launch, args.rows))) else 1


if __name__ == "__main__":
    sys.exit(main())
