"""Chooses among a file's types by asking the planner, so that there is no second model of memory or time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sdnet.catalogue.offers import Offer
from sdnet.catalogue.quant_names import bits_of, preference
from sdnet.files.errors import ModelError
from sdnet.planning import Plan
from sdnet.planning.reasons import format_seconds
from sdnet_proto.sizes import format_size

USUAL_BITS = 4  # below this, pictures get visibly worse
MOST_BITS = 16  # no device computes better from f32 weights
# A more precise type is not worth a picture that takes this many times as long, and so many seconds more.
SLOWER_FACTOR = 1.25
SLOWER_SECONDS = 0.1


class QuantChoice(NamedTuple):
    offer: Offer
    plan: Plan
    why: str  # a sentence


def ladder_of(offers: Sequence[Offer], most_bits: int = MOST_BITS) -> list[Offer]:
    """The types that are worth planning, smallest first: the best of each number of bits, and the smallest 4-bit."""
    for is_wanted in (
        lambda offer: not offer.listing.gated,
        lambda offer: not offer.quant.startswith(("IQ", "TQ", "UD_", "I1_")),  # these do not stay quantised
        lambda offer: bits_of(offer.quant) <= most_bits,
    ):
        offers = list(filter(is_wanted, offers)) or offers
    by_bits: dict[int, list[Offer]] = {}
    for offer in offers:
        by_bits.setdefault(bits_of(offer.quant), []).append(offer)
    ladder = []
    for bits, own in sorted(by_bits.items()):
        best = min(own, key=lambda offer: preference(offer.quant))
        smallest = min(own, key=lambda offer: offer.size)
        if bits == USUAL_BITS and smallest.size < 0.98 * best.size:
            ladder.append(smallest)
        ladder.append(best)
    return ladder


def usual_of(ladder: Sequence[Offer]) -> Offer:
    """The smallest type that draws well."""
    return next((offer for offer in ladder if bits_of(offer.quant) >= USUAL_BITS), ladder[-1])


def holds(plan: Plan) -> bool:
    return plan.seconds is not None and not plan.streamed


def warm_seconds(plan: Plan) -> float:
    return (plan.seconds or 0) - plan.stages.get("waiting", 0)


def where(plan: Plan, module: str) -> str:
    *others, last = plan.placement[module]
    return f"{', '.join(others)} and {last} together" if others else last


class QuantChooser:
    """Chooses the type of one module. `plan` gives the plan of a picture with that module in an offer's type."""

    def __init__(self, module: str, noun: str, plan: Callable[[Offer], Plan]) -> None:
        self._module = module
        self._noun = noun
        self._plan = plan

    def best(self, ladder: Sequence[Offer], present: Sequence[Offer] = ()) -> QuantChoice:
        """`present` are the offers that are here, in whole or in part. One of those is taken if it runs well."""
        usual = usual_of(ladder)
        reference = self._plan(usual)
        for offer in sorted(present, key=lambda offer: -offer.size):
            if not self._objection(offer, reference):
                return self._choice(offer, "it is here already, in whole or in part")
        if self._module in reference.streamed:
            return self._smaller(ladder[: ladder.index(usual)], usual, present)

        # A larger type never fits better, so a binary search finds the last that is acceptable.
        low, high = ladder.index(usual), len(ladder)
        while high - low > 1:
            middle = (low + high) // 2
            if self._objection(ladder[middle], reference):
                high = middle
            else:
                low = middle
        if high == len(ladder):
            return self._choice(ladder[low], "there is no better type" if len(ladder) > 1 else "")
        return self._choice(ladder[low], self._objection(ladder[high], reference))

    def given(self, offer: Offer) -> QuantChoice:
        return self._choice(offer, "")

    def _smaller(self, below: Sequence[Offer], usual: Offer, present: Sequence[Offer]) -> QuantChoice:
        for offer in reversed(below):
            if self._module not in self._plan(offer).streamed:
                return self._choice(offer, f"{usual.quant} draws better pictures, but does not fit")
        if present:
            return self._choice(min(present, key=lambda offer: offer.size), "no type fits, and this one is here")
        return self._choice(usual, "no type fits, and this is the smallest that draws well")

    def _objection(self, offer: Offer, reference: Plan) -> str:
        """What is wrong with the offer, beside the usual type's plan. It is empty if nothing is."""
        named = f"{offer.quant} ({format_size(offer.size)})"
        try:
            plan = self._plan(offer)
        except ModelError as error:  # the usual type has been read, so the pull can go on with that
            return f"{named} cannot be used: {''.join(map(str, error.problem.cause))}"
        if self._module in plan.streamed or not plan.streamed <= reference.streamed:
            return f"{named} does not fit without streaming"
        is_spread = len(plan.placement[self._module]) > len(reference.placement[self._module])
        if is_spread and bits_of(offer.quant) >= MOST_BITS:
            return f"{named} draws nearly the same as 8 bits, so it is not worth pooling devices for"
        seconds, usual = warm_seconds(plan), warm_seconds(reference)
        if holds(reference) and seconds > SLOWER_FACTOR * usual + SLOWER_SECONDS:
            slower = f"{format_seconds(seconds)} a picture in place of {format_seconds(usual)}"
            return f"{named} would go to {where(plan, self._module)}, and take {slower}"
        return ""

    def _choice(self, offer: Offer, why: str) -> QuantChoice:
        plan = self._plan(offer)
        subject = f"The {self._noun} in {offer.quant}" if offer.quant else f"The {self._noun}"
        verb = "does not fit on" if self._module in plan.streamed else "fits on"
        sentence = f"{subject} {verb} {where(plan, self._module)}"
        return QuantChoice(offer, plan, f"{sentence}; {why}." if why else f"{sentence}.")
