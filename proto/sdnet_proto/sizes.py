"""Byte counts as people type and read them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": 1 << 40}
_SIZE = re.compile(r"([0-9]{1,18}(?:[.,][0-9]{1,2})?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}\s*(?:[,kKmM]|$))")  # 1,024M, but not 1,500G


def parse_size(text: str) -> int:
    """Read '5G', '1024 MB' or '1.5GiB'. Every unit is a power of two, as drivers count."""
    match = _SIZE.fullmatch(_THOUSANDS.sub("", text.strip()))
    size = int(float(match[1].replace(",", ".")) * _UNITS[(match[2] or "").lower()]) if match else 0
    if size <= 0:
        raise ValueError(f"{text!r} is not a size; write one like 512M or 5.5G")
    return size


def format_size(size: float) -> str:
    if size >= 10 * GIB:
        return f"{size / GIB:.1f} GiB"
    if size >= 10 * MIB:
        return f"{size / MIB:,.0f} MiB"
    if size >= MIB:
        return f"{size / MIB:.1f} MiB"
    return f"{size / KIB:.0f} KiB" if size >= KIB else f"{size:.0f} B"
