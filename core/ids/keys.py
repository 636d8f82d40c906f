"""Several columns as one id, which is written like a line of CSV with `|` between the parts."""

import re
from collections.abc import Iterable, Sequence

from securesplit.core import limits

_PART = r'"(?:[^"]|"")*+"|(?!")[^|]*+'
_KEY = re.compile(rf"(?:{_PART})(?:\|(?:{_PART})){{0,{limits.ID_PARTS - 1}}}")
_EACH_PART = re.compile(rf"({_PART})\|")

# As a caller gives it: its text, or its parts.
GivenId = str | int | Sequence[str | int]


def joined(parts: Iterable[str]) -> str:
    """No two lists of parts give the same text."""
    return "|".join(map(_quoted, parts))


def joined_columns(columns: Sequence[list[str]]) -> list[str]:
    """`joined` for each row. Few columns hold anything to quote, and the rest cost little."""
    quoted = [list(map(_quoted, one)) if has_marks(one) else one for one in columns]
    return list(map("|".join, zip(*quoted, strict=True)))


def parts_of(id_: str) -> list[str]:
    """Undoes `joined`. Other text, such as that with a quote left open, is one part."""
    if not _KEY.fullmatch(id_):
        return [id_]
    found = _EACH_PART.findall(f"{id_}|")
    return [one[1:-1].replace('""', '"') if one.startswith('"') else one for one in found]


def as_text(id_: GivenId) -> str:
    if isinstance(id_, str | bytes) or not isinstance(id_, Iterable):
        return str(id_)
    parts = [*map(str, id_)]
    return parts[0] if len(parts) == 1 else joined(parts)


def has_marks(texts: Iterable[str]) -> bool:
    """Whether any of them holds a bar or a quote."""
    whole = "".join(texts)
    return "|" in whole or '"' in whole


def _quoted(part: str) -> str:
    return '"' + part.replace('"', '""') + '"' if "|" in part or part.startswith('"') else part
