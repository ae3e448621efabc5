"""`sdnet generate` and `sdnet upscale`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdnet.cli import flags
from sdnet.cli.streams import on_one_line
from sdnet.options import FIELDS, MAX_STEPS, UPSCALE, Options, values
from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import format_size

if TYPE_CHECKING:
    from sdnet.cli.progress import PreviewFile

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_picture_flags(parser)
    flags.add_cluster_flags(parser, keeps_warm=True)
    _add_output_flags(parser)


def add_upscale_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", metavar="PICTURE", help="a picture, or a folder of them")
    flags.add_upscale_flags(parser)
    flags.add_cluster_flags(parser, keeps_warm=True)
    _add_output_flags(parser)


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT.png", help=FIELDS["output"].help)
    add("--json", action="store_true", help="print a report of the run, in place of the pictures' names")
    add("--preview", default="none", choices=("none", "proj", "tae", "vae"), help="write a rough picture as it samples")
    add("--preview-path", metavar="FILE", help="default: preview.png, or a free name if that file is yours")
    add("--preview-interval", default=1, metavar="N", help="steps between previews (default: 1)")
    add("--trace", metavar="FILE", help="write a timeline across the workers, which Perfetto opens")


def run(args: argparse.Namespace) -> int:
    if not args.given and args.bare_prompt is None:
        raise SdnetError('say what to draw, as in: sdnet generate "a red house at sunset" -m demo')
    return _draw(flags.read_options(args).sized_by(dict(args.given)), args)


def run_upscale(args: argparse.Namespace) -> int:
    return _draw(flags.read_options(args).updated({"mode": UPSCALE, "init-img": args.picture}), args)


def _draw(options: Options, args: argparse.Namespace) -> int:
    options = options.updated({"output": os.curdir if args.output is None else args.output})
    if args.trace is not None and (os.path.isdir(args.trace) or not os.access(Path(args.trace).parent, os.W_OK)):
        raise SdnetError(f"--trace {args.trace} cannot be written; name a file in a folder that exists")

    flags.start_discovery()
    # These are imported late, so that --help and a mistyped flag answer at once.
    from sdnet.cli.progress import shown_progress
    from sdnet.pipeline import Pipeline
    from sdnet.trace import Trace

    also_read = flags.files_read(args)
    preview = _check_trace_and_preview(options, args, also_read)
    trace = Trace() if args.trace else None
    with Pipeline(**flags.cluster_settings(args)) as pipeline:
        with shown_progress() as progress:
            progress.shows_seeds = not options.only_upscales
            progress.preview = preview
            result = pipeline.generate(options, progress, trace=trace, also_read=also_read)
        progress.summarise(result)
        _print_report(result.report(), args.json)
    if trace:
        trace.write(args.trace)
    return 0


def _check_trace_and_preview(options: Options, args: argparse.Namespace, also_read: list[str]) -> PreviewFile | None:
    """Refuse a trace or a preview that would replace an input, and return the preview if one is wanted."""
    if not args.trace and args.preview == "none":
        return None
    from sdnet.cli.progress import PreviewFile
    from sdnet.pipeline.output import InputFiles

    inputs = InputFiles(options, also_read)
    if args.trace:
        inputs.refuse("--trace", args.trace)
        if os.path.realpath(args.trace) == os.path.realpath(options.output or ""):
            raise SdnetError(f"--trace would replace the picture {args.trace}; choose another name")
    if args.preview == "none":
        return None
    interval = flags.read_flag("--preview-interval", values.whole(1, MAX_STEPS), args.preview_interval)
    preview = PreviewFile(args.preview_path, interval, inputs)
    if args.preview != "proj":
        log.warning("--preview %s shows the latent's colours, as proj does, so that no worker is held up", args.preview)
    return preview


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    log.debug("sent %s and received %s", format_size(report["bytes_sent"]), format_size(report["bytes_received"]))
    names = list(report["images"])
    if "grid" in report:
        names.append(report["grid"])
    if sys.stdout.isatty():
        names = [on_one_line(name) for name in names]
    print(json.dumps(report) if as_json else "\n".join(names), flush=True)
