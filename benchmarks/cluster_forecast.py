"""What the cost model expects of 2, 4 and 8 phones. Nothing is measured."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.planning.device import DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.patches_advice import as_by_default
from sdnet.planning.search import SplitPreferences, plan
from sdnet.planning.splits import LAYERS, PATCHES, TOKENS, transfer_in_words
from sdnet.runs import PhaseKind, Workload
from support import invented

# Each phone's bytes a second, the coordinator's, the round trip in seconds, and whether all share one medium.
LINKS = {
    "Wi-Fi": (12e6, 12e6, 0.006, True),
    "cable": (110e6, 110e6, 0.001, False),
    "cable, 10 Gbit/s": (110e6, 1100e6, 0.001, False),
}
COUNTS = (2, 4, 8)
PICTURES = 32


def step_seconds(workload: Workload, phones: list[DeviceProfile], method: str) -> tuple[float, str]:
    """Return the mean forecast time of a step with every phone taking part, and what they send."""
    if method == PATCHES:
        workload = replace(workload, phases=(as_by_default(workload.phases[0], len(phones)),))
    pins = {"unet": tuple((phone.name,) for phone in phones)}
    placement = plan(workload, phones, pins, SplitPreferences({"unet": method})).placement
    seconds = Forecaster(workload, phones)(placement).warm_seconds / workload.pictures / workload.calls
    return seconds, f" ({transfer_in_words(placement['unet'])})" if method in (TOKENS, PATCHES) else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="klein", help="as for sdnet bench; it is taken at Q4_0")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--tflops", type=float, default=1.1, help="of one phone")
    args = parser.parse_args()
    whole = invented.transformer(args.model, side=args.side, calls=args.steps)
    one = replace(whole, phases=tuple(phase for phase in whole.phases if phase.stage == PhaseKind.SAMPLING))

    for method, workload in {TOKENS: one, PATCHES: one, LAYERS: replace(one, pictures=PICTURES)}.items():
        for name, (rate, hub, round_trip, is_shared) in LINKS.items():
            link = {"mbit": rate / invented.MBIT, "hub_bytes_per_second": hub, "shares_medium": is_shared}
            phone = replace(invented.device("", args.tflops, **link), round_trip_seconds=round_trip)
            phones = [replace(phone, name=str(number), loaded=frozenset(one.modules)) for number in range(max(COUNTS))]
            alone, _ = step_seconds(one, phones[:1], "")
            print(f"by {method}, {name}, against {alone:.0f} s a step alone")
            for count in COUNTS:
                seconds, sends = step_seconds(workload, phones[:count], method)
                print(f"    {count}: {alone / seconds:.2f}x{sends}")


if __name__ == "__main__":
    main()
