#!/usr/bin/env python3
"""How much `--split patches` changes the pictures of a trained model, beside how much Q4_0 weights change them.

    python tools/demo_model/train_flow.py flow
    patches_quality.py flow sheet.png --steps 4 8 16 --patches 4 8 --exact-steps 1 2 3 4

Every figure is a PSNR against the picture that one worker draws from the unquantised model. The patches are drawn by
real workers on this machine. The sheet has a row of pictures for each line that is printed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gguf
import numpy as np
from agreement import psnr
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

from sdnet import Options, Pipeline, Result
from support.workers import KEY, Worker, start_workers

SIZE, LABEL_HEIGHT = 256, 22
PROMPTS = (
    "a red house in a meadow at sunset",
    "a white lighthouse by the sea at night",
    "a blue balloon over the desert by day",
    "a green tree in the snow in the morning",
    "a yellow boat at sea at sunset",
    "a purple house in the snow at night",
    "an orange lighthouse in a meadow by day",
    "a pink tree in the desert at sunset",
)


class Row(NamedTuple):
    label: str
    pictures: list[Image.Image]


def write_q4_0(model: Path, path: Path) -> None:
    """Only the blocks' matrices are quantised. Some published files quantise more, and change the picture more."""
    kind = gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(path, "flux")
    for name, value in load_file(model / "transformer/diffusion_pytorch_model.safetensors").items():
        if value.ndim == 2 and "blocks." in name:
            writer.add_tensor(name, gguf.quantize(value.astype(np.float32), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def draw(pipeline: Pipeline, options: Options, count: int) -> list[Result]:
    """Each picture has a seed of its own, and the prompts take turns."""
    return [
        pipeline.generate(replace(options, prompt=PROMPTS[seed % len(PROMPTS)], seed=seed)) for seed in range(count)
    ]


def row_of(label: str, results: Sequence[Result]) -> Row:
    return Row(f"{results[0].options.steps} steps, {label}", [result.image for result in results])


def patched_rows(pipeline: Pipeline, options: Options, exact_steps: Sequence[int], count: int) -> Iterator[Row]:
    """The default number of exact steps comes first."""
    results = draw(pipeline, options, count)
    settled = results[0].options
    patches = f"{settled.patches} patches"
    yield row_of(f"{patches}, {settled.exact_steps} exact (default)", results)
    for exact in exact_steps:
        if exact < settled.steps and exact != settled.exact_steps:
            yield row_of(f"{patches}, {exact} exact", draw(pipeline, replace(options, exact_steps=exact), count))


def decibels(row: Row, exact: Row) -> np.ndarray:
    return np.array([psnr(*pair) for pair in zip(row.pictures, exact.pictures, strict=False)])


def report(row: Row, exact: Row, quantised: Row | None = None) -> None:
    """Pictures differ much in how easily they change, so the comparison with Q4_0 is made picture by picture."""
    own = decibels(row, exact)
    line = f"{row.label:42} mean {own.mean():5.1f} dB, least {own.min():5.1f}"
    if quantised and len(own) > 1 and np.isfinite(own).all():
        gains = own - decibels(quantised, exact)
        error = gains.std(ddof=1) / len(gains) ** 0.5
        line += f", {gains.mean():+5.1f} against Q4_0 (standard error {error:.1f})"
    print(line, flush=True)


def measure(pipeline: Pipeline, alone: Options, shared: Options, q4_0: Path, args: argparse.Namespace) -> list[Row]:
    """Print and return the rows for one number of steps."""
    exact = row_of("one worker", draw(pipeline, alone, args.pictures))
    quantised = row_of("Q4_0", draw(pipeline, replace(alone, diffusion_model=str(q4_0)), args.pictures))
    report(quantised, exact)
    rows = [exact, quantised]
    for patches in args.patches:
        for row in patched_rows(pipeline, replace(shared, patches=patches), args.exact_steps, args.pictures):
            report(row, exact, quantised)
            rows.append(row)
    # This differs only by rounding, which one picture is enough to show.
    every = row_of("every step exact, one picture", draw(pipeline, replace(shared, exact_steps=shared.steps), 1))
    report(every, exact)
    return [*rows, every]


def contact_sheet(rows: Sequence[Row]) -> Image.Image:
    height = LABEL_HEIGHT + SIZE
    columns = min(len(PROMPTS), len(rows[0].pictures))
    sheet = Image.new("RGB", (columns * SIZE, len(rows) * height), "white")
    for index, row in enumerate(rows):
        ImageDraw.Draw(sheet).text((4, index * height + 2), row.label, "black", font_size=16)
        for column, picture in enumerate(row.pictures[:columns]):
            sheet.paste(picture, (column * SIZE, index * height + LABEL_HEIGHT))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the folder that train_flow.py wrote")
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--patches", type=int, nargs="+", default=[None], help="default: sdnet's, for the workers")
    parser.add_argument("--exact-steps", type=int, nargs="*", default=[1, 2, 3, 4], help="besides sdnet's default")
    parser.add_argument("--pictures", type=int, default=len(PROMPTS))
    parser.add_argument("--flow-shift", type=float, help="default: klein's, which is about 7")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    os.environ["SDNET_KEY"] = KEY
    names = [f"w{index}" for index in range(args.workers)]
    threads = max(1, (os.cpu_count() or 1) // args.workers)
    common = Options(model=str(args.model), width=SIZE, height=SIZE, cfg_scale=1, flow_shift=args.flow_shift)
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        start_workers(*(Worker(args.device, name, args=["--threads", threads]) for name in names)) as workers,
        Pipeline([worker.address for worker in workers], discover=False) as pipeline,
    ):
        q4_0 = Path(folder, "klein-q4_0.gguf")
        write_q4_0(args.model, q4_0)
        for steps in args.steps:
            alone = replace(common, steps=steps, place=names[0])
            shared = replace(alone, place=f"unet={'+'.join(names)},{names[0]}", split="patches")
            rows += measure(pipeline, alone, shared, q4_0, args)
            contact_sheet(rows).save(args.sheet)


if __name__ == "__main__":
    main()
