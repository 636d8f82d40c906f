"""The rules that normalise ids. docs/reference/matching.md defines them for other languages.

Both sides must get the same text, so a rule rests on no table that changes, such as those of
telephone libraries. To change what one does, raise VERSION.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice

from securesplit.core.ids.keys import has_marks, joined, parts_of
from securesplit.core.options import suggest

VERSION = 1

SEPARATORS = " \xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_SPACES = SEPARATORS + "\t\n\v\f\r\x85\u200b\u2060\ufeff"
_DASHES = "-\xad\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_ADDRESS = re.compile(r"[^<>]*<([^<>@]*@[^<>]*)>")
_PHONE = re.compile(rf"(?i:tel:)?(\(?\+)?[0-9()./{re.escape(_DASHES)}{_SPACES}]{{7,40}}")
_NO_DIGITS = re.compile(r"\(0\)|[^0-9]")
_COUNTRY = re.compile(r"phone:[1-9][0-9]{0,2}")
_LEADING_ZEROS = re.compile(r"0(?:(?<=^0)0*(?=[A-Za-z])|(?<![0-9]0)(?<![0-9][.,]0)0*(?=[0-9]))")
_GROUPED = re.compile(rf"[0-9]{{1,3}}(?:[,{SEPARATORS}][0-9]{{3}})+")
_WHOLE = re.compile(r"(-?)([0-9]+)(?:\.0+)?")


def _trimmed(part: str) -> str:
    return part.strip(_SPACES)


def _caseless(part: str) -> str:
    if part.isascii():
        return part.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", part).casefold())


def _email(part: str) -> str:
    """Dots and +tags stay, since at some providers they tell two people apart."""
    if "@" not in part:
        return part
    if named := _ADDRESS.fullmatch(part := _trimmed(part)):
        part = named[1]
    return _trimmed(_caseless(_trimmed(part)).removeprefix("mailto:"))


def _phone(country: str, part: str) -> str:
    if not (found := _PHONE.fullmatch(text := _trimmed(part))):
        return part
    # A data frame that took the number for an amount has added .0 to it.
    if text.endswith(".0") and text[:-2].isdigit():
        text = text[:-2]
    digits, international = _NO_DIGITS.sub("", text), bool(found[1])
    if digits.startswith("00") and not digits.startswith("000"):
        digits, international = digits[2:], True
    if not 7 <= len(digits) <= 15:
        return part
    if not country:
        return digits
    if digits.startswith(country) and (international or len(digits) > 10):
        digits, international = digits.removeprefix(country), False
    return f"+{digits}" if international else f"+{country}{digits.lstrip('0')}"


def whole_number(part: str) -> str:
    """007, 7.0 and 1,234 as 7, 7 and 1234."""
    if _GROUPED.fullmatch(part):
        part = _NO_DIGITS.sub("", part)
    found = _WHOLE.fullmatch(part)
    return found[1] + (found[2].lstrip("0") or "0") if found else part


# In the order in which they apply, however they are listed.
_RULES: dict[str, Callable[[str], str]] = {
    "trim": _trimmed,
    "spaces": partial(re.compile(f"[{_SPACES}]").sub, ""),
    "dashes": partial(re.compile(f"[{re.escape(_DASHES)}]").sub, ""),
    "case": _caseless,
    "email": _email,
    "phone": partial(_phone, ""),
    "zeros": partial(_LEADING_ZEROS.sub, ""),
    "numbers": whole_number,
}


def checked_rules(names: Iterable[str]) -> tuple[str, ...]:
    """Each once and in their order, or a ValueError."""
    chosen: dict[str, str] = {}
    for name in names:
        if name not in _RULES and not _COUNTRY.fullmatch(name):
            fix = suggest(name, _RULES)
            if name.startswith("phone"):
                fix = "Write 'phone', or add the calling code of national numbers: 'phone:44'."
            raise ValueError(f"there is no rule '{name}'. {fix}")
        if chosen.setdefault(name.partition(":")[0], name) != name:
            raise ValueError("there are two rules for phone numbers. Keep one.")
    return tuple(chosen[kind] for kind in _RULES if kind in chosen)


def versioned(rules: Sequence[str]) -> tuple[str, ...]:
    """As the handshake compares them."""
    return tuple(f"{name}/{VERSION}" for name in rules)


def normalized_parts(parts: list[str], rules: Sequence[str]) -> list[str]:
    """One column of an id. `rules` are checked ones."""
    each: Iterable[str] = parts
    for name in rules:
        country = name.partition(":")[2]
        each = map(partial(_phone, country) if country else _RULES[name], each)
    return list(each) if rules else parts


def normalized(ids: Sequence[str], rules: Sequence[str]) -> list[str]:
    """The rules apply to each part, so it makes no difference whether the parts came in columns
    of their own or as one text."""
    if not (rules and has_marks(ids)):
        return normalized_parts(list(ids), rules)
    split = list(map(parts_of, ids))
    parts = iter(normalized_parts(list(chain.from_iterable(split)), rules))
    return [joined(islice(parts, len(one))) for one in split]
