"""Reads a file's type, such as Q4_K_M or fp8_scaled, from its name, and ranks the types."""

from __future__ import annotations

import re

_TYPE = re.compile(
    r"""(?<![a-z0-9])(
        (?:ud-|i1-)?[it]?q[1-8](?:_(?:[01ksml]|xx?s|xl|nl)){1,2}
        | bf16 | fp?16 | fp?32 | nf4
        | (?:mx|nv)?fp[48](?:[_-]?(?:e4m3fn|e4m3|e5m2|scaled|mixed|fast))*
        | int[48](?:[_-]?convrot)?
    )(?![a-z0-9])""",
    re.IGNORECASE | re.VERBOSE,
)
# Among the types with the same number of bits, these come first.
_PREFERRED = ("BF16", "F16", "Q8_0", "INT8_CONVROT", "Q6_K", "Q5_K_M", "Q5_K", "Q4_K_M", "Q4_K", "Q3_K_M", "Q2_K")


def quant_in(name: str) -> str:
    """The type that a file's name gives, or an empty string."""
    found = _TYPE.findall(name)
    return spelled(found[-1]) if found else ""


def spelled(quant: str) -> str:
    """One spelling for each type, whatever was typed or published."""
    quant = re.sub(r"^FP(16|32)$", r"F\1", quant.strip().upper().replace("-", "_"))
    return re.sub(r"(?<=\d)(CONVROT|MIXED|SCALED)", r"_\1", quant)


def without_quant(name: str) -> str:
    """It is equal for the files that hold one model in different types or containers."""
    stem = name.rpartition(".")[0]
    return re.sub(r"[\W_]", "", _TYPE.sub("", stem)).casefold()


def bits_of(quant: str) -> int:
    """A file of no known type counts as a 16-bit one."""
    found = re.search(r"\d+", quant.removeprefix("I1_"))
    return int(found[0]) if found else 16


def preference(quant: str) -> int:
    return _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED)
