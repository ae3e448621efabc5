"""Keeps the server's folders from its clients."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sdnet.options import Options
from sdnet.pipeline.naming import FOLDERS, files_in
from sdnet_proto.home import home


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
        folders = list(filter(None, (getattr(options, name) for name in FOLDERS)))
        for folder in folders:
            self.add(folder)
        # A folder's parent too, since A1111 keeps its embeddings beside its models folder.
        for name in filter(os.path.isabs, (*folders, *(name for _, name in files_in(options)))):
            self.add(Path(name).parent)

    def __call__(self, text: str) -> str:
        folders = self._folders
        longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))

        def replacement(match: re.Match[str]) -> str:
            words, prefix = folders[match[1]]
            return prefix if match[2] else words

        return re.sub(rf"(?<![\w.])({longest_first})(?:([/\\])|(?![\w-]))", replacement, text)
