"""Kill, freeze or cut off a module's worker at a random step, many times. Needs root, but no quiet machine."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.small_transformers import write_folder
from support.trials import FAULTS, SAME, SPLITS, STEPS, fresh_home, run_split_trials, run_trials

LIMITS = {"kill": 2, "freeze": 15, "partition": 15}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=4, help="clusters side by side, since trials mostly wait")
    parser.add_argument("--splits", nargs="*", choices=SPLITS, help=f"of a transformer, matched to {SAME} dB")
    args = parser.parse_args()
    os.environ["SDNET_PROBE_SECONDS"] = "0"  # so that every worker has the same kernels
    # Stored probe results would give the first workers other kernels than those that are restarted.
    with fresh_home(), ThreadPoolExecutor(args.at_once) as pool, tempfile.TemporaryDirectory() as folder:
        run = run_trials
        if args.splits is not None:
            run = partial(
                run_split_trials, transformer=write_folder(Path(folder), "klein"), splits=args.splits or SPLITS
            )
        shares = [range(first, args.trials, args.at_once) for first in range(args.at_once)]
        trials = [trial for share in pool.map(run, shares) for trial in share]

    print(f"{'fault':<10}{'trials':>7}{'moved':>7}{'matching':>11}{'slowest notice':>16}{'limit':>7}")
    for fault in FAULTS:
        own = [trial for trial in trials if trial["fault"] == fault]
        moved, matches = (sum(bool(trial[key]) for trial in own) for key in ("failovers", "matches"))
        slowest = max((trial["noticed_seconds"] for trial in own), default=0)
        print(f"{fault:<10}{len(own):>7}{moved:>7}{matches:>11}{slowest:>14.2f} s{LIMITS[fault]:>5} s")
    missed = [each for each in trials if not each["matches"] or each["noticed_seconds"] > LIMITS[each["fault"]]]
    missed += [each for each in trials if each["steps"] != STEPS or each.get("exact_steps", 0) > 1]
    for trial in missed:
        print("missed:", trial)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
