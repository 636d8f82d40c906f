"""What a side's ids look like, such as AA-9999, in a form that shows no one's id."""

import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from securesplit.core import limits

# Each shape, with the percentage of the ids that have it.
Shapes = dict[str, int]

# A rare shape could single a person out, and an exact share could show that one was added.
LEAST_IDS, _STEP = 20, 5
_SAMPLE = 10_000

_PUNCTUATION = re.escape(" -_./:@+|,#()")
_OTHER = re.compile(f"[^A-Za-z0-9{_PUNCTUATION}]")
_MASK = str.maketrans(string.ascii_letters + string.digits, "a" * 26 + "A" * 26 + "9" * 10)
_RUN = re.compile("[Aa9?]+")
_SHAPE = re.compile(f"[Aa9?*{_PUNCTUATION}]{{1,{limits.SHAPE_LETTERS}}}")

# What each rule would do to a shape.
_EFFECTS: dict[str, Callable[[str], str]] = {
    "numbers": lambda shape: re.sub(r"^(9+)\.9$|(?<=9),(?=999)", r"\1", shape),
    "spaces": lambda shape: shape.replace(" ", ""),
    "dashes": lambda shape: shape.replace("-", ""),
    "case": lambda shape: shape.replace("Aa*", "a*").lower(),
    "zeros": lambda shape: re.sub(r"9+\*?", "9", shape),
}


def shapes_of(ids: Sequence[str]) -> Shapes:
    """The commonest shapes of distinct ids. Where lengths vary too much for any to be typical, as
    with e-mail addresses, each run of letters and digits is one sign and a star."""
    sample = ids[:: len(ids) // _SAMPLE + 1]
    exact = [_OTHER.sub("?", id_).translate(_MASK) for id_ in sample]
    if sum((shapes := _commonest(exact)).values()) >= 50:
        return shapes
    return _commonest([_RUN.sub(_starred, shape) for shape in exact])


def _starred(run: re.Match[str]) -> str:
    letters = "".join(sign for sign in "Aa" if sign in run[0])
    return (letters or max(run[0])) + "*"


def _commonest(shapes: list[str]) -> Shapes:
    counts = Counter(shape for shape in shapes if len(shape) <= limits.SHAPE_LETTERS)
    # Sorted by shape too, so that ties say nothing of the rows' order.
    common = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[: limits.SHAPES]
    return {
        shape: _STEP * round(100 * count / len(shapes) / _STEP)
        for shape, count in common
        if count >= max(LEAST_IDS, len(shapes) * _STEP / 100)
    }


def are_shapes(shapes: Sequence[str], percents: Sequence[int]) -> bool:
    """For a peer's. The few signs that a shape may hold can spell no message and no markup."""
    return (
        len(shapes) == len(percents) <= limits.SHAPES
        and all(map(_SHAPE.fullmatch, shapes))
        and all(0 < percent <= 100 for percent in percents)
    )


def in_words(shapes: Mapping[str, int]) -> str:
    listed = ", ".join(f"'{shape}' ({percent}%)" for shape, percent in shapes.items())
    return f"look like {listed}" if shapes else "are too few or too varied to describe"


def helpful_rules(ours: Mapping[str, int], theirs: Mapping[str, int]) -> list[str]:
    """The rules under which a shape that one side lacks could become one that it has."""

    def alike(one: str, other: str, without: str = "") -> bool:
        for name, effect in _EFFECTS.items():
            if name != without:
                one, other = effect(one), effect(other)
        return one == other

    pairs = [(a, b) for a in ours for b in theirs if a not in theirs or b not in ours]
    pairs = [pair for pair in pairs if alike(*pair)]
    return [name for name in _EFFECTS if not all(alike(*pair, name) for pair in pairs)]
