"""Draws a prompt's wildcards by a seed. All that could go wrong is found first, whatever the seed would pick."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sdnet.text.files import existing_folder
from sdnet.text.syntax import MAX_CHARACTERS, PromptError
from sdnet.text.wildcard_files import WildcardFolder
from sdnet.text.wildcard_syntax import MAX_DEPTH, Choice, File, Template, escaped, has_wildcards, literal, parse
from sdnet_proto.home import home

__all__ = ["Drawn", "Wildcards", "default_folder", "escaped", "has_wildcards", "literal"]

log = logging.getLogger(__name__)

MAX_PICKS = 1000  # for one prompt


def default_folder() -> Path:
    return home() / "wildcards"


class Drawn(NamedTuple):
    text: str  # with no escapes
    picks: tuple[str, ...]  # what each of the outermost wildcards gave


class _Cost(NamedTuple):
    """The most that any seed can come to."""

    length: int
    picks: int = 0
    depth: int = 0


class Wildcards:
    """With no `folder` and none at the default place, __name__ stays text."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._path = folder or default_folder()
        self._folder = WildcardFolder(self._path)
        self._prompts: dict[str, Template] = {}
        self._lists: dict[str, Choice] = {}  # by the name in the prompt
        self._costs: dict[Choice, _Cost] = {}
        self._open: list[Path] = []

    def draw(self, prompt: str, seed: int, role: str = "prompt") -> Drawn:
        """Each wildcard has its own random numbers, so editing the rest of the prompt leaves its pick alone."""
        template = self._checked(prompt)
        if isinstance(template, str):
            return Drawn(template, ())
        pieces, picks, seen = [], [], Counter[str]()
        for part in template:
            if isinstance(part, str):
                pieces.append(part)
                continue
            seen[part.source] += 1
            pieces.append(self._drawn((part,), _numbers(f"{seed} {role} {seen[part.source]} {part.source}")))
            if pieces[-1] != part.source:
                picks.append(pieces[-1].strip())
        return Drawn(_joined(pieces).strip() if picks else "".join(pieces), tuple(picks))

    def _checked(self, prompt: str) -> Template:
        if prompt not in self._prompts:
            template = parse(prompt)
            self._cost(template, 0)
            self._prompts[prompt] = template
        return self._prompts[prompt]

    def _cost(self, template: Template, depth: int) -> _Cost:
        if isinstance(template, str):
            return _Cost(len(template))
        costs = [self._part_cost(part, depth) for part in template]
        cost = _Cost(*map(sum, zip(*costs, strict=True)))._replace(depth=max(each.depth for each in costs))
        if cost.length > MAX_CHARACTERS:
            raise PromptError(f"the wildcards{self._where()} could come to more than {MAX_CHARACTERS:,} characters")
        if cost.picks > MAX_PICKS:
            raise PromptError(f"the wildcards{self._where()} could take more than {MAX_PICKS:,} choices")
        self._check_depth(depth + cost.depth)
        return cost

    def _part_cost(self, part: str | File | Choice, depth: int) -> _Cost:
        if isinstance(part, str):
            return _Cost(len(part))
        self._check_depth(depth + 1)
        one = self._file_cost(part, depth) if isinstance(part, File) else self._option_cost(part, depth)
        count = 1 if isinstance(part, File) else min(part.most, len(self._among(part).options))
        separators = len(part.separator) * (count - 1) if isinstance(part, Choice) and count else 0
        return _Cost(one.length * count + separators, (one.picks + 1) * max(count, 1), one.depth + 1)

    def _option_cost(self, choice: Choice, depth: int) -> _Cost:
        if choice not in self._costs:
            costs = [_Cost(choice.longest_text), *(self._cost(option, depth + 1) for option in choice.nested)]
            self._costs[choice] = _Cost(*map(max, zip(*costs, strict=True)))
        return self._costs[choice]

    def _file_cost(self, file: File, depth: int) -> _Cost:
        if file.name not in self._lists:
            self._lists[file.name] = self._list(file, depth)
        return self._option_cost(self._lists[file.name], depth)

    def _list(self, file: File, depth: int) -> Choice:
        if Path(self._path) == default_folder() and not os.path.isdir(self._path):
            log.warning("%s is drawn as text, since there is no wildcard folder; see --wildcards-dir", file.source)
            return Choice((file.source,), (1,))
        existing_folder(self._path, "--wildcards-dir")
        try:
            paths = self._folder.find(file.name)
        except PromptError as problem:
            raise PromptError(f"{problem} (it is named{self._where()})" if self._open else str(problem)) from None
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
        self._costs[joined] = _Cost(*map(max, zip(*(self._costs[each] for each in lists), strict=True)))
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
            if len(parts) == 1 and isinstance(parts[0], File):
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
            choice = self._lists[part.name] if isinstance(part, File) else part
            among = choice if isinstance(part, File) else self._among(choice)
            least, most = (min(bound, len(among.options)) for bound in (choice.least, choice.most))
            count = least + next(numbers) % (most - least + 1) if most > least else least
            texts = [self._drawn(among.options[index], numbers) for index in _sample(among, count, numbers)]
            pieces.append(texts[0] if count == 1 else choice.separator.join(filter(None, map(str.strip, texts))))
        return _joined(pieces)


def _numbers(key: str) -> Iterator[int]:
    """From a hash, since Python's `random` may change its methods between versions."""
    start = hashlib.sha256(key.encode(errors="replace")).digest()
    return (int.from_bytes(hashlib.sha256(start + count.to_bytes(4)).digest()) for count in itertools.count())


def _sample(choice: Choice, count: int, numbers: Iterator[int]) -> list[int]:
    """Different options, each as likely as its weight."""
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
    """'a {red | blue} house' and 'a {|big} house' get no double spaces."""
    text = ""
    for piece in pieces:
        text += piece.lstrip(" ") if text.endswith(" ") else piece
    return text
