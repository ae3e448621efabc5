"""Finds a denoiser's encoder and VAE, and fits the types of the denoiser and the encoder to the present devices."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from sdnet.catalogue.choice import USUAL_BITS, QuantChooser, holds, ladder_of, usual_of, warm_seconds
from sdnet.catalogue.local_files import LocalFiles
from sdnet.catalogue.offers import Offer, companions_beside, offers_of_sources
from sdnet.catalogue.quant_names import bits_of
from sdnet.catalogue.recognition import PIPELINE, Recognised, recognise
from sdnet.cluster.resolver import NoWorker
from sdnet.context import active_context, warn
from sdnet.families.interface import AUTOENCODER, DENOISER, TEXT_ENCODER
from sdnet.families.loading import find_companions
from sdnet.files.errors import ModelError
from sdnet.lookup.catalogue import CatalogueEntry, entries, entry_named
from sdnet.lookup.pulls import as_if_pulled
from sdnet.options import Options
from sdnet.pipeline import Pipeline, passes
from sdnet.planning import Plan
from sdnet.planning.reasons import format_seconds
from sdnet_proto.errors import SdnetError

# If a model does not fit, the first of these that does is suggested. Each needs less memory than the one before.
SMALLER_ENTRIES = ("klein", "anima", "sd15")
_NOUNS = {DENOISER: "denoiser", TEXT_ENCODER: "text encoder", AUTOENCODER: "VAE"}
_PROMPT = "a lighthouse at dusk"

Companion = Offer | str  # an offer, or the path of the user's file


@dataclass(frozen=True)
class Fitted:
    main: Offer | None  # None if it is the user's own denoiser
    companions: Mapping[str, Companion] = field(default_factory=dict)  # by the option that takes each
    licences: Mapping[str, str] = field(default_factory=dict)  # of the companions
    reasons: tuple[str, ...] = ()
    fits: bool = True


class PlanAsker(NamedTuple):
    """Plans one picture with the size and the place that `like` has, on the pipeline's devices."""

    pipeline: Pipeline
    like: Options

    def plan(self, files: Mapping[str, Any]) -> Plan:
        like = self.like
        options = Options(prompt=_PROMPT, width=like.width, height=like.height, place=like.place, split=like.split)
        options = replace(options, **files)
        with active_context().stage("plan"), as_if_pulled(), _without_preset_notes():
            return self.pipeline.plan(options)


@contextmanager
def _without_preset_notes() -> Iterator[None]:
    """Each type that is tried would log which preset its name suggests. A server's other threads log as before."""
    thread = threading.get_ident()

    def is_of_another(record: logging.LogRecord) -> bool:
        return record.thread != thread

    passes.log.addFilter(is_of_another)
    try:
        yield
    finally:
        passes.log.removeFilter(is_of_another)


