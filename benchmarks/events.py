"""The credit data as monthly events against the same data as a wide table."""

import argparse
import csv
import datetime
import gzip
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import securesplit

LABEL = "default.payment.next.month"
PERSON = ("LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE")
# From September 2005 back to April.
MONTHLY = {
    "delay": ("PAY_0", "PAY_2", "PAY_3", "PAY_4", "PAY_5", "PAY_6"),
    "bill": tuple(f"BILL_AMT{month}" for month in range(1, 7)),
    "paid": tuple(f"PAY_AMT{month}" for month in range(1, 7)),
}
MONTH_ENDS = [datetime.date(2005, month, 1) - datetime.timedelta(1) for month in range(10, 4, -1)]
DECIDED, OUTCOME = "2005-10-01", "2005-10-31"


def write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> dict[str, Any]:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["ID", *header], *rows])
    return {"path": path, "id": "ID", "reasons": False}


def jobs(table: Path, folder: Path) -> dict[str, dict[str, Any]]:
    """The card's events end with October's statement, which gives the label away."""
    with gzip.open(table, "rt", newline="") as file:
        people = [*csv.DictReader(file)]

    def wide(name: str, columns: Sequence[str]) -> dict[str, Any]:
        rows = ([one["ID"], *(one[column] for column in columns)] for one in people)
        return write(folder / f"{name}.csv", columns, rows)

    statements = [
        [one["ID"], day, *(one[columns[month]] for columns in MONTHLY.values())]
        for one in people
        for month, day in enumerate(MONTH_ENDS)
    ]
    statements += [[one["ID"], OUTCOME, one[LABEL], one["BILL_AMT1"], 0] for one in people]
    cards = {
        "wide": wide("wide", [column for columns in MONTHLY.values() for column in columns]),
        "events": write(folder / "events.csv", ["day", *MONTHLY], statements)
        | {"events": {"time": "day"}},
    }
    labels = folder / "labels.csv"
    write(labels, ["default", "decided"], ([one["ID"], one[LABEL], DECIDED] for one in people))
    shared = {
        "format": 2,
        "labels": {"path": labels, "id": "ID", "column": "default", "time": "decided"},
        "matching": "plain",
    }
    person = wide("person", PERSON)
    return {
        name: shared | {"parties": {"person": person, "card": one}} for name, one in cards.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("credit", type=Path, help="credit-default.csv.gz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--kind", choices=["scores", "network"], default="scores")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        forms = jobs(arguments.credit, Path(scratch))
        for epsilon in ("auto", None):
            for form, job in forms.items():
                began, figures = time.process_time(), []
                for seed in arguments.seeds:
                    keys = {"train.seed": seed, "privacy.label_epsilon": epsilon}
                    keys["model.kind"] = arguments.kind
                    out = Path(scratch, f"{form}-{epsilon}-{seed}")
                    result = securesplit.run(job, out, overrides=keys, in_process=True, quiet=True)
                    figures.append(result["auc"])
                each = ", ".join(f"{figure:.4f}" for figure in figures)
                seconds = (time.process_time() - began) / len(figures)
                print(
                    f"label_epsilon {epsilon}, {form}: mean AUC {statistics.mean(figures):.4f} "
                    f"({each}); {seconds:.0f} s of one core a run",
                    flush=True,
                )


if __name__ == "__main__":
    main()
