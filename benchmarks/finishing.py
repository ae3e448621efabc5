"""Enlarging, inpainting a photo and redrawing at print size.

    finishing.py agreement photo.jpg --upscale-model RealESRGAN_x4plus.pth     with spandrel, and tiled with untiled
    finishing.py workers photo.jpg --upscale-model FILE                        two one-core workers and one; needs root
    finishing.py memory photo.jpg --upscale-model FILE                         a worker's, as the picture grows
    finishing.py inpaint photo.jpg -m sd15.safetensors --steps 4               3000x2000, beside a plain picture
    finishing.py print photo.jpg -m sd15.safetensors --max-memory 3G           A4 at 600 dpi, or -W and -H

Other flags are read as by `sdnet generate`. `workers` and `inpaint` need a quiet machine.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from cabled import CabledWorker, on_cables, workers_on
from PIL import Image, ImageDraw, ImageFilter

from sdnet import Events, Options, Pipeline, Result, Step
from sdnet.cli import flags
from sdnet.options import UPSCALE
from support import netns
from support.pixels import psnr
from support.trials import fresh_home
from support.workers import KEY, Worker, start_workers

ROUNDS = 3
A4 = 4961, 7016


def _photo(options: Options, size: tuple[int, int]) -> Image.Image:
    return Image.open(str(options.init_img)).convert("RGB").resize(size, Image.Resampling.LANCZOS)


def _peak_mib(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("VmHWM"))


def _memory_of(worker: Worker, result: Result) -> str:
    used = result.statistics["workers"][worker.name]
    resident = sum(map(_peak_mib, worker.processes()))
    return f"{worker.name}: buffers {used['peak_bytes'] >> 20} MiB, processes {resident} MiB, in {used['types']}"


def agreement(options: Options) -> Iterator[str]:
    import torch
    from safetensors.torch import load_file

    from support import spandrel_nets

    path, photo = str(options.upscale_model), Image.open(str(options.init_img)).convert("RGB")
    network = spandrel_nets.load(load_file(path) if path.endswith(".safetensors") else torch.load(path))
    options, small = replace(options, mode=UPSCALE), photo.crop((96, 96, 192, 192))
    with Pipeline(discover=False) as pipeline:
        for place in ("cpu", "opencl"):
            ours = pipeline.generate(replace(options, init_img=small, place=place, type="f32")).image
            yield f"{place}, f32: {psnr(ours, spandrel_nets.enlarge(network, small)):.1f} dB against spandrel"
        whole = pipeline.generate(replace(options, upscale_tile_size=2048, place="cpu", type="f32")).image
        for kind in ("f32", "auto"):
            tiled = pipeline.generate(replace(options, place="cpu", type=kind))
            tiles, types = len(tiled.step_seconds), [each["types"] for each in tiled.statistics["workers"].values()]
            yield f"{tiles} tiles in {types}: {psnr(tiled.image, whole):.1f} dB against untiled in f32"


class _Killer(Events):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def step(self, step: Step) -> None:
        if step.done == step.total // 2:
            self._worker.kill()


def two_workers(hosts: list[netns.Host], key: str, cabled: list[CabledWorker], options: Options) -> list[str]:
    """They take turns, since a machine's speed drifts."""
    with start_workers(*workers_on(hosts, key, cabled)) as both, Pipeline([each.address for each in both]) as pipeline:
        pipeline.generate(options, place="a+b")
        rounds = [[pipeline.generate(options, place=place) for place in ("a", "a+b")] for _ in range(ROUNDS)]
        killed = pipeline.generate(options, _Killer(both[1]), place="a+b")
    one, two = (statistics.median(result.seconds for result in column) for column in zip(*rounds, strict=True))
    tiles, gains = len(killed.step_seconds), [f"{alone.seconds / shared.seconds:.2f}" for alone, shared in rounds]
    extra = (killed.seconds - (one + two) / 2) / one * tiles
    return [
        f"{tiles} tiles in {killed.statistics['workers']['a']['types']}: one worker {one:.1f} s, two {two:.1f} s, "
        f"{one / two:.2f}x; by round {', '.join(gains)}",
        f"with one killed half-way: {killed.seconds:.1f} s, which is {extra:.1f} tiles more than the work; "
        f"{psnr(killed.image, rounds[0][0].image):.0f} dB against one worker",
    ]


