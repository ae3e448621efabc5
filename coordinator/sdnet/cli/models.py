"""`sdnet models`: the files that a bare name can mean."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Any

from sdnet.cli import saved
from sdnet.cli.table import table
from sdnet.files.disk_cache import size_of
from sdnet.files.sources import DEMO
from sdnet.lookup.descriptions import Descriptions
from sdnet.lookup.models_folder import DETECTOR, FILE_KINDS, ModelsFolder
from sdnet.lookup.pulls import pulls
from sdnet.options import FIELDS
from sdnet.text.files import listing_once
from sdnet_proto.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models-dir", metavar="FOLDER", help=FIELDS["models_dir"].help)
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def _files(folder: ModelsFolder, descriptions: Descriptions) -> Iterator[dict[str, Any]]:
    for kind in FILE_KINDS:
        files = folder.listing(kind)
        if kind == DETECTOR:  # a YOLO that has not been exported is listed too, to say why it cannot be used
            files = folder.detector_files(".pt") | files
        for name, path in files.items():
            family, problem = descriptions.of(path, kind)
            size = None if path == DEMO else size_of(path)
            yield {"name": name, "kind": kind, "family": family, "problem": problem, "bytes": size, "path": path}


def _with_file_name(name: str, path: str) -> str:
    """A name from the catalogue does not say which file was chosen for it."""
    file = Path(path)
    return name if name in (file.stem, file.name) else f"{name} ({file.name})"


def run(args: argparse.Namespace) -> int:
    root = Path(expanduser(args.models_dir)) if args.models_dir else None
    descriptions = Descriptions()
    try:
        with listing_once():
            files = list(_files(ModelsFolder(root), descriptions))
    finally:  # an interrupted listing keeps what it has read
        descriptions.save()
    if args.json:
        print(json.dumps({"models": files}))
        return 0
    rows = [("NAME", "KIND", "SIZE", "FAMILY")]
    pulled = {pull.name.casefold() for pull in pulls()}
    for file in files:
        size = "built in" if file["bytes"] is None else format_size(file["bytes"])
        family = ": ".join(filter(None, (file["family"], file["problem"])))
        name = _with_file_name(file["name"], file["path"]) if file["name"].casefold() in pulled else file["name"]
        rows.append((name, file["kind"], size, family))
    print(table(rows))
    if not any(file["kind"] == "model" and file["path"] != DEMO for file in files):
        print("\n`sdnet pull klein` downloads a current model, and `sdnet pull` lists the others.")
    if not args.models_dir:
        print(f"\nTo list your own, give --models-dir FOLDER, or put models-dir = 'FOLDER' in {saved.path()}")
    return 0
