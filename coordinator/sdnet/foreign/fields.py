"""The rule that every table keeps: a field is followed, or known to change nothing, or else named."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from sdnet.sampling import SamplingError, find_sampler, find_schedule
from sdnet.values import is_number

log = logging.getLogger(__name__)

_NAMED_AT_MOST = 30
_OFF = ("", "none", "false", "0", "[]", "{}")
# A1111 and Forge place the steps of these otherwise than their papers, which sdnet follows.
_SPACED_OTHERWISE = ("ays", "kl_optimal", "beta")


class Idle(NamedTuple):
    """It changes nothing at these values, or at any if none is listed. At another it is named."""

    values: tuple[object, ...] = ()

    def covers(self, value: object) -> bool:
        return not self.values or _plain(value) in map(_plain, self.values)


# A text is the flag that takes the field's value.
Rule: TypeAlias = str | Idle
HARMLESS = READ = Idle()  # READ marks the fields that the table's reader follows by hand
UNLESS_OFF = Idle(_OFF)


def unless(*values: object) -> Idle:
    return Idle(("", "none", *values))


def _plain(value: object) -> object:
    text = str(value).strip().lower()
    return float(text.replace(",", ".")) if is_number(text) else {"true": 1.0, "false": 0.0}.get(text, text)


@dataclass
class Translation:
    given: dict[str, Any] = field(default_factory=dict)  # by flag; a file is a bare name, for the caller to find
    unfollowed: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)  # VAEs and text encoders, which only their tensors tell apart
    embeddings: list[str] = field(default_factory=list)  # that the prompts call up

    def take(self, table: Mapping[str, Rule], fields: Mapping[str, Any]) -> None:
        for key, value in fields.items():
            rule = table.get(key, UNLESS_OFF)
            if isinstance(rule, str):
                self.given[rule] = value
            elif not rule.covers(value):
                self.unfollowed.append(described(key, value))

    def as_a1111_samples(self, sampler: str, scheduler: str) -> None:
        """Where A1111 means something else by a name than sdnet's default for it."""
        with suppress(SamplingError):  # the pipeline refuses an unknown name, unless a flag replaces it
            found, schedule = find_sampler(sampler)
            if found.name in ("dpm2", "dpm2_a"):
                self.given["discard-penultimate-sigma"] = True
            schedule = schedule if scheduler.lower() in ("", "automatic") else find_schedule(scheduler)
            if found.name == "unipc":  # it has timesteps of its own, whatever is chosen
                self.given["scheduler"] = "automatic"
            elif schedule and schedule.name in _SPACED_OTHERWISE:
                self.unfollowed.append(f"A1111's own spacing of the schedule {schedule.label}")


def described(key: object, value: object) -> str:
    is_short = isinstance(value, str | int | float) and len(str(value)) <= 40 and str(value).isprintable()
    return f"{str(key)[:60]} ({value})" if is_short else str(key)[:60]


def warn_unfollowed(names: Sequence[str]) -> None:
    names = list(dict.fromkeys(names))
    if names:
        more = f" and {len(names) - _NAMED_AT_MOST} more" if len(names) > _NAMED_AT_MOST else ""
        log.warning("the picture will differ, since it is drawn without %s%s", ", ".join(names[:_NAMED_AT_MOST]), more)
