"""`sdnet pull`: download a model from the catalogue, a hub id or a link."""

from __future__ import annotations

import argparse
import json
import logging
import shlex
import sys
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdnet.cli import flags
from sdnet.cli.streams import on_one_line
from sdnet.cli.table import table
from sdnet_proto.errors import SdnetError
from sdnet_proto.sizes import MIB, format_size

if TYPE_CHECKING:
    from sdnet.catalogue import Proposal, ProposedFile
    from sdnet.lookup.models_folder import ModelsFolder

log = logging.getLogger(__name__)

DECLINED = 1
_PROMPT = "a lighthouse at dusk"
# How each kind of file is used, after `sdnet generate PROMPT -m MODEL`.
_USES = {
    "LoRA": "--lora {}",
    "ControlNet": "--control-net {} --control-image PICTURE",
    "VAE": "--vae {}",
    "TAESD": "--taesd {}",
    "text encoder": "--llm {}",
    "IP-Adapter": "--ip-adapter {} --ip-adapter-image PICTURE",
    "image encoder": "--ip-adapter ADAPTER --clip_vision {} --ip-adapter-image PICTURE",
}
# How a detector is used, by the option that takes it.
_WITH_MAP = f'sdnet generate "{_PROMPT}" -m MODEL --control-net CONTROLNET --control-image PHOTO --preprocess'
_REPAIR = 'sdnet generate "a portrait of a sailor" -m MODEL --ad-model {}'
_DETECTOR_USES = {
    "face_detector": _REPAIR,
    "person_detector": _WITH_MAP + " pose --person-detector {}",
    "pose_detector": _WITH_MAP + " pose --pose-detector {}",
    "depth_detector": _WITH_MAP + " depth --depth-detector {}",
    "lineart_detector": _WITH_MAP + " lineart --lineart-detector {}",
    "background_detector": "sdnet generate -i PHOTO --remove-background --background-detector {}",
    "face_encoder": 'sdnet generate "a sailor" -m MODEL --ip-adapter FACEID --ip-adapter-image PHOTO --face-encoder {}',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "wanted",
        nargs="?",
        metavar="NAME",
        help="a name in the catalogue, a hub id (OWNER/NAME[:FILE]), a link, or a denoiser that lacks its encoder or "
        "VAE; without it, the catalogue is listed",
    )
    add("--quant", default="", metavar="TYPE", help="such as Q4_0 or BF16 (default: the best that the devices hold)")
    add("-y", "--yes", action="store_true", help="download without asking")
    add("--dry-run", action="store_true", help="show the choice, and download nothing")
    add("--models-dir", metavar="FOLDER", help="where the files go (default: models in SDNET_HOME)")
    add("--json", action="store_true", help="print the catalogue, or what was pulled, as JSON")
    flags.add_some_picture_flags(parser, "the pictures to choose for", ("width", "height", "place", "split"))
    flags.add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    # These are imported late, so that --help and a mistyped flag answer at once.
    from sdnet.catalogue import check_disk, propose, pull
    from sdnet.cli.progress import shown_progress
    from sdnet.context import Context
    from sdnet.lookup.models_folder import ModelsFolder
    from sdnet.pipeline import Pipeline

    root = Path(expanduser(args.models_dir)) if args.models_dir else None
    if root and args.wanted and not args.dry_run and root.parent.is_dir() and not root.exists():
        root.mkdir()
    folder = ModelsFolder(root)
    if args.wanted is None:
        if args.quant:
            raise SdnetError("--quant needs a model to pull, as in: sdnet pull klein --quant Q4_0")
        _list_catalogue(folder, args.json)
        return 0
    pipeline = Pipeline(**flags.cluster_settings(args))
    with pipeline, shown_progress() as progress, Context(progress).active():
        proposal = propose(args.wanted, pipeline, folder, args.quant, flags.read_options(args))
    size = proposal.bytes
    print(_describe(proposal), file=sys.stderr, flush=True)
    check_disk(proposal)
    if not args.dry_run:
        if size and not args.yes and not _agrees():
            print("Nothing was downloaded.", file=sys.stderr)
            return DECLINED
        with shown_progress() as progress, Context(progress).active():
            proposal = pull(proposal)
    command = _next_command(proposal, args)
    if args.json:
        print(json.dumps(_report(proposal) | {"bytes": size, "command": command}))
    elif not args.dry_run:
        print("\nIt is ready. To use it, run:", file=sys.stderr, flush=True)
        print(command)
    return 0


