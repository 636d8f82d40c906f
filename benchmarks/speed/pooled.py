"""One LightGBM model on all parties' columns, with a score model's settings and stopping rule.

As a program it takes a job of two classes as JSON, and prints its figures as JSON.
"""

import json
import sys
import time
from typing import Any

import duckdb
import numpy as np

from securesplit.core.scores.library import lightgbm
from securesplit.core.scores.trees import Stopping, settings_for

# A job's default shares of training rows, and of those with the validation rows.
_ENDS = (0.76, 0.8)


def _joined(job: dict[str, Any]) -> tuple[Any, list[int], Any]:
    """The inputs, which of them are categories, and the labels."""
    labels, *parties = (job["labels"], *job["parties"].values())
    joins = " ".join(f"JOIN '{one['path']}' USING ({labels['id']})" for one in parties)
    table = duckdb.sql(f"SELECT * EXCLUDE ({labels['id']}) FROM '{labels['path']}' {joins}")
    label, *columns = table.fetchnumpy().values()
    categories = [n for n, one in enumerate(columns) if one.dtype == object]
    for n in categories:
        codes: dict[str, int] = {}
        columns[n] = np.array([codes.setdefault(word, len(codes)) for word in columns[n].tolist()])
    return np.array(columns, np.float32).T, categories, label == min(label)


def fit(job: dict[str, Any], signal: float) -> dict[str, float]:
    """`signal` is what the score model's label noise leaves, which its settings follow."""
    library, (inputs, categories, labels) = lightgbm(), _joined(job)
    order = np.random.default_rng(job["train"]["seed"]).permutation(len(labels))
    parts = np.split(order, [int(end * len(order)) for end in _ENDS])
    train, validation, test = ((inputs[rows], labels[rows]) for rows in parts)
    settings = settings_for(signal, False) | {"objective": "binary"}
    began = time.process_time()
    data = library.Dataset(*train, categorical_feature=categories, params=settings)
    booster, stopping = library.Booster(settings, data), Stopping(signal)
    booster.add_valid(data.create_valid(*validation, params=settings), "validation")
    for rounds in stopping.checks():
        while booster.current_iteration() < rounds:
            booster.update()
        stopping.improves(rounds, booster.eval_valid()[0][2])
    seconds = time.process_time() - began
    ranks = booster.predict(test[0], num_iteration=stopping.best).argsort().argsort()
    positive = test[1].sum()
    auc = (ranks[test[1]].mean() - (positive - 1) / 2) / (len(ranks) - positive)
    return {"training": seconds, "rounds": stopping.best, "auc": auc}


if __name__ == "__main__":
    print(json.dumps(fit(json.loads(sys.argv[1]), float(sys.argv[2]))))
