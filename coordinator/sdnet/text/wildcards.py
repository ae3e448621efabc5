"""Expands a prompt's wildcards by a seed, from its own choices and from the lists in the wildcard folder.

Every possible expansion is checked first, so that an error does not depend on the seed. No name can lead out of the
folder.
"""

from __future__ import annotations

import bisect
import difflib
import fnmatch
import hashlib
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from sdnet.context import warn
from sdnet.options.values import shown
from sdnet.text.dialects import COMMENT_LINE
from sdnet.text.files import existing_folder
from sdnet.text.syntax import MAX_CHARACTERS, PromptError
from sdnet.text.verbatim import unmasked
from sdnet.text.wildcard_syntax import (
    MAX_DEPTH,
    Choice,
    Template,
    WildcardFile,
    escaped,
    has_wildcards,
    literal,
    parse,
    weight_at,
)
from sdnet.text_files import as_text, may_be_misread
from sdnet_proto.errors import error_from
from sdnet_proto.home import home
from sdnet_proto.sizes import MIB

__all__ = ["ExpandedPrompt", "WildcardFolder", "Wildcards", "default_folder", "escaped", "has_wildcards", "literal"]


MAX_PICKS = 1000  # for one prompt

# Each of these limits covers all the files that one prompt can reach.
MAX_FILES = 2000
MAX_BYTES = 16 * MIB
MAX_LINES = 500_000
MAX_MARKS = 100_000  # each {, | and __ has to be parsed

_OTHER_FORMATS = (".yaml", ".yml", ".json")
_VARIABLE = re.compile(r"(?<!\$)\$\{\w+[:}]|%\{")


def default_folder() -> Path:
    return home() / "wildcards"


class ExpandedPrompt(NamedTuple):
    text: str  # with no escapes
    picks: tuple[str, ...]  # what each of the outermost wildcards gave


class _WildcardCost(NamedTuple):
    """The largest expansion that any seed can give."""

    length: int
    picks: int = 0
    depth: int = 0


