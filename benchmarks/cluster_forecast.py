"""What the cost model expects of 2, 4 and 8 phones. Nothing is measured."""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.planning.device import DeviceProfile
from sdnet.planning.forecast import Forecaster
from sdnet.planning.search import SplitPreferences, plan
from sdnet.planning.splits import LAYERS, TOKENS
from sdnet.runs import PhaseKind, Workload
from support import invented

# Each phone's bytes a second, the coordinator's, and the round trip in seconds.
LINKS = {"Wi-Fi": (12e6, 12e6, 0.006), "cable": (110e6, 110e6, 0.001), "cable, 10 Gbit/s": (110e6, 1100e6, 0.001)}
COUNTS = (2, 4, 8)
PICTURES = 32


def step_seconds(workload: Workload, phones: list[DeviceProfile], method: str, hub: float) -> float:
    """Return the forecast time of one step, with every phone taking part."""
    phones = [replace(phone, hub_bytes_per_second=hub) for phone in phones]
    pins = {"unet": tuple((phone.name,) for phone in phones)}
    placement = plan(workload, phones, pins, SplitPreferences({"unet": method})).placement
    return Forecaster(workload, phones)(placement).warm_seconds / workload.pictures / workload.calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="klein", help="as for sdnet bench; it is taken at Q4_0")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--tflops", type=float, default=1.1, help="of one phone")
    args = parser.parse_args()
    whole = invented.transformer(args.model, side=args.side)
    one = replace(whole, phases=tuple(phase for phase in whole.phases if phase.stage == PhaseKind.SAMPLING))

    for method, workload in {TOKENS: one, LAYERS: replace(one, pictures=PICTURES)}.items():
        for name, (rate, hub, round_trip) in LINKS.items():
            phone = invented.device("", args.tflops, mbit=rate / invented.MBIT)
            phones = [replace(phone, name=str(n), round_trip_seconds=round_trip) for n in range(max(COUNTS))]
            alone = step_seconds(one, phones[:1], "", hub)
            cells = []
            for count in COUNTS:
                seconds, unlimited = (step_seconds(workload, phones[:count], method, each) for each in (hub, math.inf))
                limit = " (coordinator)" if seconds > 1.05 * unlimited else ""
                cells.append(f"{count}: {alone / seconds:.1f}x{limit}")
            print(f"by {method}, {name}, against {alone:.0f} s a step alone: {', '.join(cells)}")


if __name__ == "__main__":
    main()