def memory(options: Options) -> Iterator[str]:
    for side in (480, 1376, 2496):
        with Worker("cpu", "a") as worker, Pipeline([worker.address], discover=False) as pipeline:
            result = pipeline.generate(
                replace(options, mode=UPSCALE, init_img=_photo(options, (side, side))), place="a"
            )
            yield f"{side}x{side} in {len(result.step_seconds)} tiles: {_memory_of(worker, result)}"


def inpaint(options: Options, folder: Path) -> Iterator[str]:
    """From the files to the saved PNG. At strength 1 both run all the steps."""
    photo, mask = _photo(options, (3000, 2000)), Image.new("L", (3000, 2000))
    ImageDraw.Draw(mask).ellipse((1900, 400, 2150, 650), fill=255)
    photo.save(folder / "photo.jpg", quality=95)
    mask.save(folder / "mask.png")
    plain = replace(options, init_img=None, output=folder / "plain.png")
    masked = replace(options, init_img=folder / "photo.jpg", mask=folder / "mask.png", mask_blur=4, strength=1)
    masked = replace(masked, output=folder / "masked.png")
    with Pipeline(discover=False) as pipeline:
        rounds = [[pipeline.generate(each).seconds for each in (plain, masked)] for _ in range(ROUNDS + 1)][1:]
    one, repaired = map(statistics.median, zip(*rounds, strict=True))
    result, soft = Image.open(folder / "masked.png"), np.asarray(mask.filter(ImageFilter.GaussianBlur(4))) > 0
    changed = (np.asarray(result) != np.asarray(Image.open(folder / "photo.jpg"))).any(axis=-1)
    yield f"a plain picture {one:.1f} s, the photo {repaired:.1f} s, {repaired / one:.2f}x"
    yield f"{result.size}, with {changed[~soft].sum()} pixels changed outside the soft edge and {changed.sum()} inside"


def print_size(options: Options, budget: str, folder: Path) -> Iterator[str]:
    workers = [Worker("cpu", name, args=["--max-memory", budget, "-t", 1]) for name in "ab"]
    size = {"width": options.width or A4[0], "height": options.height or A4[1]}
    options = options.updated({"init_img": _photo(options, (832, 1176)), "tiled": True, "output": folder, **size})
    with start_workers(*workers), Pipeline([each.address for each in workers], discover=False) as pipeline:
        result = pipeline.generate(options)
        yield f"{result.image.size} in {len(result.step_seconds)} steps and {result.seconds:.0f} s"
        yield f"{result.statistics['plan']}; the coordinator took {_peak_mib(psutil.Process())} MiB with mapped files"
        yield from (_memory_of(each, result) for each in workers if each.name in result.statistics["workers"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("row", choices=("agreement", "workers", "memory", "inpaint", "print"))
    parser.add_argument("photo")
    parser.add_argument("--max-memory", default="3G")
    (args, words), picture = parser.parse_known_args(), argparse.ArgumentParser()
    flags.add_picture_flags(picture)
    options = flags.read_options(picture.parse_args(["-p", "a photo", "-i", args.photo, *words]))
    if args.row == "workers":
        print(*on_cables("finishing", "two_workers", [CabledWorker()] * 2, replace(options, mode=UPSCALE)), sep="\n")
        return
    os.environ.update(SDNET_KEY=KEY, SDNET_INTERFACE="127.0.0.1")
    with fresh_home(), tempfile.TemporaryDirectory() as folder:
        rows = {
            "agreement": agreement(options),
            "memory": memory(options),
            "inpaint": inpaint(options, Path(folder)),
            "print": print_size(options, args.max_memory, Path(folder)),
        }
        for line in rows[args.row]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
