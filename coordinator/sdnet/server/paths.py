"""The paths in the server's options: made absolute for the server itself, and kept from its clients."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdnet.options import UPSCALERS, Options
from sdnet.pipeline.library import is_local
from sdnet.pipeline.naming import files_of
from sdnet.series.axes import with_paths
from sdnet_proto.home import home

_FOLDERS = ("models_dir", "lora_model_dir", "embd_dir", "wildcards_dir", "upscalers_dir")


def with_absolute_paths(options: Options) -> Options:
    """The server may be started again from another folder."""
    files = files_of(options, lambda _, name: _absolute(name))
    folders = {name: _absolute(getattr(options, name)) for name in _FOLDERS}
    return replace(options, **files, **folders, vary=tuple(with_paths(axis, _absolute) for axis in options.vary))


def _absolute(name: Any) -> Any:
    return os.path.abspath(name) if name and is_local(name) and name not in UPSCALERS else name


class Redactor:
    """Takes the server's folders out of a message for a client. The log keeps them.

    It goes by the folders that it is told of, since a path with spaces cannot be told from the words around it.
    """

    def __init__(self) -> None:
        # From each folder to the words for it, and to what stands for it at the start of a longer path.
        self._folders: dict[str, tuple[str, str]] = {}
        self.add(home(), "SDNET_HOME", f"SDNET_HOME{os.sep}")
        for folder in (os.path.expanduser("~"), Path(__file__).parents[1]):
            self.add(folder)

    def add(self, folder: str | os.PathLike[str], words: str = "the server's folder", prefix: str = "") -> None:
        spellings = {os.fspath(Path(folder).absolute()), os.path.abspath(folder), os.path.realpath(folder)}
        new = {each: (words, prefix) for each in spellings if each != os.path.dirname(each)}
        self._folders = new | self._folders  # a new dictionary, since other threads read it

    def add_options(self, options: Options) -> None:
        def add_parent(_: str, name: Any) -> Any:
            if name and os.path.isabs(name):
                self.add(Path(name).parent)
            return name

        files_of(options, add_parent)
        for folder in filter(None, (getattr(options, name) for name in _FOLDERS)):
            self.add(folder)
            add_parent("folder", folder)  # A1111 keeps its embeddings beside its models folder

    def __call__(self, text: str) -> str:
        folders = self._folders
        longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))

        def replacement(match: re.Match[str]) -> str:
            words, prefix = folders[match[1]]
            return prefix if match[2] else words

        return re.sub(rf"(?<![\w.])({longest_first})(?:([/\\])|(?![\w-]))", replacement, text)
