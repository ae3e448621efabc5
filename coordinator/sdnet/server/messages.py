"""What the server says to its clients: errors and warnings in the page's words, without its folders, and notices."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sdnet.lookup.catalogue import NotPulled
from sdnet.lookup.files import files_in
from sdnet.options import FIELDS, UPSCALE, FieldKind, OptionError, Options, files_of, option_name
from sdnet.pipeline.request import Request
from sdnet.scheduler.losses import Notice
from sdnet_proto.errors import Flag, Problem, SdnetError, error_from
from sdnet_proto.home import home

log = logging.getLogger(__name__)

BUG = "sdnet met a bug; the server's log has the details"
_PROMPT_SHOWN = 60
# Only these first words get a capital. Any other may be the name of a worker, a model or a file, which must stay exact.
_SENTENCE_OPENERS = {
    *("a", "an", "the", "this", "that", "these", "each", "every", "no", "none", "nothing", "one", "only"),
    *("there", "it", "its", "to", "in", "at", "with", "without", "cannot", "give", "busy:"),
}
# These fields' labels are clear only in their section of the form, so the list under Compare has longer ones.
_AXIS_LABELS = {"ip-adapter-strength": "IP-Adapter influence", "hires-denoising-strength": "Hires redraw"}


def page_phrase(problem: Problem) -> str:
    """Word a problem for the page, with labels in place of flags and without the advice for a terminal."""
    cause = "".join(_page_name(part) if isinstance(part, Flag) else part for part in problem.cause)
    return f"{cause}; {problem.remedy}" if problem.remedy else cause


def page_sentence(problem: Problem) -> str:
    """Return `page_phrase` as a sentence."""
    text = page_phrase(problem)
    if text.partition(" ")[0] in _SENTENCE_OPENERS:
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "?", "!", "…")) else f"{text}."


def _page_name(flag: Flag) -> str:
    field = FIELDS.get(flag.name)
    if field and field.kind is FieldKind.FOLDER:
        label = field.label[0].lower() + field.label[1:] if field.label[1:].islower() else field.label
        return f"the server's {label}"
    if field is None or field.server_only:
        return f"the server's {flag}"
    return field.label


def with_page_labels(request: Request) -> Request:
    """Return the request with the page's labels in place of flags in its grid."""
    return replace(request, series=replace(request.series, name_of=axis_label))


def axis_label(flag: str) -> str:
    """A flag that a grid varies twice has a number after it, which stays."""
    flag, space, number = flag.partition(" ")
    return _AXIS_LABELS.get(flag, FIELDS[option_name(flag)].label) + space + number


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Whatever is wrong inside is reported as a fault of this option, with its message unchanged."""
    try:
        yield
    except NotPulled as error:  # It keeps its class, since the page offers its entry for download.
        error.problem = replace(error.problem, field=field)
        raise
    except SdnetError as error:
        raise error_from(OptionError, error.problem, field=field) from None


def title_of(options: Options) -> str:
    """Return what a notice calls a job."""
    if options.mode == UPSCALE:
        return "an upscale" if options.upscale_model else "a cut-out"
    prompt = "".join(letter for letter in " ".join(options.prompt.split()) if letter.isprintable())
    if not prompt:
        return "an empty prompt"
    return f'"{prompt[:_PROMPT_SHOWN]}..."' if len(prompt) > _PROMPT_SHOWN else f'"{prompt}"'


class Redactor:
    """Takes the server's folders out of a message for a client. The log keeps them.

    It goes by the folders that it is told of, since a path with spaces cannot be told from the words around it.
    """

    def __init__(self) -> None:
        # Each folder has the words that replace it, and the text that stands for it at the start of a longer path.
        self._folders: dict[str, tuple[str, str]] = {}
        self.add(home(), "SDNET_HOME", f"SDNET_HOME{os.sep}")
        for folder in (os.path.expanduser("~"), Path(__file__).parents[1]):
            self.add(folder)

    def add(self, folder: str | os.PathLike[str], words: str = "the server's folder", prefix: str = "") -> None:
        spellings = {os.fspath(Path(folder).absolute()), os.path.abspath(folder), os.path.realpath(folder)}
        new = {each: (words, prefix) for each in spellings if each != os.path.dirname(each)}
        self._folders = new | self._folders  # a new dictionary, since other threads read it

    def add_options(self, options: Options) -> None:
        folders = [folder for _, folder in files_of(options, FieldKind.FOLDER)]
        for folder in folders:
            self.add(folder)
        # A folder's parent is added too, since A1111 keeps its embeddings beside its models folder.
        for name in filter(os.path.isabs, (*folders, *(name for _, name in files_in(options)))):
            self.add(Path(name).parent)

    def __call__(self, text: str) -> str:
        folders = self._folders
        longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))

        def replacement(match: re.Match[str]) -> str:
            words, prefix = folders[match[1]]
            return prefix if match[2] else words

        return re.sub(rf"(?<![\w.])({longest_first})(?:([/\\])|(?![\w-]))", replacement, text)


class Notices:
    """Notices for the page, such as a full disk or a restart. Each also goes to the log. It is thread-safe."""

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self._lock = threading.Lock()
        self._texts: dict[int, str] = {}
        self._on_dismiss: dict[int, Callable[[], None]] = {}
        self._conditions: dict[str, tuple[str, int]] = {}  # the text and the notice's id, by topic
        self._conditions_lock = threading.Lock()

    def add(self, text: str, on_dismiss: Callable[[], None] | None = None, logged: str = "") -> int:
        """Return the notice's id. `logged` is the text for the log, where that differs from the page's."""
        with self._lock:
            if not on_dismiss and (same := [id for id, known in self._texts.items() if known == text]):
                return same[0]
            id = next(self._ids)
            self._texts[id] = text
            if on_dismiss:
                self._on_dismiss[id] = on_dismiss
        log.warning("%s", logged or text)
        return id

    def set_condition(self, topic: str, text: str) -> None:
        """Report a fault that lasts. It is shown once however often it is set, and an empty `text` withdraws it."""
        with self._conditions_lock:
            known, id = self._conditions.get(topic, ("", 0))
            if text != known:
                self.withdraw(id)
                id = self.add(text) if text else 0
                self._conditions[topic] = text, id

    def all(self) -> list[Notice]:
        with self._lock:
            return [Notice(*each) for each in self._texts.items()]

    def withdraw(self, id: int) -> Callable[[], None] | None:
        """Remove a notice whose cause has gone. Return its `on_dismiss` if it was still shown."""
        with self._lock:
            self._texts.pop(id, None)
            return self._on_dismiss.pop(id, None)

    def dismiss(self, id: int) -> None:
        if on_dismiss := self.withdraw(id):
            on_dismiss()
