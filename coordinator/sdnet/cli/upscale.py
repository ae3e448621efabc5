"""`sdnet upscale`."""

from __future__ import annotations

import argparse

from sdnet.cli import flags, generate
from sdnet.options import UPSCALE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", metavar="PICTURE", help="a picture, or a folder of them")
    flags.add_upscale_flags(parser)
    flags.add_tile_placement_flags(parser)
    flags.add_cluster_flags(parser)
    generate.add_output_flags(parser)


def run(args: argparse.Namespace) -> int:
    return generate.draw(flags.read_options(args).updated({"mode": UPSCALE, "init-img": args.picture}), args)
