"""The rules that the tables of other tools' fields are made of, and the result of applying them.

A field is either followed, or known to leave the picture unchanged, or reported in a warning as unfollowed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from sdnet.context import warn
from sdnet.options.values import is_number
from sdnet.sampling import SamplingError, find_sampler, find_schedule
from sdnet_proto.errors import Flag

_MAX_REPORTED = 30
_OFF = ("", "none", "false", "0", "[]", "{}")
# A1111 and Forge space the steps of these schedules differently from their papers, which sdnet follows.
_SPACED_DIFFERENTLY = ("ays", "kl_optimal", "beta")


class NeutralValues(NamedTuple):
    """The values at which a field leaves the picture unchanged. If none is listed, every value does."""

    values: tuple[object, ...] = ()

    def covers(self, value: object) -> bool:
        return not self.values or _normalised(value) in map(_normalised, self.values)


# A rule that is a string is the flag that takes the field's value.
Rule: TypeAlias = str | NeutralValues
HARMLESS = NeutralValues()  # the field cannot change a picture
READ = NeutralValues()  # the field is followed by code, and not by the table
UNLESS_OFF = NeutralValues(_OFF)
# Something that sdnet does not follow, as text or as the parts of a `Problem`.
Unfollowed: TypeAlias = str | tuple[str | Flag, ...]


def unless(*values: object) -> NeutralValues:
    """The rule for a field that is reported unless it is empty or has one of these values."""
    return NeutralValues(("", "none", *values))


def _normalised(value: object) -> object:
    text = str(value).strip().lower()
    if is_number(text):
        return float(text.replace(",", "."))
    return {"true": 1.0, "false": 0.0}.get(text, text)


@dataclass
class Translation:
    """Another tool's settings in sdnet's terms."""

    given: dict[str, Any] = field(default_factory=dict)  # by flag; a file is a bare name that the caller looks up
    unfollowed: list[Unfollowed] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)  # VAEs and text encoders, which only their tensors tell apart
    embeddings: list[str] = field(default_factory=list)  # the textual inversions that the prompts use
    addresses: dict[str, str] = field(default_factory=dict)  # where its files are published, by their bare names

    def pull_command(self, name: str) -> str:
        """The command that downloads a file, if the other tool says where it is."""
        address = self.addresses.get(name.rpartition("/")[2])
        return f"sdnet pull {address}" if address else ""

    def take(self, table: Mapping[str, Rule], fields: Mapping[str, Any]) -> None:
        """Apply the table. A field that it does not list is unfollowed, unless its value says that it is off."""
        for key, value in fields.items():
            rule = table.get(key, UNLESS_OFF)
            if isinstance(rule, str):
                self.given[rule] = value
            elif not rule.covers(value):
                self.unfollowed.append(described(key, value))

    def ask_for(self, what: str, option: str, verb: str = "give it as") -> None:
        """Note something unfollowed that the user can supply with an option."""
        self.unfollowed.append((f"{what} ({verb} ", Flag(option), ")"))

    def as_a1111_samples(self, sampler: str, scheduler: str) -> None:
        """Follow A1111 where it means something else by a sampler's or a schedule's name than sdnet does."""
        with suppress(SamplingError):  # the pipeline refuses an unknown name, unless a flag replaces it
            found, schedule = find_sampler(sampler)
            if found.name in ("dpm2", "dpm2_a"):
                self.given["discard-penultimate-sigma"] = True
            if scheduler.lower() not in ("", "automatic"):
                schedule = find_schedule(scheduler)
            if found.name == "unipc":  # it has timesteps of its own, whichever schedule is chosen
                self.given["scheduler"] = "automatic"
            elif schedule and schedule.name in _SPACED_DIFFERENTLY:
                self.unfollowed.append(f"A1111's own spacing of the schedule {schedule.label}")


def described(key: object, value: object) -> str:
    """A field's name for a message, with its value if that is short."""
    is_short = isinstance(value, str | int | float) and len(str(value)) <= 40 and str(value).isprintable()
    return f"{str(key)[:60]} ({value})" if is_short else str(key)[:60]


def warn_unfollowed(unfollowed: Sequence[Unfollowed]) -> None:
    """Report them all in one warning."""
    distinct = list(dict.fromkeys(unfollowed))
    if not distinct:
        return
    parts: list[str | Flag] = []
    for each in distinct[:_MAX_REPORTED]:
        if parts:
            parts.append(", ")
        parts.extend([each] if isinstance(each, str) else each)
    if len(distinct) > _MAX_REPORTED:
        parts.append(f" and {len(distinct) - _MAX_REPORTED} more")
    warn("the picture will differ, since it is drawn without ", *parts)