class Wildcards:
    """If there is no `folder`, and none at the default place, then __name__ stays text."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._path = folder or default_folder()
        self._folder = WildcardFolder(self._path)
        self._prompts: dict[str, Template] = {}
        self._lists: dict[str, Choice] = {}  # by the name in the prompt
        self._costs: dict[Choice, _WildcardCost] = {}
        self._open: list[Path] = []

    def draw(self, prompt: str, seed: int, role: str = "prompt") -> ExpandedPrompt:
        """Each wildcard has its own random numbers, so editing the rest of the prompt leaves its pick alone."""
        template = self._checked(prompt)
        if isinstance(template, str):
            return ExpandedPrompt(template, ())
        pieces = []
        picks = []
        seen = Counter[str]()
        for part in template:
            if isinstance(part, str):
                pieces.append(part)
                continue
            seen[part.source] += 1
            pieces.append(self._drawn((part,), _numbers(f"{seed} {role} {seen[part.source]} {part.source}")))
            if pieces[-1] != part.source:
                picks.append(unmasked(pieces[-1]).strip())
        return ExpandedPrompt(_joined(pieces).strip() if picks else "".join(pieces), tuple(picks))

    def _checked(self, prompt: str) -> Template:
        if prompt not in self._prompts:
            template = parse(prompt)
            self._cost(template, 0)
            self._prompts[prompt] = template
        return self._prompts[prompt]

    def _cost(self, template: Template, depth: int) -> _WildcardCost:
        if isinstance(template, str):
            return _WildcardCost(len(template))
        costs = [self._part_cost(part, depth) for part in template]
        cost = _WildcardCost(*map(sum, zip(*costs, strict=True)))._replace(depth=max(each.depth for each in costs))
        if cost.length > MAX_CHARACTERS:
            raise PromptError(f"the wildcards{self._where()} could come to more than {MAX_CHARACTERS:,} characters")
        if cost.picks > MAX_PICKS:
            raise PromptError(f"the wildcards{self._where()} could take more than {MAX_PICKS:,} choices")
        self._check_depth(depth + cost.depth)
        return cost

    def _part_cost(self, part: str | WildcardFile | Choice, depth: int) -> _WildcardCost:
        if isinstance(part, str):
            return _WildcardCost(len(part))
        self._check_depth(depth + 1)
        one = self._file_cost(part, depth) if isinstance(part, WildcardFile) else self._option_cost(part, depth)
        count = 1 if isinstance(part, WildcardFile) else min(part.most, len(self._among(part).options))
        separators = len(part.separator) * (count - 1) if isinstance(part, Choice) and count else 0
        return _WildcardCost(one.length * count + separators, (one.picks + 1) * max(count, 1), one.depth + 1)

    def _option_cost(self, choice: Choice, depth: int) -> _WildcardCost:
        if choice not in self._costs:
            costs = [_WildcardCost(choice.longest_text), *(self._cost(option, depth + 1) for option in choice.nested)]
            self._costs[choice] = _WildcardCost(*map(max, zip(*costs, strict=True)))
        return self._costs[choice]

    def _file_cost(self, file: WildcardFile, depth: int) -> _WildcardCost:
        if file.name not in self._lists:
            self._lists[file.name] = self._list(file, depth)
        return self._option_cost(self._lists[file.name], depth)

    def _list(self, file: WildcardFile, depth: int) -> Choice:
        if Path(self._path) == default_folder() and not os.path.isdir(self._path):
            warn(f"{file.source} is drawn as text, since there is no wildcard folder", usage="see --wildcards-dir")
            return Choice((file.source,), (1,))
        existing_folder(self._path, "wildcards_dir")
        try:
            paths = self._folder.find(file.name)
        except PromptError as problem:
            if self._open:
                problem.problem = replace(
                    problem.problem, cause=(*problem.problem.cause, f" (it is named{self._where()})")
                )
            raise
        lists = []
        for path in paths:
            if path in self._open:
                circle = map(self._folder.name_of, [*self._open[self._open.index(path) :], path])
                raise PromptError(f"wildcard files name each other in a circle: {' > '.join(circle)}")
            lists.append(self._folder.options(path))
            self._open.append(path)
            try:
                self._option_cost(lists[-1], depth)
            finally:
                self._open.pop()
        if len(lists) == 1:
            return lists[0]
        self._folder.count_lines(sum(len(each.options) for each in lists), file.source)
        options = tuple(option for each in lists for option in each.options)
        joined = Choice(options, tuple(weight for each in lists for weight in each.weights))
        self._costs[joined] = _WildcardCost(*map(max, zip(*(self._costs[each] for each in lists), strict=True)))
        return joined

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise PromptError(f"wildcards may be nested {MAX_DEPTH} deep, and those{self._where()} go deeper")

    def _where(self) -> str:
        return f" in {self._folder.name_of(self._open[-1]) if self._open else 'the prompt'}"

    def _among(self, choice: Choice) -> Choice:
        """{2$$__name__} takes two lines of the file."""
        if len(choice.options) == 1 and not isinstance(only := choice.options[0], str):
            parts = [part for part in only if not isinstance(part, str) or part.strip()]
            if len(parts) == 1 and isinstance(parts[0], WildcardFile):
                return self._lists[parts[0].name]
        return choice

    def _drawn(self, template: Template, numbers: Iterator[int]) -> str:
        if isinstance(template, str):
            return template
        pieces = []
        for part in template:
            if isinstance(part, str):
                pieces.append(part)
                continue
            choice = self._lists[part.name] if isinstance(part, WildcardFile) else part
            among = choice if isinstance(part, WildcardFile) else self._among(choice)
            least, most = (min(bound, len(among.options)) for bound in (choice.least, choice.most))
            count = least + next(numbers) % (most - least + 1) if most > least else least
            texts = [self._drawn(among.options[index], numbers) for index in _sample(among, count, numbers)]
            pieces.append(texts[0] if count == 1 else choice.separator.join(filter(None, map(str.strip, texts))))
        return _joined(pieces)


def _numbers(key: str) -> Iterator[int]:
    """The numbers come from a hash, because Python's `random` may change its methods between versions."""
    start = hashlib.sha256(key.encode(errors="replace")).digest()
    return (int.from_bytes(hashlib.sha256(start + count.to_bytes(4)).digest()) for count in itertools.count())


