"""Chooses the `--prompt-syntax` under which a stored prompt means what it meant when it was stored."""

from __future__ import annotations

import re
from dataclasses import replace

from sdnet.options import PROMPT_OPTIONS, Options
from sdnet.text import dialects, editing, wildcards

# Release 0.1 had no comments, edits or AND, and a LoRA tag had one weight.
VERSION_1_SYNTAX = dialects.SDNET_1

# Release 0.1 read these differently: comments, tags, escapes, AND, `embedding:` and a weight at the end.
_NEWER_SYNTAX = re.compile(r"[#<]|\\[:|]|\bAND\b|embedding:|\s:\s{0,8}[-+.0-9]{1,20}\s*$")


def needs_version_1_syntax(*prompts: str) -> bool:
    """Whether release 0.1 may have read one of these prompts differently from today's default syntax."""
    return any(_NEWER_SYNTAX.search(prompt) or editing.has_edits(prompt) for prompt in prompts)


def with_a1111_comments(options: Options) -> Options:
    """Keep the meaning of options that release 0.2 stored. Like A1111, it took every # for the start of a comment."""
    prompts = (wildcards.literal(getattr(options, name)) for name in PROMPT_OPTIONS)
    if options.prompt_syntax or not dialects.has_a1111_comment(*prompts):
        return options
    return replace(options, prompt_syntax=dialects.A1111)
