"""Reads `--extra-ad-args`, the settings of a face repair."""

from __future__ import annotations

from typing import Any

from sdnet.options import values


def read_ad_args(value: Any) -> str:
    return values.joined(value)
