"""The flags that several commands share: those of the field table, and those that choose workers.

Their names follow stable-diffusion.cpp.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from sdnet.cli import saved
from sdnet.context import Context
from sdnet.foreign import flags as foreign_flags
from sdnet.options import (
    ADETAILER,
    FIELDS,
    QUANTISED_TYPES,
    UPSCALE,
    UPSCALE_SIDES,
    Field,
    FieldKind,
    OptionError,
    Options,
    flag_of,
    values,
)
from sdnet.options.fields import FROM_PICTURE, HELP_GROUPS, PLACEMENT, PROMPTING
from sdnet.text_files import as_text
from sdnet_proto.errors import SdnetError
from sdnet_proto.key import Membership
from sdnet_proto.sizes import parse_size
from sdnet_worker.settings import KEEP_WARM_SECONDS, MAX_KEEP_WARM_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIELD_OF_FLAG = {field.flag: field for field in FIELDS.values()}
_QUANTISED = re.compile(r"q[2-8]_[01k]", re.IGNORECASE)
# These flags name a file that holds a prompt.
_PROMPT_FILES = {"prompt-file": "prompt", "negative-prompt-file": "negative-prompt"}
# stable-diffusion.cpp's switches, as the options that they stand for here.
_SHORTHANDS = {
    "--fa": ("flash-attn", "on"),
    "--diffusion-fa": ("flash-attn", "unet=on"),
    "--diffusion-conv-direct": ("conv-direct", "unet=on"),
    "--vae-conv-direct": ("conv-direct", "vae=on"),
    "--clip-on-cpu": ("place", "clip=cpu"),
    "--vae-on-cpu": ("place", "vae=cpu"),
    "--control-net-cpu": ("place", "controlnet=cpu"),
}
# The flag that each of these belongs to, where that is repeated.
_OWNERS = {"ref-preprocess": "ref-image", "ip-adapter-strength": "ip-adapter"}


class _KeepInOrder(argparse.Action):
    """Adds (key, value) to `args.given` in the order typed, since the order ties a setting to its ControlNet."""

    def __init__(self, option_strings: list[str], dest: str, key: str, **settings: Any) -> None:
        super().__init__(option_strings, "given", **{**settings, "default": ()})
        self.key = key

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        namespace.given = (*namespace.given, (self.key, self.const if self.nargs == 0 else value))


def _add_value(group: Any, names: Sequence[str], key: str, metavar: str | None, help: str = "", **more: Any) -> None:
    """With no `help`, --help leaves the flag out."""
    escaped_help = help.replace("%", "%%") or argparse.SUPPRESS
    group.add_argument(*names, action=_KeepInOrder, key=key, metavar=metavar, help=escaped_help, **more)


def _add_switch(group: Any, names: Sequence[str], key: str, value: Any = True, help: str = "") -> None:
    _add_value(group, names, key, None, help, nargs=0, const=value)


def _add_field(group: Any, field: Field, help: str) -> None:
    words = (field.usage or "").split()
    short_names = [word for word in words if re.fullmatch(r"-\w", word)]
    long_names = [word for word in words if word.startswith("--")]
    names = [*short_names, f"--{field.flag}", *(f"--{flag_of(alias)}" for alias in field.aliases), *long_names]
    metavar = next((word for word in words if not word.startswith("-")), None)
    if metavar is not None:
        bare = {"nargs": "?", "const": "on"} if field.read is values.kernel_modes else {}
        _add_value(group, names, field.flag, metavar, help, **bare)
        return
    # The help of a switch that is on by default describes switching it off.
    _add_switch(group, names, field.flag, True, "" if field.default else help)
    if not field.is_control_column:
        _add_switch(group, [f"--no-{field.flag}"], field.flag, False, help if field.default else field.off_help)


def add_picture_flags(parser: argparse.ArgumentParser, *, prompt_argument: bool = True) -> None:
    """Add every flag that ends up in `Options`, except -o. `read_options` reads them."""
    if prompt_argument:
        parser.add_argument("bare_prompt", nargs="?", metavar="PROMPT", help="what to draw")
    groups = {group.title: parser.add_argument_group(group.title) for group in HELP_GROUPS}
    for field in FIELDS.values():
        if field.usage is not None:
            _add_field(groups[field.group], field, "" if field.hidden else field.help)

    # As a flag of its own, so that the switch never takes the prompt after it for its value.
    _add_switch(groups[FROM_PICTURE.title], ["--remove-background=mask"], "remove-background", "mask")

    prompting = groups[PROMPTING.title]
    for flag, prompt in _PROMPT_FILES.items():
        _add_value(prompting, [f"--{flag}"], flag, "FILE", f"read the {prompt.replace('-', ' ')} from a file")
    from_help = "draw again from a picture, its parameters or a workflow; other flags change them"
    _add_value(prompting, ["--from"], "from", "FILE", from_help)
    _add_other_tools_flags(groups[PLACEMENT.title])


def _add_other_tools_flags(group: Any) -> None:
    """stable-diffusion.cpp's flags that are no rows of the table. --help leaves them out."""
    _add_value(group, ["--backend"], "backend", "PLACES")
    _add_switch(group, ["--taesd-preview-only"], "taesd-preview-only")
    for flag, (key, value) in _SHORTHANDS.items():
        _add_switch(group, [flag], key, value)
    for flag, theirs in foreign_flags.FLAGS.items():
        if theirs.takes_value:
            _add_value(group, [f"--{flag}"], flag, "X")
        else:
            _add_switch(group, [f"--{flag}"], flag)


