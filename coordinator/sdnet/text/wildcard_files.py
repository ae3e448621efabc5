"""The folder of lists that __name__ draws from. No name leads out of it."""

from __future__ import annotations

import difflib
import fnmatch
import logging
import os
import re
import unicodedata
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath

from sdnet.text.dialects import COMMENT_LINE
from sdnet.text.syntax import MAX_CHARACTERS, PromptError
from sdnet.text.wildcard_syntax import Choice, Template, parse, weight_at
from sdnet.text_files import as_text, may_be_misread
from sdnet.values import shown
from sdnet_proto.sizes import MIB

log = logging.getLogger(__name__)

# Each is for all the files that one prompt can reach.
MAX_FILES = 2000
MAX_BYTES = 16 * MIB
MAX_LINES = 500_000
MAX_MARKS = 100_000  # each {, | and __ has to be parsed

_OTHER_FORMATS = (".yaml", ".yml", ".json")
_VARIABLE = re.compile(r"(?<!\$)\$\{\w+[:}]|%\{")


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(64)
def _text(path: str, _size: int, _modified: int) -> str:
    with open(path, "rb") as file, as_text(file) as decoded:
        text = decoded.read(MAX_BYTES)
    if may_be_misread(text, decoded):
        line = next((line for line in text.split("\n") if not line.isascii()), "")
        log.warning("%s is not UTF-8 and is read as %s; if that is wrong, save it as UTF-8", path, shown(line))
    return text


@lru_cache(64)
def _options(text: str) -> Choice:
    """Kept, because every row of a farm may name the same long list."""
    options: list[Template] = []
    weights: list[int] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.partition(" # ")[0].strip().strip("\ufeff\x1a")
        if not line or re.match(COMMENT_LINE, line):
            continue
        weight, start = weight_at(line)
        try:
            if weight:
                options.append(_line(line[start:].lstrip()))
                weights.append(weight)
        except PromptError as problem:
            raise PromptError(f"line {number}: {problem}") from None
    if not options:
        raise PromptError("there is nothing to choose from; write one option on each line")
    return Choice(tuple(options), tuple(weights))


def _line(line: str) -> Template:
    if len(line) > MAX_CHARACTERS:
        raise PromptError(f"a line may have {MAX_CHARACTERS:,} characters; write one option on each")
    if "{" not in line and "__" not in line:
        return line
    if _VARIABLE.search(line):
        raise PromptError(f"sdnet has no wildcard variables or wrappers, as in {shown(line)}")
    return parse(line)


class WildcardFolder:
    """It counts what it reads against the limits."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.realpath(path))
        self._read: dict[Path, Choice] = {}
        self._used = [0, 0, 0, 0]

    def names(self) -> list[str]:
        """Of its lists, as a prompt writes them between __ and __."""
        return [name[:-4] for name in self._lists.values()]

    def find(self, name: str) -> tuple[Path, ...]:
        """The file of that name, in any letter case and any subfolder, or all that a name with * matches."""
        if PureWindowsPath(name).anchor or ".." in name.split("/") or "\0" in name:
            raise _outside(name)
        stem = name[:-4] if name.lower().endswith(".txt") else name
        if "*" not in name and os.path.isfile(exact := self._inside(f"{stem}.txt", name)):
            return (exact,)
        wanted = _folded(stem)
        if "*" in name:
            found = fnmatch.filter(self._lists, wanted.replace("**/", "*").replace("[", "[[]").replace("?", "[?]"))
        elif wanted in self._lists:
            found = [wanted]
        elif len(found := [known for known in self._lists if known.endswith(f"/{wanted}")]) > 1:
            raise PromptError(
                f"several wildcard files are called {shown(name)}; write __{found[0]}__ or __{found[1]}__"
            )
        if not found:
            raise PromptError(f"the wildcard folder has no {shown(stem + '.txt')}; {self._hint(name)}")
        if len(found) > MAX_FILES:
            raise PromptError(f"a prompt's wildcards may reach {MAX_FILES:,} files, and __{name}__ matches more")
        return tuple(self._inside(self._lists[known], name) for known in found)

    def options(self, path: Path) -> Choice:
        if path not in self._read:
            try:
                status = path.stat()
                self._count(1, status.st_size, 0, 0)
                text = _text(str(path), status.st_size, status.st_mtime_ns)
                self._count(0, 0, text.count("\n"), text.count("{") + text.count("|") + text.count("__"))
                self._read[path] = _options(text)
            except (OSError, ValueError, PromptError) as problem:
                cause = getattr(problem, "strerror", problem)
                raise PromptError(f"the wildcard file {self.name_of(path)}: {cause}") from None
        return self._read[path]

    def count_lines(self, lines: int, source: str) -> None:
        """A name with * copies the lines that it joins, so they count again."""
        try:
            self._count(0, 0, lines, 0)
        except PromptError as problem:
            raise PromptError(f"the wildcard {shown(source)}: {problem}") from None

    def name_of(self, path: Path) -> str:
        return path.relative_to(self._path).as_posix()

    def _count(self, *amounts: int) -> None:
        self._used = [used + amount for used, amount in zip(self._used, amounts, strict=True)]
        limits = (MAX_FILES, "files"), (MAX_BYTES, "bytes"), (MAX_LINES, "lines"), (MAX_MARKS, "of {, | and __")
        for used, (limit, what) in zip(self._used, limits, strict=True):
            if used > limit:
                raise PromptError(f"a prompt's wildcards may reach {limit:,} {what} in all, and this is beyond that")

    def _inside(self, relative: str, name: str) -> Path:
        if not (path := Path(os.path.realpath(self._path / relative))).is_relative_to(self._path):
            raise _outside(name)
        return path

    @cached_property
    def _files(self) -> list[str]:
        found: list[str] = []
        for parent, folders, names in os.walk(self._path):
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths = (Path(parent, name) for name in names if not name.startswith("."))
            found += [self.name_of(path) for path in paths if os.path.isfile(path)]
        return sorted(found)

    @cached_property
    def _lists(self) -> dict[str, str]:
        return {_folded(name[:-4]): name for name in self._files if name.lower().endswith(".txt")}

    def _hint(self, name: str) -> str:
        wanted = _folded(name)
        if any(known.startswith(f"{wanted}/") for known in self._lists):
            return f"to draw from every list in that subfolder, write __{name}/*__"
        if close := difflib.get_close_matches(wanted, list(self._lists)[:MAX_FILES], n=1):
            return f"did you mean __{self._lists[close[0]][:-4]}__?"
        if other := next((file for file in self._files if file.lower().endswith(_OTHER_FORMATS)), None):
            return f"sdnet reads .txt lists, and not YAML or JSON such as {other}"
        return f"add that file, or write \\__{name}__ to keep it as text"


def _outside(name: str) -> PromptError:
    return PromptError(f"the wildcard {shown(f'__{name}__')} leads outside the wildcard folder; copy its file in there")
