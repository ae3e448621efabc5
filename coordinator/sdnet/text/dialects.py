"""Each tool's rules for prompts (`--prompt-syntax`), and warnings about syntax that sdnet does not support."""

from __future__ import annotations

import re
from typing import NamedTuple

from sdnet.context import warn
from sdnet.options.values import shown
from sdnet.text import editing


class Dialect(NamedTuple):
    comments: re.Pattern[str] | None = None  # its group "comment" is dropped, and any other match is kept
    schedules: bool = False  # [a:b:0.5], [a|b] and AND
    old_timeline: bool = False  # a number below 1 is a share and any other a step, afresh in each pass
    weights: str = "a1111"  # whose brackets: a1111, comfyui or none
    embedding_prefix: bool = True  # `embedding:name` calls up a textual inversion, and is otherwise text
    simple_loras: bool = False  # a LoRA tag has one weight, and the file is read as `LoraUse.layers_only` says


SDNET, A1111, OLD_A1111, SD_CPP, COMFYUI = "sdnet", "a1111", "a1111-1.5", "sd.cpp", "comfyui"
PLAIN = "plain"
SDNET_1 = "sdnet-1"  # stored pictures and farm journals need it to be drawn again
_ESCAPE_OR_TAG = r"\\.|<\w{1,20}:[^<>\n]*>"
DIALECTS = {
    # A # that touches a word, as in #ff0000, #1 or C#, is text.
    SDNET: Dialect(re.compile(rf"{_ESCAPE_OR_TAG}|(?<![\w#])(?P<comment>#++(?!\S)[^\n]*)"), schedules=True),
    A1111: Dialect(re.compile(rf"{_ESCAPE_OR_TAG}|(?P<comment>#[^\n]*)"), schedules=True),
    OLD_A1111: Dialect(schedules=True, old_timeline=True),
    SD_CPP: Dialect(),
    # The group is atomic, since Python 3.11.2 gets a possessive repeat of a lookahead wrong.
    COMFYUI: Dialect(re.compile(r"(?P<comment>/\*(?>(?:(?!\*/|/\*).)*)\*/|//[^\n]*)", re.DOTALL), weights="comfyui"),
    PLAIN: Dialect(weights="none"),
    SDNET_1: Dialect(embedding_prefix=False, simple_loras=True),
}

# A line of a job file or a wildcard list that begins with a colour, such as #ff0000, is no comment.
COMMENT_LINE = r"#(?![0-9a-fA-F]{6}\b)"

# This syntax belongs to extensions and to other tools, and sdnet draws it as text.
_UNSUPPORTED = {
    "Regional Prompter's regions": re.compile(r"\bADD(?:COL|ROW|COMM|BASE)\b"),
    "Neutral Prompt's guidance": re.compile(r"\bAND_(?:PERP|SALT|TOPK)\b"),
    "Compel's weights": re.compile(r"\)(?:[0-9]\.[0-9]{1,9}|\+{1,9}|-{2,9})(?![\w+-])|\b\w{3,30}\+\+(?=,|$)"),
    "Compel's blends": re.compile(r"\)\.(?:blend|swap|and)\("),
    "NovelAI's weights": re.compile(r"\{\{[^{}|]{1,200}\}\}|(?<![\w.])[0-9.]{1,5}::[^:]{1,200}::"),
}
_WEIGHT = re.compile(r":\s{0,8}[0-9.]{1,8}\s{0,8}(?:\)|AND\b)|\bBREAK\b")


def without_comments(text: str, dialect: Dialect) -> str:
    def kept(match: re.Match[str]) -> str:
        if not match["comment"]:
            return match[0]
        if re.match(r"#\w", match[0]) or text[match.start() - 1 : match.start()].strip():  # as in #ff0000 or C#
            warn(f"{shown(match[0])} is left out as a comment", remedy="write \\# for the character")
        return ""

    return dialect.comments.sub(kept, text) if dialect.comments else text


def has_a1111_comment(*prompts: str) -> bool:
    """Whether A1111's rules leave out a part of these that sdnet's own take for text."""

    def comments(text: str, name: str) -> list[str]:
        pattern = DIALECTS[name].comments
        assert pattern is not None
        return list(filter(None, pattern.findall(text)))

    return any(comments(text, A1111) != comments(text, SDNET) for text in prompts)


def warn_of_unsupported_syntax(text: str, name: str, model: str) -> None:
    """Warn of what looks like syntax, and will be drawn as text."""
    if name == PLAIN and (_WEIGHT.search(text) or editing.has_edits(text)):
        warn(f"{model} reads a prompt as it is typed, so weights, edits, AND and BREAK are text to it")
    elif name != PLAIN:
        for what, pattern in _UNSUPPORTED.items():
            if found := pattern.search(text):
                warn(f"{shown(found[0])} is drawn as text, since sdnet does not follow {what}")
