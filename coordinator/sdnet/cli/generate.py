"""`sdnet generate`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from pathlib import Path

from sdnet.cli import flags
from sdnet.cli.streams import on_one_line
from sdnet.options import UPSCALE, Options
from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import format_size

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_picture_flags(parser)
    flags.add_cluster_flags(parser)
    add_output_flags(parser)


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT.png", help="a .png, .jpg or .webp file, or a folder (default: a new name here)")
    add("--json", action="store_true", help="print a report of the run, in place of the pictures' names")
    add("--preview", default="none", choices=("none", "proj", "tae", "vae"), help="write a rough picture as it samples")
    add("--preview-path", metavar="FILE", help="default: preview.png, or a free name if that file is yours")
    add("--preview-interval", default=1, metavar="N", help="steps between previews (default: 1)")
    add("--trace", metavar="FILE", help="write a timeline across the workers, which Perfetto opens")


def run(args: argparse.Namespace) -> int:
    if not args.given and args.bare_prompt is None:
        raise SdnetError('say what to draw, as in: sdnet generate "a red house at sunset" -m demo')
    return draw(flags.read_options(args), args)


def draw(options: Options, args: argparse.Namespace) -> int:
    options = options.updated({"output": os.curdir if args.output is None else args.output})
    if args.trace is not None and (os.path.isdir(args.trace) or not os.access(Path(args.trace).parent, os.W_OK)):
        raise SdnetError(f"--trace {args.trace} cannot be written; name a file in a folder that exists")

    # Imported late, so that --help and a mistyped flag answer at once.
    from sdnet.cli.preview import Preview
    from sdnet.cli.progress import shown_progress
    from sdnet.pipeline import Pipeline
    from sdnet.pipeline.output import InputFiles
    from sdnet.trace import Trace

    also_read = flags.files_read(args)
    inputs = InputFiles(options, also_read)
    if args.trace:
        inputs.refuse("--trace", args.trace)
        if os.path.realpath(args.trace) == os.path.realpath(options.output or ""):
            raise SdnetError(f"--trace would replace the picture {args.trace}; choose another name")
    trace = Trace() if args.trace else None
    preview = Preview(args, inputs) if args.preview != "none" else None
    with Pipeline(**flags.cluster_settings(args)) as pipeline:
        with shown_progress() as progress:
            progress.with_seeds, progress.preview = options.mode != UPSCALE, preview
            result = pipeline.generate(options, progress, trace=trace, also_read=also_read)
        progress.summarise(result)
        report = result.report()
        log.debug(
            "sent %s and received %s",
            *(format_size(report[key]) for key in ("bytes_sent", "bytes_received")),
        )
        names = [*report["images"], *([report["grid"]] if "grid" in report else [])]
        if sys.stdout.isatty():
            names = [on_one_line(name) for name in names]
        print(json.dumps(report) if args.json else "\n".join(names), flush=True)
    if trace:
        trace.write(args.trace)
    return 0