class ModelFitter:
    """It serves one model, which is `found` by its header, and may be that of a catalogue `entry`."""

    def __init__(self, devices: PlanAsker, local: LocalFiles, found: Recognised, entry: CatalogueEntry | None) -> None:
        self._devices = devices
        self._local = local
        self._found = found
        self._entry = entry
        self._companions: dict[str, Companion] = {}
        self._licences: dict[str, str] = {}
        self._encoders: Sequence[Offer] = ()  # the types to choose from, unless the user has an encoder
        self._plan = cache(self._ask_planner)

    def among(self, offers: Sequence[Offer], *, is_given: bool) -> Fitted:
        """Choose one of `offers`. If the user gave the type, the encoder gets no more bits than it has."""
        present = [offer for offer in offers if self._local.has_begun(offer, "model", self._found.model_folder)]
        ladder = ladder_of(present or offers)[-1:] if is_given else ladder_of(offers)
        usual = usual_of(ladder)
        self._find_companions(self._path_of(usual), usual)
        try:
            chooser = QuantChooser(DENOISER, "denoiser", lambda offer: self._plan_with(offer, {}))
            has_choice = len({*ladder, *present}) > 1
            choice = chooser.best(ladder, present) if has_choice else chooser.given(usual)
            bits = max(bits_of(choice.offer.quant), USUAL_BITS if is_given else 8)
            fitted = self._with_encoder(choice.offer, bits, may_refuse=not is_given)
        except NoWorker as error:
            return self._unplanned(next(iter(present), usual), error)
        return replace(fitted, main=choice.offer, reasons=(choice.why, *fitted.reasons))

    def around(self, denoiser: str, most_bits: int) -> Fitted:
        """Complete a denoiser that the user has."""
        self._find_companions(denoiser, None)
        try:
            return self._with_encoder(denoiser, most_bits, may_refuse=False)
        except NoWorker as error:
            return self._unplanned(None, error)

    def _unplanned(self, main: Offer | None, error: NoWorker) -> Fitted:
        cause = "".join(map(str, error.problem.cause))
        reason = f"These are the usual types, since no device could be asked: {cause}."
        return Fitted(main, self._companions, self._licences, (reason,))

    def _with_encoder(self, main: Companion, most_bits: int, *, may_refuse: bool) -> Fitted:
        companions = dict(self._companions)
        reasons = []
        if self._encoders and DENOISER not in self._plan_with(main, {}).streamed:  # or a smaller one would gain little
            chooser = QuantChooser(TEXT_ENCODER, "text encoder", lambda offer: self._plan_with(main, {"llm": offer}))
            present = [offer for offer in self._encoders if self._local.has_begun(offer, "text encoder")]
            ladder = ladder_of(self._encoders, most_bits)
            choice = chooser.best(ladder, present)
            companions["llm"] = choice.offer
            is_capped = choice.offer is ladder[-1] and ladder[-1] is not ladder_of(self._encoders)[-1]
            reasons.append(chooser.given(choice.offer).why if is_capped else choice.why)
        if {"llm", "llm_vision"} <= companions.keys() and self._has_vision(companions["llm"]):
            del companions["llm_vision"]
        plan = self._plan_with(main, companions)
        if holds(plan):
            reasons.append(f"A picture should take about {format_seconds(warm_seconds(plan))}, with nothing streamed.")
        elif plan.seconds is None and may_refuse:
            raise self._cannot_run(plan)
        else:
            reasons += [self._consequence(plan), *self._alternative()]
        return Fitted(None, companions, self._licences, tuple(reasons), holds(plan))

    def _has_vision(self, encoder: Companion) -> bool:
        return "llm_vision" in recognise(self._path_of(encoder), "the text encoder").includes

    def _cannot_run(self, plan: Plan) -> SdnetError:
        remedy = " ".join([*self._alternative(), "Or add a device, and try again"])
        usage = f"{remedy}. `sdnet invite` adds one, -W and -H ask for smaller pictures, and --quant downloads anyway"
        cause = f"nothing was downloaded. {self._consequence(plan).rstrip('.')}"
        return SdnetError(cause, remedy=remedy[0].lower() + remedy[1:], usage=usage[0].lower() + usage[1:])

    def _consequence(self, plan: Plan) -> str:
        modules = " and the ".join(_NOUNS.get(module, module) for module in sorted(plan.streamed))
        if plan.seconds is None:
            return f"The present devices cannot run the {modules} for a picture of this size, even by streaming."
        return (
            f"The {modules} would be streamed, which is read again at each run, "
            f"and a picture should take about {format_seconds(warm_seconds(plan))}."
        )

    def _alternative(self) -> Iterator[str]:
        own = self._entry.name if self._entry else ""
        names = SMALLER_ENTRIES[SMALLER_ENTRIES.index(own) + 1 :] if own in SMALLER_ENTRIES else SMALLER_ENTRIES
        for entry in filter(None, map(entry_named, names)):
            with suppress(ModelError):  # a suggestion must not stand in the way of what was asked for
                usual = usual_of(ladder_of(offers_of_sources(entry.sources)))
                found = PIPELINE if usual.is_pipeline else recognise(usual.stand_in(), usual.name)
                other = ModelFitter(self._devices, self._local, found, entry)
                other._find_companions(other._path_of(usual), usual)
                if holds(other._plan_with(usual, {})):
                    yield f"The catalogue's {entry.name} ({entry.title}) fits with nothing streamed."
                    return

    def _find_companions(self, denoiser: str, offer: Offer | None) -> None:
        """Take the user's files that suit. For the rest take the usual type, from its repository or the catalogue."""
        if not self._found.is_denoiser:
            return
        self._companions |= find_companions(denoiser, self._local.companions())
        self._find_companion("llm", denoiser, offer)
        self._find_companion("vae", denoiser, offer)
        try:
            self._find_companion("llm_vision", denoiser, offer)
        except ModelError as error:
            warn(*error.problem.cause, ", so the model may draw, but not edit from reference pictures")

    def _find_companion(self, option: str, denoiser: str, offer: Offer | None) -> None:
        if option in self._companions or option in self._found.includes:
            return
        for offers, licence in self._candidates(option, offer):
            present = next(filter(self._local.has, offers), None)
            usual = present or (usual_of(ladder_of(offers)) if option == "llm" else _widest(offers))
            if option in find_companions(denoiser, [self._path_of(usual)]):
                self._companions[option] = usual
                self._licences[option] = licence
                if option == "llm" and not present:
                    self._encoders = offers
                return

    def _candidates(self, option: str, offer: Offer | None) -> Iterator[tuple[list[Offer], str]]:
        """Yield each file that may suit, in its types and with its licence. Its header then decides."""
        if offer and not self._entry:
            yield from ((offers, "") for offers in companions_beside(offer.listing, option))
        family = self._found.family
        related = [self._entry] if self._entry else [each for each in entries() if each.family.startswith(family)]
        for part in dict.fromkeys(entry.needs[option] for entry in related if option in entry.needs):
            yield offers_of_sources(part.sources), part.licence

    def _path_of(self, file: Companion) -> str:
        if isinstance(file, str):
            return file
        return os.fspath(self._local.copy_of(file) or file.stand_in())

    def _plan_with(self, main: Companion, changes: Mapping[str, Companion]) -> Plan:
        files = {"model": main, **self._companions, **changes}
        files.pop("llm_vision", None)  # a picture without references does not run it
        return self._plan(tuple(files.items()))

    def _ask_planner(self, files: tuple[tuple[str, Companion], ...]) -> Plan:
        return self._devices.plan({option: self._path_of(file) for option, file in files})


def _widest(offers: Sequence[Offer]) -> Offer:
    """A VAE or a vision tower is small, and is not worth quantising."""
    return ladder_of(offers)[-1]
