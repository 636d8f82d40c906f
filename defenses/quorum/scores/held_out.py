"""A party's scores of training rows, against those of rows whose labels it was never sent.

An honest score is no better on training rows, since it is out of fold there. This needs no label
noise, so it also finds a party that has the true labels.
"""

import math

import numpy as np
import scipy

from securesplit.core.scores.objective import Floats, Ints
from securesplit.defenses.quorum.scores.canary import (
    Finding,
    Flags,
    class_at,
    high_classes,
    ranks_of,
    surprise,
    tail_sizes,
)

# Scores, and the true labels of their rows.
Scored = tuple[Floats, Ints]

# A training row is scored by one fold's model and others by the mean of all, so training scores
# spread further. A held-out score matches one that is further from the median by this share of
# the distance, and by so many standard deviations.
_SLACK, _SLACK_DEVIATIONS = 0.25, 0.5


def too_good(trained: Scored, held_out: Scored, classes: int, risk: float) -> Finding | None:
    """`risk` is the chance of a finding in honest scores that the thresholds are set for."""
    high = high_classes(classes, trained[0].shape[1])
    needed = math.log(2 / risk)
    return _more_skill(trained, held_out, high, needed) or _marks(trained, held_out, high, needed)


def _more_skill(trained: Scored, held_out: Scored, high: Flags, needed: float) -> Finding | None:
    figures = np.stack([_areas(*one, high) for one in (trained, held_out)], 1)
    if not (known := np.isfinite(figures).all((0, 1))).any():
        return None
    areas, variances, rarer = figures[:, :, known]
    (better, usual), count = areas.mean(1), known.sum()
    # The areas of several classes are correlated.
    variance = variances.sum() / count**2 * min(count, 2)
    # Near 1 an AUC varies far less, and no more than a share of the rarer class's rows does.
    pooled = (areas * rarer).sum(0) / rarer.sum(0)
    entropy = scipy.special.rel_entr(areas, pooled) + scipy.special.rel_entr(1 - areas, 1 - pooled)
    surest = ((rarer * entropy).sum(0) * (areas[0] > areas[1])).max() - math.log(count)
    if better - usual <= math.sqrt(2 * needed * variance) and surest <= needed:
        return None
    return Finding(
        "Its scores know the labels of the training rows, which honest ones cannot: their AUC is "
        f"{better:.3f} there, and {usual:.3f} on held-out rows."
    )


def _areas(scores: Floats, labels: Ints, high: Flags) -> Floats:
    """Each output's AUC, the variance that it has without skill, and its rarer class's rows."""
    positive, ranks = high[labels], ranks_of(scores)
    count = positive.sum(0)
    rarer = np.minimum(count, len(labels) - count)
    pairs = np.where(rarer > 0, count * (len(labels) - count), np.nan)
    wins = (ranks * positive).sum(0) - count * (count + 1) / 2
    return np.stack([wins / pairs, (len(labels) + 1) / 12 / pairs, rarer])


def _marks(trained: Scored, held_out: Scored, high: Flags, needed: float) -> Finding | None:
    """Scores at one end that hardly a held-out row comes near, and on rows of one class."""
    (scores, labels), (others, _) = trained, held_out
    sizes, share = tail_sizes(len(scores)), len(scores) / (len(scores) + len(others))
    for output, end in ((output, end) for output in range(high.shape[1]) for end in (1, -1)):
        own, theirs = -end * scores[:, output], np.sort(-end * others[:, output])
        order, side = own.argsort(stable=True), high[labels, output] == (end > 0)
        cuts, middle = own[order][sizes - 1], np.median(own)
        rows = own[order].searchsorted(cuts, "right")
        hits = side[order].cumsum()[rows - 1]
        slack = _SLACK * (middle - cuts) + _SLACK_DEVIATIONS * own.std()
        near = theirs.searchsorted(cuts + slack, "right")
        nats = np.minimum(surprise(rows + near, rows, share), surprise(rows, hits, side.mean()))
        if len(sizes) and nats.max() > needed + math.log(2 * len(sizes) * high.shape[1]):
            best = nats.argmax()
            return Finding(
                f"It has marked training rows: {rows[best]:,} have extreme scores, {hits[best]:,} "
                f"of them with a like label, and only {near[best]:,} of {len(others):,} held-out "
                "rows come near.",
                class_at(high, output, end),
            )
    return None