def add_upscale_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `sdnet upscale` has a use for. The command itself sets the mode and the picture."""
    sides = {name: FIELDS[side] for side, name in UPSCALE_SIDES.items()}
    fields = [field for field in FIELDS.values() if field.in_upscale and field.usage is not None]
    for title in (group.title for group in HELP_GROUPS):
        group = parser.add_argument_group(title)  # --help leaves out a group that stays empty.
        for field in fields:
            if field.group == title and not field.per_request and not field.hidden:
                side = sides.get(field.name)  # Here -W and --width are spellings of --upscale-width.
                spelt = replace(field, usage=side.usage, aliases=(side.name,)) if side else field
                _add_field(group, spelt, field.upscale_help or field.help)


def add_some_picture_flags(parser: argparse.ArgumentParser, title: str, names: Sequence[str]) -> None:
    """Add the flags of these fields alone. `read_options` reads them, over the saved defaults."""
    group = parser.add_argument_group(title)
    for name in names:
        _add_field(group, FIELDS[name], FIELDS[name].help)


def add_worker_flag(parser: argparse._ActionsContainer) -> None:
    """Add --worker, which `addresses` reads."""
    help = "a worker that discovery cannot find"
    parser.add_argument("--worker", action="append", default=[], metavar="HOST:PORT", help=help)


def add_cluster_flags(parser: argparse.ArgumentParser, *, keeps_warm: bool = False) -> None:
    """Add the flags that choose workers. `cluster_settings` reads them.

    A command that `keeps_warm` shares this machine's warm workers. Any other starts workers that end with it.
    """
    group = parser.add_argument_group("workers")
    add_worker_flag(group)
    add = group.add_argument
    size = _argument_type(parse_size)
    threads = _argument_type(_read_threads)
    add("-t", "--threads", type=threads, metavar="N", help="for a CPU worker started here (default: one a core)")
    add("--max-memory", type=size, metavar="SIZE", help="the budget of each worker started here, such as 5G")
    add("--max-alloc", type=size, metavar="SIZE", help="their largest buffer, such as 1024M")
    if keeps_warm:
        help = f"how long they and their model stay for the next command (default: {KEEP_WARM_SECONDS})"
        add("--keep-warm", type=_argument_type(_read_keep_warm), metavar="SECONDS", help=help)


def _argument_type(read: Callable[[str], T]) -> Callable[[str], T]:
    """argparse shows the text of an ArgumentTypeError, but not that of a ValueError."""

    def convert(text: str) -> T:
        try:
            return read(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return convert


def _read_threads(text: str) -> int | None:
    count = values.read_whole(-1, 4096, text)
    return count if count > 0 else None


def _read_keep_warm(text: str) -> int:
    return values.read_whole(0, MAX_KEEP_WARM_SECONDS, text)


def read_flag(flag: str, read: Callable[[Any], T], value: object) -> T:
    """Read the value of a command's own flag, such as "--port", with one of the readers in `values`."""
    try:
        return read(value)
    except ValueError as problem:
        raise OptionError(f"{flag} {problem}") from None


