"""LightGBM's TreeSHAP for many rows at once.

What a tree attributes to each feature depends only on which way a row goes at each of its splits.
A small tree has few such patterns, so LightGBM is asked about one row of each.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from securesplit.core.scores.objective import Floats
from securesplit.core.scores.rows import one_of_each

if TYPE_CHECKING:
    from lightgbm import Booster

# With fewer rows, a call for each tree costs more than it saves.
LEAST_ROWS = 500
_MOST_TESTS = 16

Split = dict[str, Any]


def splits_by_round(booster: "Booster") -> list[list[Split]]:
    trees = [[*_splits(tree["tree_structure"])] for tree in booster.dump_model()["tree_info"]]
    each = booster.num_model_per_iteration()
    return [
        [split for tree in trees[start : start + each] for split in tree]
        for start in range(0, len(trees), each)
    ]


def contributions(booster: "Booster", rounds: list[list[Split]], features: Floats) -> Floats:
    """Rows x outputs x features. `rounds` are the booster's `splits_by_round`."""
    columns = np.ascontiguousarray(features.T, np.float64)
    gaps, outputs = np.isnan(columns.min(1)), booster.num_model_per_iteration()
    total = np.zeros((len(columns), outputs, len(features)))
    for number, splits in enumerate(rounds):
        used = sorted({split["split_feature"] for split in splits})
        asked, patterns = features, np.arange(len(features))
        if len(splits) + gaps[used].sum() <= _MOST_TESTS:
            tests = [_goes_left(split, columns[split["split_feature"]]) for split in splits]
            tests += [np.isnan(columns[feature]) for feature in used if gaps[feature]]
            rows, patterns = _patterns(tests, len(features))
            asked = features[rows]
        found = booster.predict(asked, number, 1, pred_contrib=True)
        effects = np.reshape(found, (len(asked), outputs, -1)).T
        for feature in used:
            total[feature] += effects[feature].take(patterns, 1)
    return total.T


def _patterns(tests: list[Any], count: int) -> tuple[Any, Any]:
    """A row for each pattern of outcomes, and each row's place among these."""
    bits = np.zeros(count, np.uint16)
    for test in tests:
        bits += bits
        bits += test
    keys = bits.astype(np.int64)
    rows = one_of_each(keys)
    occurs = keys[rows] == np.arange(len(rows))
    return rows[occurs], (occurs.cumsum() - 1).take(keys)


def _goes_left(split: Split, values: Floats) -> Any:
    if split["decision_type"] == "==":
        left = np.zeros(max(chosen := [*map(int, split["threshold"].split("||"))]) + 2, np.bool_)
        left[chosen] = True
        return left.take(np.fmin(values, len(left) - 1).astype(np.int64))
    return values <= split["threshold"]


def _splits(node: Split) -> Iterator[Split]:
    if "split_feature" in node:
        yield {key: node[key] for key in ("split_feature", "decision_type", "threshold")}
        yield from _splits(node["left_child"])
        yield from _splits(node["right_child"])
