"""The ratios of the performance page, each from one run on the same work and cores."""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import filter_speed
import load
import matching
import network
import quorum_cost
import scale
import score_cost
import slow_link
import start_up
from bench import Bench

BENCHMARKS = {
    "network": network.against_one_process_and_flower,
    "quorum": quorum_cost.in_training_and_serving,
    "parties": quorum_cost.by_parties,
    "link": slow_link.by_bits,
    "filter": filter_speed.against_stock,
    "scores": score_cost.against_pooled,
    "scores-link": slow_link.for_scores,
    "rows": scale.by_rows,
    "matching": matching.against_the_curve,
    "start": start_up.against_the_release,
    "serving": load.under_load,
    "soak": load.for_ten_minutes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder that holds MNIST/raw, cifar10 and credit-default.csv.gz"
    )
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--flower", type=Path, help="the Python of an environment with Flower")
    given = parser.parse_args()
    if unknown := set(given.only) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    logging.getLogger("securesplit").setLevel(logging.ERROR)
    with TemporaryDirectory(prefix="securesplit-bench-") as scratch:
        bench = Bench(given.data.absolute(), Path(scratch), given.flower)
        for name in given.only or BENCHMARKS:
            print(f"== {name}", flush=True)
            BENCHMARKS[name](bench)


if __name__ == "__main__":
    main()
