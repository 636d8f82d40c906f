"""The label noise as a canary: honest scores do not follow it.

Given its true label, a row's out-of-fold score is independent of whether its own label was
changed, and only the server knows which were. A party that marks the rows of a class, or echoes
the labels to gain weight, has only the noisy ones to go by. The method and its limits are in
docs/explanation/results/score-attacks.md.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from securesplit.core.scores.objective import Floats, Ints

Flags = NDArray[np.bool_]

# Between its ends, a score's rows are looked at in so many equal stretches.
_STRETCHES = (8, 32, 128, 512)
_LEAST_ROWS = 4
# Cross-fitting lets two rows' noise reach each other's score, which can double a variance.
_DEPENDENCE = 2


@dataclass(frozen=True)
class Finding:
    evidence: str
    target: int | None = None
    """The class that the false scores speak for, if there is one."""


def high_classes(classes: int, outputs: int) -> Flags:
    """Classes x outputs: whether a high score speaks for the class. Ranges of amounts count as
    classes, of which the upper half is high."""
    return np.eye(classes, dtype=bool) if outputs > 1 else np.c_[2 * np.arange(classes) >= classes]


def class_at(high: Flags, output: int, end: int) -> int | None:
    """The class that the upper (1) or lower (-1) end of a score stands for."""
    if high.shape[1] > 1:
        return output if end > 0 else None
    return len(high) - 1 if end > 0 else 0


def follows_noise(
    scores: Floats, labels: Ints, noisy: Ints, classes: int, stray: float, risk: float
) -> Finding | None:
    """`risk` is the chance of a finding in honest scores that the thresholds are set for."""
    high = high_classes(classes, scores.shape[1])
    # The chance that a row of each true class is sent as each class.
    sent_as = stray + np.eye(classes) * (1 - classes * stray)
    # Evidence is in nats, and each of the three looks takes a third of the risk.
    needed = _DEPENDENCE * math.log(3 / risk)
    ranks = (ranks_of(scores) - 0.5) / len(scores)
    if (trend := _trend(scipy.special.ndtri(ranks) @ high.T, noisy, sent_as[labels])) > needed:
        return Finding(
            "Its scores follow the noise in the labels, which honest ones cannot: among rows of "
            f"one true class they lean to the class that was sent, by {math.sqrt(2 * trend):.0f} "
            "standard errors."
        )
    orders = np.argsort(scores.T, stable=True)
    # The ends lie within each other, so that trying many of them adds less risk.
    for cut, price in ((_ends, 1), (_inner, _DEPENDENCE)):
        strongest, tests, finding = 0.0, 0, None
        for output, order in enumerate(orders):
            stretches = np.array(sorted(set(cut(scores[order, output])))).reshape(-1, 2)
            for end in (1, -1) if len(stretches) else ():
                side = high[:, output] == (end > 0)
                chances = sent_as[:, side].sum(1)[labels[order]]
                nats, *counts = _excess(side[noisy[order]], chances, stretches)
                tests += len(stretches)
                if nats > strongest:
                    strongest, finding = nats, _crowded(class_at(high, output, end), *counts)
        if strongest > needed + price * math.log(max(tests, 1)):
            return finding
    return None


def ranks_of(scores: Floats) -> Floats:
    """From 1 in each column, the same for equal scores. Importing SciPy's takes half a second."""
    found = (np.unique(one, return_inverse=True, return_counts=True) for one in scores.T)
    return np.stack([(ties.cumsum() - (ties - 1) / 2)[places] for _, places, ties in found], 1)


def _crowded(target: int | None, rows: float, hits: float, due: float) -> Finding:
    return Finding(
        f"Its scores follow the noise in the labels, which honest ones cannot: of {rows:,.0f} "
        f"training rows with like scores, {hits:,.0f} were sent with a like label, where "
        f"{due:,.0f} were to be expected.",
        target,
    )


def _trend(leanings: Floats, noisy: Ints, chances: Floats) -> float:
    """Chernoff's bound on the rows leaning so much to the classes that they were sent as.
    `leanings` and `chances` are rows x classes."""
    leanings = leanings - (leanings * chances).sum(1, keepdims=True)
    if (total := leanings[np.arange(len(noisy)), noisy].sum()) <= 0:
        return 0

    def log_bound(tilt: float) -> float:
        return float(np.log((chances * np.exp(tilt * leanings)).sum(1)).sum() - tilt * total)

    best = scipy.optimize.minimize_scalar(log_bound, bounds=(0, 8), options={"xatol": 1e-3})
    return -float(best.fun)


def _excess(hit: Flags, chances: Floats, stretches: Ints) -> tuple[float, float, float, float]:
    """Of the stretch with the least likely excess of hits: nats, rows, hits and hits due."""

    def within(values: Flags | Floats) -> Floats:
        return np.diff(np.append(0.0, values.cumsum())[stretches])[:, 0]

    nats = np.zeros(len(stretches))
    for chance in np.unique(chances):
        nats += surprise(within(chances == chance), within(hit & (chances == chance)), chance)
    best = nats.argmax()
    return nats[best], np.ptp(stretches[best]), within(hit)[best], within(chances)[best]


def tail_sizes(rows: int) -> Ints:
    """From a few rows to half of them, evenly on a log scale."""
    doublings = np.arange(math.log2(_LEAST_ROWS), math.log2(max(rows / 2, 1)), 0.5)
    return np.asarray(np.exp2(doublings).round(), np.int64)


def _ends(ordered: Floats) -> Iterator[tuple[int, int]]:
    """The lowest and highest scores. Only there can a mark bend a curve that has to rise."""
    for size in tail_sizes(len(ordered)):
        yield 0, int(ordered.searchsorted(ordered[size - 1], "right"))
        yield int(ordered.searchsorted(ordered[-size], "left")), len(ordered)


def _inner(ordered: Floats) -> Iterator[tuple[int, int]]:
    """Overlapping by half, and never parting equal scores."""
    for count in _STRETCHES:
        if len(ordered) >= count * _LEAST_ROWS:
            cuts = ordered[np.linspace(0, len(ordered) - 1, 2 * count + 1).astype(int)]
            starts, ends = ordered.searchsorted(cuts[:-2]), ordered.searchsorted(cuts[2:], "right")
            yield from zip(starts.tolist(), ends.tolist(), strict=True)


def surprise(rows: Floats | Ints, hits: Floats | Ints, chance: float) -> Floats:
    """At least so many hits have a chance below e to the minus this (Chernoff)."""
    share = np.maximum(hits / np.maximum(rows, 1), chance)
    entropy = scipy.special.rel_entr(share, chance) + scipy.special.rel_entr(1 - share, 1 - chance)
    return np.asarray(rows * entropy)
