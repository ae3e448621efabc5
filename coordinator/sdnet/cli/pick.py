"""`sdnet pick`: mark a farm's pictures as kept or rejected, and list the marks."""

from __future__ import annotations

import argparse
import difflib
import json
import logging
import os
import re
import shlex
import unicodedata
from collections import defaultdict
from pathlib import Path

from sdnet.cli.streams import on_one_line
from sdnet.farm.folder import go_back
from sdnet.farm.journal import FolderInUse
from sdnet.farm.manifest import update_verdicts
from sdnet.farm.verdicts import Verdicts
from sdnet.library.marks import EARLIER, Verdict, changing_marks, content_id_of, is_farm_folder
from sdnet.pictures.writing import FORMATS
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_FLAGS = {"keep": Verdict.KEPT, "reject": Verdict.REJECTED, "clear": None}
_CONTACT_SHEET = re.compile(r"(sdnet-(\d+-)?)?contact-sheet.*")
_UNKNOWN_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the -o of `sdnet farm`")
    helps = {
        "keep": f"no changed row or flag replaces these; one in {EARLIER}/ gets its name back",
        "reject": "`sdnet redo` draws these again, with new seeds",
        "clear": "take the mark off these",
    }
    for flag, text in helps.items():
        parser.add_argument(f"--{flag}", nargs="+", action="extend", default=[], metavar="NAME", help=text)
    parser.add_argument("--json", action="store_true", help="print the marks as JSON")


def farm_folder(typed: str) -> Path:
    folder = Path(os.path.expanduser(typed))
    if not is_farm_folder(folder):
        cause = "is not a farm's folder, since it has no journal" if os.path.exists(folder) else "does not exist"
        raise SdnetError(f"{folder} {cause}; give the folder that `sdnet farm` had as -o")
    return folder


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Pictures:
    """The pictures in a farm's folder, by whatever a user may call them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = set(self._listed("")) | set(self._listed(f"{EARLIER}/"))
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        for file in sorted(self.files):
            for spelling in (file, os.path.splitext(file)[0]):
                self._by_spelling[_folded(spelling)].append(file)

    def _listed(self, prefix: str) -> list[str]:
        if not os.path.isdir(self._folder / prefix):
            return []
        names = (entry.name for entry in os.scandir(self._folder / prefix) if entry.is_file())
        pictures = (name for name in names if os.path.splitext(name)[1].lower() in FORMATS)
        return [prefix + name for name in pictures if not name.startswith(".") and not _CONTACT_SHEET.fullmatch(name)]

    def called(self, typed: str) -> str | None:
        """The result is None for the other things that a glob such as out/* brings along."""
        name = self._within_folder(typed)
        found = [name] if name in self.files else self._by_spelling.get(_folded(name), [])
        if len(found) == 1:
            return found[0]
        if found:
            raise SdnetError(f"{typed} may be {' or '.join(found)}; give the whole name")
        if not os.path.isabs(name) and not name.startswith("..") and os.path.lexists(self._folder / name):
            return None
        close = difflib.get_close_matches(_folded(os.path.basename(name))[:200], self._by_spelling, n=1, cutoff=0.5)
        hint = f"; did you mean {self._by_spelling[close[0]][0]}?" if close else ""
        raise SdnetError(f"{self._folder} has no picture {typed}{hint}")

    def _within_folder(self, typed: str) -> str:
        """A path may start from the working folder, or from the farm's."""
        path = Path(os.path.expanduser(typed))
        parent = os.path.realpath(path.parent)
        for prefix in ("", f"{EARLIER}/"):
            if parent == os.path.realpath(self._folder / prefix):
                return prefix + path.name
        return path.as_posix()


def _asked_verdicts(args: argparse.Namespace, pictures: _Pictures) -> dict[str, Verdict | None]:
    asked: dict[str, Verdict | None] = {}
    problems = []
    for flag, verdict in _FLAGS.items():
        for typed in getattr(args, flag):
            try:
                file = pictures.called(typed)
            except SdnetError as error:
                problems.append(on_one_line(str(error)))
                if len(problems) == _UNKNOWN_SHOWN:
                    break
                continue
            if file and asked.setdefault(file, verdict) is not verdict:
                problems.append(f"{file} is given two different marks")
            elif file and verdict is Verdict.REJECTED and file.startswith(f"{EARLIER}/"):
                problems.append(f"{file} has been replaced already, so it cannot be rejected")
    if not asked and not problems:
        problems.append("none of these is a picture of a row")
    if problems:
        raise SdnetError("\n".join([*problems, "Nothing was marked."]))
    return asked


def _mark(folder: Path, asked: dict[str, Verdict | None]) -> None:
    with changing_marks(folder) as marks:
        for file, verdict in asked.items():
            # A picture that was kept and then retouched has its mark under its earlier content.
            others = marks.verdicts.get(file, {}).items()
            marks.verdicts[file] = {content: each for content, each in others if each is Verdict.REJECTED}
            marks.set_verdict(file, content_id_of(folder / file), verdict)
    if any(file.startswith(f"{EARLIER}/") and verdict for file, verdict in asked.items()):
        try:
            go_back(folder)
        except FolderInUse:
            log.info("a farm is drawing in %s, and brings the earlier picture back when it ends", folder)
    update_verdicts(folder)


def run(args: argparse.Namespace) -> int:
    folder = farm_folder(args.folder)
    if any(getattr(args, flag) for flag in _FLAGS):
        _mark(folder, _asked_verdicts(args, _Pictures(folder)))
    verdicts = Verdicts(folder)
    current = sorted(file for file in _Pictures(folder).files if not file.startswith(f"{EARLIER}/"))
    marked = {file: verdict for file in current if (verdict := verdicts.of(file))}
    unmarked = len(current) - len(marked)
    if args.json:
        print(json.dumps({"verdicts": marked, "unmarked": unmarked}))
        return 0
    for file in sorted(marked, key=marked.__getitem__):
        print(f"{marked[file]:<10}{on_one_line(file)}")
    rejected = sum(verdict is Verdict.REJECTED for verdict in marked.values())
    advice = f"; `sdnet redo {shlex.quote(str(folder))}` draws the rejects again" if rejected else ""
    log.info("%d kept, %d rejected, %d unmarked%s", len(marked) - rejected, rejected, unmarked, advice)
    return 0