def _sample(choice: Choice, count: int, numbers: Iterator[int]) -> list[int]:
    """Pick `count` different options, each as likely as its weight."""
    taken: list[int] = []
    left = choice.ends[-1]
    for _ in range(count):
        point = next(numbers) % left
        for index in sorted(taken):  # step over the shares that are gone
            if point >= choice.ends[index] - choice.weights[index]:
                point += choice.weights[index]
        taken.append(bisect.bisect_right(choice.ends, point))
        left -= choice.weights[taken[-1]]
    return taken


def _joined(pieces: list[str]) -> str:
    """Join the pieces so that 'a {red | blue} house' and 'a {|big} house' get no double spaces."""
    text = ""
    for piece in pieces:
        text += piece.lstrip(" ") if text.endswith(" ") else piece
    return text


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(64)
def _read_list(path: str, _size: int, _modified: int) -> str:
    with open(path, "rb") as file, as_text(file) as decoded:
        text = decoded.read(MAX_BYTES)
    if may_be_misread(text, decoded):
        line = next((line for line in text.split("\n") if not line.isascii()), "")
        warn(f"{path} is not UTF-8 and is read as {shown(line)}", remedy="if that is wrong, save it as UTF-8")
    return text


@lru_cache(64)
def _parse_list(text: str) -> Choice:
    """The result is cached, because every row of a farm may name the same long list."""
    options: list[Template] = []
    weights: list[int] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.partition(" # ")[0].strip().strip("\ufeff\x1a")
        if not line or re.match(COMMENT_LINE, line):
            continue
        weight, start = weight_at(line)
        try:
            if weight:
                options.append(_parse_line(line[start:].lstrip()))
                weights.append(weight)
        except PromptError as problem:
            raise error_from(PromptError, problem.problem, f"line {number}: ") from None
    if not options:
        raise PromptError("there is nothing to choose from", remedy="write one option on each line")
    return Choice(tuple(options), tuple(weights))


def _parse_line(line: str) -> Template:
    if len(line) > MAX_CHARACTERS:
        raise PromptError(f"a line may have {MAX_CHARACTERS:,} characters", remedy="write one option on each")
    if "{" not in line and "__" not in line:
        return line
    if _VARIABLE.search(line):
        raise PromptError(f"sdnet has no wildcard variables or wrappers, as in {shown(line)}")
    return parse(line)


class WildcardFolder:
    """The folder of lists that __name__ draws from. It counts what it reads against the limits."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.realpath(path))
        self._read: dict[Path, Choice] = {}
        self._used = [0, 0, 0, 0]

    def names(self) -> list[str]:
        """Return the names of its lists, as a prompt writes them between __ and __."""
        return [name[:-4] for name in self._lists.values()]

    def find(self, name: str) -> tuple[Path, ...]:
        """Find the file of that name in any letter case and any subfolder, or all that a name with * matches."""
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
                f"several wildcard files are called {shown(name)}", remedy=f"write __{found[0]}__ or __{found[1]}__"
            )
        if not found:
            raise PromptError(f"the wildcard folder has no {shown(stem + '.txt')}", remedy=f"{self._hint(name)}")
        if len(found) > MAX_FILES:
            raise PromptError(f"a prompt's wildcards may reach {MAX_FILES:,} files, and __{name}__ matches more")
        return tuple(self._inside(self._lists[known], name) for known in found)

    def options(self, path: Path) -> Choice:
        if path not in self._read:
            try:
                status = path.stat()
                self._count(1, status.st_size, 0, 0)
                text = _read_list(str(path), status.st_size, status.st_mtime_ns)
                self._count(0, 0, text.count("\n"), text.count("{") + text.count("|") + text.count("__"))
                self._read[path] = _parse_list(text)
            except PromptError as problem:
                raise error_from(PromptError, problem.problem, f"the wildcard file {self.name_of(path)}: ") from None
            except (OSError, ValueError) as problem:
                cause = getattr(problem, "strerror", problem)
                raise PromptError(f"the wildcard file {self.name_of(path)}: {cause}") from None
        return self._read[path]

    def count_lines(self, lines: int, source: str) -> None:
        """A name with * copies the lines that it joins, so they count again."""
        try:
            self._count(0, 0, lines, 0)
        except PromptError as problem:
            raise error_from(PromptError, problem.problem, f"the wildcard {shown(source)}: ") from None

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
    return PromptError(
        f"the wildcard {shown(f'__{name}__')} leads outside the wildcard folder", remedy="copy its file in there"
    )
