"""A partner's caps on exposure, and the record of what the client does to meet them."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from securesplit.client.privacy.attackers import recoverable
from securesplit.client.privacy.truth import Truth
from securesplit.core.config.sides import EVERY_COLUMN
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import EventFeatures, Features, TableFeatures
from securesplit.core.tables.events.measures import is_measure_of
from securesplit.core.tables.table import listing

Caps = Mapping[str, float]
"""By column. `EVERY_COLUMN` stands for those that are not named."""

# A little below the cap, since a later audit has other chance errors.
_AIM = 0.95
_HALVINGS = 6


class Measures(BaseModel):
    left_out: list[str] = []
    kept: dict[str, float] = {}
    """A network's noised columns, each with the share of its signal that is left."""
    marginals: dict[str, dict[str, Any]] = {}
    score_kept: float = 1
    """The share of a score's variance that is not noise."""
    score_spread: list[float] = []

    def described(self) -> list[str]:
        lines = [f"It leaves out {listing(self.left_out, 200)}."] * bool(self.left_out)
        if shares := [f"{name} ({kept:.0%})" for name, kept in self.kept.items()]:
            lines.append(
                f"It noises these columns, and keeps so much of each: {', '.join(shares)}."
            )
        if self.score_kept < 1:
            lines.append(
                f"It adds noise, which is {1 - self.score_kept:.0%} of a score's variance."
            )
        if not lines:
            lines.append("It needs no noise, and leaves out nothing.")
        return lines + ["It names no columns as reasons."] * bool(self.score_spread)


def parse_caps(flags: list[str]) -> dict[str, float]:
    caps: dict[str, float] = {}
    for flag in flags:
        name, named, number = flag.rpartition("=")
        try:
            cap = float(number)
        except ValueError:
            cap = 0
        if not 0 < cap <= 1 or (named and not name):
            raise InputError(
                f"--max-exposure has {flag!r}. Give a number above 0 and up to 1, such as 0.3 for "
                "every column, or age=0.3 for one."
            )
        key = name or EVERY_COLUMN
        caps[key] = min(cap, caps.get(key, 1))
    return caps


def caps_for(features: Features, given: Caps) -> dict[str, float]:
    """With the columns' names as the file has them."""
    if not given:
        return {}
    if not isinstance(features, TableFeatures):
        raise InputError("Images have no columns whose exposure could be capped. Remove the cap.")
    caps: dict[str, float] = {}
    for name, cap in given.items():
        if name != EVERY_COLUMN:
            table = (
                features.events.source if isinstance(features, EventFeatures) else features.table
            )
            name = table.find(name, "Correct the cap on exposure")
        caps[name] = min(cap, caps.get(name, 1))
    return caps


def cap_of(caps: Caps, name: str) -> float:
    """A cap on a column of events holds for each of its measures."""
    named = [cap for column, cap in caps.items() if name == column or is_measure_of(name, column)]
    return min(named, default=caps.get(EVERY_COLUMN, 1))


def require_within(stored: Caps, given: Caps) -> None:
    """A run keeps the caps that it began with, whether they are given again or not."""
    if any(cap_of(stored, name) > cap_of(given, name) for name in (*stored, *given)):
        raise InputError(
            "This run began without so low a cap on exposure, and what it has sent cannot be taken "
            "back. Go on without that cap, or train a new run under it."
        )


def targets_of(caps: Caps, truth: Truth) -> tuple[dict[str, float], list[str]]:
    """The figure to stay under for each capped column, and the capped inputs that have to be
    left out since they cannot be measured."""
    unknown = [
        name
        for name in caps
        if name not in (*truth.columns, EVERY_COLUMN)
        if not any(is_measure_of(one, name) for one in (*truth.columns, *truth.unmeasured))
    ]
    if unknown:
        raise InputError(
            f"The exposure of {listing(unknown)} cannot be measured: it is the id or free text, "
            "or too few rows differ. Remove its cap, and leave it out with the read option ignore."
        )
    targets = {name: _AIM * cap for name in truth.columns if (cap := cap_of(caps, name)) < 1}
    return targets, [name for name in truth.unmeasured if cap_of(caps, name) < 1]


def exceeded(seen: Any, truth: Truth, targets: Caps) -> list[str]:
    figures = recoverable(seen, truth, targets)
    return [name for name, target in targets.items() if figures[name] > target]


def largest_allowed(fails: Callable[[float], object], low: float, high: float) -> float | None:
    """By bisection on a log scale. What it returns has been tried, and did not fail."""
    if fails(low):
        return None
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fails(middle) else (middle, high)
    return low


def cannot_meet(names: list[str]) -> InputError:
    """No ConsentError, whose words would go to the server."""
    return InputError(
        f"The cap on the exposure of {listing(names)} cannot be met: nothing of use would be "
        "left, or the file has too few rows to show that it holds. No block has been sent. Raise "
        "the cap, and start a new run."
    )
