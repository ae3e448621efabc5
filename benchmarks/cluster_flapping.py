"""Draw on one worker, with no spare, while its Wi-Fi link comes and goes. Needs root, but no quiet machine."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.flapping import PHASES, run_trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--at-once", type=int, default=5, help="links side by side, since trials mostly wait")
    args = parser.parse_args()
    os.environ["SDNET_PROBE_SECONDS"] = "0"
    with ThreadPoolExecutor(args.at_once) as pool:
        shares = [range(first, args.trials, args.at_once) for first in range(min(args.at_once, args.trials))]
        trials = [trial for share in pool.map(run_trials, shares) for trial in share]

    print(f"{'first cut':<10}{'trials':>7}{'identical':>11}{'cuts':>6}{'losses':>8}{'median':>9}{'slowest':>9}")
    for phase in PHASES:
        own = [trial for trial in trials if trial["phase"] == phase]
        identical, cuts, losses = (sum(trial[key] for trial in own) for key in ("identical", "cuts", "losses"))
        seconds = [trial["seconds"] for trial in own] or [0]
        times = f"{median(seconds):>7.0f} s{max(seconds):>7.0f} s"
        print(f"{phase:<10}{len(own):>7}{identical:>11}{cuts:>6}{losses:>8}{times}")
    missed = [trial for trial in trials if not trial["identical"] or trial["losses"] or not trial["cuts"]]
    for trial in missed:
        print("missed:", trial)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