def _list_catalogue(folder: ModelsFolder, as_json: bool) -> None:
    from sdnet.catalogue import entries, is_here

    if as_json:
        fields = ("name", "title", "about", "kind", "size", "licence", "page")
        listed = [{key: getattr(each, key) for key in fields} | {"here": is_here(each, folder)} for each in entries()]
        print(json.dumps({"catalogue": listed}))
        return
    rows = [("NAME", "SIZE", "HERE", "WHAT IT IS")]
    for entry in entries():
        rows.append((entry.name, entry.size, "yes" if is_here(entry, folder) else "", f"{entry.title}: {entry.about}"))
        rows.append(("", "", "", f"  Licence: {entry.licence}"))
    print(table(rows))
    print("\n`sdnet pull NAME` downloads one in the best type that your devices hold. It takes hub ids and links too.")


def _describe(proposal: Proposal) -> str:
    heading = ", ".join(filter(None, [proposal.title, proposal.quant]))
    rows = [("", file.role, format_size(file.size) if file.size else "", _state(file)) for file in proposal.files]
    lines = [*proposal.reasons]
    if proposal.page:
        lines.append(f"Licence: {proposal.licence or 'not stated'}; see {proposal.page}")
    for file in proposal.files:
        if file.licence not in ("", proposal.licence) and not file.is_here:
            lines.append(f"Licence of the {file.role}: {file.licence}")
    for file in proposal.files:
        if file.offer and not file.offer.is_folder and not file.sha256:
            lines.append(f"The host lists no hash for {file.name}, so it may be checked only by its size.")
    if proposal.is_pulled:
        lines.append("It was pulled before, so nothing is downloaded.")
        if len(proposal.quants) > 1:
            lines.append(f"--quant gets another type: {', '.join(proposal.quants)}.")
    elif any(not file.size and not file.is_here for file in proposal.files):
        lines.append("Download: the host does not state its size")
    else:
        lines.append(f"Download: {format_size(proposal.bytes)}" if proposal.bytes else "Download: nothing")
    return "\n".join([on_one_line(heading), table(rows), *map(on_one_line, lines)])


def _state(file: ProposedFile) -> str:
    return f"{file.path} (here already)" if file.is_here else str(file.path)


def _agrees() -> bool:
    """A script has nobody to ask."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    print("Download it? [Y/n] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    return bool(answer) and answer.strip().lower() in ("", "y", "yes")


def _next_command(proposal: Proposal, args: argparse.Namespace) -> str:
    """It repeats the size, the place and the workers, since the types were chosen for those."""
    from sdnet.lookup.catalogue import entry_named
    from sdnet.lookup.detectors import option_for

    name = shlex.quote(proposal.name)
    entry = entry_named(proposal.pulled_as)
    model = entry.base if entry and entry.base else "MODEL"
    if proposal.kind == "model":
        words = [f'sdnet generate "{_PROMPT}" -m {name}']
        words += [f"--{flag} {shlex.quote(value)}" for flag, value in args.given]
    elif proposal.kind == "upscaler":
        words = [f"sdnet upscale PICTURE --upscale-model {name}"]
    elif proposal.kind == "detector":
        option = entry.option if entry else option_for(str(proposal.files[0].path))
        words = [_DETECTOR_USES.get(option, _REPAIR).format(name)]
    elif proposal.kind == "embedding":
        words = [f"sdnet generate {shlex.quote(f'{_PROMPT}, {proposal.name}')} -m MODEL"]
        words += ["--models-dir", shlex.quote(args.models_dir)] if args.models_dir else []
    else:
        use = "--clip_l {}" if proposal.kind == "text encoder" and proposal.family == "CLIP" else None
        words = [f'sdnet generate "{_PROMPT}" -m {model}', (use or _USES.get(proposal.kind, "")).format(name)]
        words += [entry.flags] if entry and entry.flags else []
    words += [f"--worker {shlex.quote(address)}" for address in flags.addresses(args)]
    words += [f"--max-memory {args.max_memory // MIB}M"] if args.max_memory and args.max_memory >= MIB else []
    return " ".join(words)


def _report(proposal: Proposal) -> dict[str, Any]:
    fields = ("name", "title", "kind", "quant", "quants", "reasons", "fits", "licence", "page")
    files = [
        {"role": file.role, "path": str(file.path), "bytes": file.size, "was_here": file.is_here}
        for file in proposal.files
    ]
    return {field: getattr(proposal, field) for field in fields} | {"files": files}