def cluster_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `Roster` and `Pipeline`."""
    limits = {"threads": args.threads, "max_memory": args.max_memory, "max_alloc": args.max_alloc}
    if "keep_warm" in args:
        limits["keep_warm"] = _keep_warm_seconds(args)
    return {"addresses": addresses(args), **limits}


def _keep_warm_seconds(args: argparse.Namespace) -> int:
    if args.keep_warm is not None:
        return args.keep_warm
    text = os.environ.get("SDNET_KEEP_WARM")
    return read_flag("SDNET_KEEP_WARM", _read_keep_warm, text) if text else KEEP_WARM_SECONDS


def start_discovery() -> None:
    """Ask the network for workers now, so that they answer while the command loads its libraries and its model."""
    with suppress(SdnetError):  # the roster meets the same problem, and reports it
        if Membership().ring.keys:
            from sdnet.mdns_browser import start_early  # a machine with no key never loads zeroconf

            start_early()


def addresses(args: argparse.Namespace) -> tuple[str, ...]:
    return tuple(address.strip() for given in args.worker for address in given.split(",") if address.strip())


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """What was typed, over the saved defaults. It is keyed by flag, for `Options.updated`."""
    given = _by_flag(args.given)
    if getattr(args, "bare_prompt", None) is not None:
        if "prompt" in given:
            raise OptionError(
                f"there are two prompts, {values.shown(given['prompt'])} and {values.shown(args.bare_prompt)}",
                field="prompt",
                usage="put quotes around text that has spaces",
            )
        given["prompt"] = args.bare_prompt
    given = saved.still_valid(_by_flag(getattr(args, "saved", ())), given) | given
    if given.pop("taesd-preview-only", False):
        given.pop("taesd", None)
    return given


def _by_flag(typed: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    foreign_flags.judge_mode(dict(typed).get("mode", ""))
    given: dict[str, Any] = {}
    typed = _with_ref_preprocess(typed)
    settings: dict[str, list[tuple[int, Any]]] = {}
    owners = _OWNERS | dict.fromkeys(_control_settings(typed), "control-net")
    for key, value in typed:
        if key == "backend":
            key = "place"
            value = foreign_flags.place_of(value)
        if key in foreign_flags.FLAGS:
            foreign_flags.judge(key, value)
        elif key == "type" and _QUANTISED.fullmatch(value) and value.lower() not in QUANTISED_TYPES:
            log.warning("sdnet does not quantise to %s, so the weights stay as they are; it has q8_0 and q4_0", value)
        elif key in owners:
            latest = max(len(given.get(owners[key], ())) - 1, 0)
            settings.setdefault(key, []).append((latest, value))
        elif key in _FIELD_OF_FLAG and _FIELD_OF_FLAG[key].repeats:
            given.setdefault(key, []).append(value)
        elif key in _PROMPT_FILES:
            given[_PROMPT_FILES[key]] = _read_prompt(key, value)
        else:
            given[key] = value
    for key, column in settings.items():
        given[key] = _column(column, len(given.get(owners[key], ())))
    if counts := _ip_adapter_counts(typed):
        given.setdefault("ip-adapter-counts", counts)
    if given.get("mode", "img_gen") not in ("img_gen", "txt2img", "img2img", UPSCALE, ADETAILER):
        raise OptionError("sdnet only draws pictures: --mode must be img_gen, txt2img, img2img, upscale or adetailer")
    return given


def _with_ref_preprocess(typed: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """--preprocess belongs to the ControlNet or the reference picture before it, or else to the first of them."""
    takers = ("control-net", "control-image", "ref-image")
    latest = next((key for key, _ in typed if key in takers), None)
    renamed = []
    for key, value in typed:
        latest = key if key in takers else latest
        renamed.append(("ref-preprocess" if key == "preprocess" and latest == "ref-image" else key, value))
    return renamed


def _ip_adapter_counts(typed: Sequence[tuple[str, Any]]) -> list[int]:
    """How many pictures follow each of several adapters. It is empty unless each has some, and none comes earlier."""
    counts = [0]
    for key, _ in typed:
        if key == "ip-adapter":
            counts.append(0)
        elif key == "ip-adapter-image":
            counts[-1] += 1
    earlier, *own = counts
    return own if len(own) > 1 and all(own) and not earlier else []


def _control_settings(typed: Sequence[tuple[str, Any]]) -> set[str]:
    """The flags that belong to the --control-net before them."""
    flags = {field.flag for field in FIELDS.values() if field.is_control_column} - {"control-net"}
    counts = Counter(key for key, _ in typed)
    # Images pair up with the nets by their number, unless some net has none and sees what is redrawn.
    redraws = counts["tiled"] or counts["init-img"]
    if not (redraws and counts["control-image"] < counts["control-net"]):
        flags.remove("control-image")
    return flags


def _column(typed: list[tuple[int, Any]], owners: int) -> list[Any]:
    """A setting belongs to the ControlNet, reference or adapter before it, unless there is exactly one for each."""
    if not owners or len(typed) == owners:
        return [value for _, value in typed]
    return [dict(typed).get(owner) for owner in range(owners)]


def _read_prompt(flag: str, name: str) -> str:
    try:
        with open(values.path(name), "rb") as file, as_text(file) as text:
            return text.read(1 << 20).strip()
    except (OSError, ValueError) as problem:
        raise OptionError(f"--{flag} {name}: {getattr(problem, 'strerror', problem)}") from None


def read_options(args: argparse.Namespace) -> Options:
    given = given_options(args)
    if "from" not in given:
        return Options.from_dict(given)
    # These are imported late, since they bring in numpy and gRPC.
    from sdnet.cli.progress import shown_progress
    from sdnet.records.from_image import options_from_picture

    picture = os.path.expanduser(given.pop("from"))
    folders = {field.flag for field in FIELDS.values() if field.kind is FieldKind.FOLDER}
    only_saved = given.keys() - dict(args.given).keys()
    saved_folders = {flag: given.pop(flag) for flag in only_saved & folders}
    with shown_progress() as progress, Context(progress).active():
        return options_from_picture(picture, given, saved_folders)


def files_read(args: argparse.Namespace) -> list[str]:
    """The files that `read_options` takes settings from."""
    given = (*getattr(args, "saved", ()), *args.given)
    return [os.path.expanduser(value) for key, value in given if key == "from" or key in _PROMPT_FILES]
