"""A score model on ten times the rows. Ids are matched in plain text; matching.py times the
private way."""

from bench import Bench
from score_runs import deployed, generated

from securesplit.lab.local.process import SERVER

SIZES, COLUMNS = (500_000, 5_000_000), 60
PROJECTED = 100_000_000


def by_rows(bench: Bench) -> None:
    costs = []
    for rows in SIZES:
        costs.append(cost := deployed(bench, generated(bench, rows, 1, COLUMNS)))
        partner, server = cost.peaks["p0"], cost.peaks[SERVER]
        print(f"{rows:,} rows x {COLUMNS}: {cost}")
        print(
            f"  the partner holds {partner / 1e6:,.0f} MB, {partner / (4 * rows * COLUMNS):.2f}x "
            f"its data as float32; the server at {server / 1e6:,.0f} MB",
            flush=True,
        )
    small, large = costs
    print(f"{large.whole / small.whole:.1f}x the processor time, ", end="")
    print(f"{large.clock / small.clock:.1f}x on the clock")
    times = PROJECTED / SIZES[1]
    for side, seconds in ((SERVER, large.server), ("p0", large.whole - large.server)):
        print(
            f"at these rates {PROJECTED:,} rows would take {side} {times * seconds / 60:.0f} "
            f"minutes of processor and {times * large.peaks[side] / 1e9:.0f} GB"
        )
