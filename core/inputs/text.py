"""A column of free text as a model's inputs: the numbers of the terms that each row holds.

A term is a word, the start of a long word, or two words in a row. It is known by its CRC-32, so a
stored model holds no word as it was written.
"""

import itertools
import logging
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from securesplit.core.options import Options
from securesplit.core.tables.table import Table, fold

log = logging.getLogger(__name__)

MAX_TERMS, MAX_WIDTH, MAX_LETTERS = 50_000, 2_048, 20_000
# The terms are chosen from so many letters, and a column's inputs take so many cells.
_SAMPLE_LETTERS, _CELLS, _LEAST_WIDTH = 20_000_000, 2**26, 32
_ROWS_AT_ONCE = 256
_COMPARED_LETTERS, _FEW_KNOWN = 100, 0.25
# A word's first letters stand in for its stem, which needs no grammar.
_STEM = 5
# Scripts that put no space between words, by their letters' names. There each letter is a word.
_WITH_MARKS = ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "JAVANESE", "BALINESE")
_WITHOUT_MARKS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "YI ", "IDEOGRAPHIC")

Terms = NDArray[np.uint32]


class _Spacing(dict[int, str]):
    """For `str.translate`, which then leaves spaces around words and nowhere else."""

    def __missing__(self, point: int) -> str:
        letter = chr(point)
        kind, name = unicodedata.category(letter), unicodedata.name(letter, "")
        if kind == "Cf" or name.startswith("VARIATION"):
            spaced = " " if name == "ZERO WIDTH SPACE" else ""
        elif kind in ("So", "Sc") or letter in "?!":
            spaced = f" {letter} "
        elif kind[0] not in "LMN":
            spaced = " "
        elif kind[0] == "L" and name.startswith(_WITHOUT_MARKS):
            spaced = f" {letter} "
        else:
            spaced = f" {letter}" if kind[0] == "L" and name.startswith(_WITH_MARKS) else letter
        return self.setdefault(point, spaced)


_SPACING = _Spacing()


def words_of(text: str) -> list[str]:
    return fold(text[:MAX_LETTERS]).translate(_SPACING).split()


def _hashed(words: list[str]) -> Terms:
    return np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint32, len(words))


def _terms(texts: Sequence[str]) -> tuple[NDArray[np.int64], Terms]:
    """The distinct terms of each text, in the order of their first use, and the row of each."""
    split = [words_of(text) for text in texts]
    words = [word for some in split for word in some]
    rows = np.repeat(np.arange(len(texts)), [len(some) for some in split])
    whole, stems = _hashed(words), _hashed([word[:_STEM] for word in words])
    pairs = np.roll(whole, 1) * np.uint32(2_654_435_761) + whole
    pairs = np.where(np.diff(rows, prepend=-1) == 0, pairs, whole)
    terms, rows = np.column_stack([whole, stems, pairs]).ravel(), rows.repeat(3)
    first = np.sort(np.unique(rows << 32 | terms, return_index=True)[1])
    return rows[first], terms[first]


def read_texts(
    table: Table, name: str, rows: NDArray[Any] | None = None, letters: int = MAX_LETTERS
) -> Iterator[str]:
    """The start of each cell, or of those in `rows`, in the table's order."""
    text = f"left(coalesce(trim({table.sql_name(name)}::VARCHAR), ''), {letters})"
    wanted = np.ones(len(table.ids), np.bool_)
    if rows is not None:
        wanted = np.isin(np.arange(len(wanted)), rows)
    with table.database.cursor() as cursor:
        cursor.execute(f"SELECT rowid, {text} FROM cells")
        while cells := cursor.fetchmany(_ROWS_AT_ONCE):
            yield from (cell for row, cell in cells if wanted[row])


def _in_pieces(texts: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(texts)
    while piece := [*itertools.islice(rest, _ROWS_AT_ONCE)]:
        yield piece


class TextColumn(Options):
    """Its inputs are the numbers, from 1, of a row's first `width` known terms, and then zeros."""

    name: str
    kind: Literal["text"] = "text"
    terms: list[int] = Field(max_length=MAX_TERMS)
    """In rising order."""
    width: int = Field(ge=0, le=MAX_WIDTH)

    @classmethod
    def fit(cls, table: Table, name: str, rows: NDArray[Any]) -> Self:
        """Keep the commonest terms of `rows` that are in at least two, and not in all."""
        (sizes,) = table.query(name, "SELECT coalesce(length(word), 0) FROM one")
        rows = rows[:: 1 + int(sizes[rows].clip(max=MAX_LETTERS).sum()) // _SAMPLE_LETTERS]
        pieces = [_terms(texts) for texts in _in_pieces(read_texts(table, name, rows))]
        terms, counts = np.unique(np.concatenate([one for _, one in pieces]), return_counts=True)
        counts[(counts < 2) | (counts == len(rows))] = 0
        commonest = np.argsort(-counts, stable=True)[: min(np.count_nonzero(counts), MAX_TERMS)]
        column = cls(name=name, terms=np.sort(terms[commonest]).tolist(), width=0)
        if not column.terms:
            return column
        held = np.concatenate([np.bincount(at[column._numbers(one) > 0]) for at, one in pieces])
        usual = int(np.quantile(held[held > 0], 0.99, method="higher"))
        width = min(usual, MAX_WIDTH, max(_CELLS // len(table.ids), _LEAST_WIDTH))
        if (cut := np.count_nonzero(held > width) / len(rows)) > 0.1:
            log.warning(
                "%s: to bound memory, only the first %d terms of each text in %r are read, which "
                "cuts %.0f%% of them short.",
                *(table.path, width, name, 100 * cut),
            )
        return column.model_copy(update={"width": width})

    @cached_property
    def _known(self) -> Terms:
        return np.array(self.terms, np.uint32)

    def _numbers(self, terms: Terms) -> NDArray[np.int64]:
        """0 for an unknown term."""
        places = self._known.searchsorted(terms).clip(max=len(self.terms) - 1)
        return np.where(self._known[places] == terms, places + 1, 0)

    def encode(self, texts: Iterable[str], zeros: NDArray[np.float32]) -> None:
        """Write the inputs into `zeros`, which is texts x width."""
        for piece, some in enumerate(_in_pieces(texts)):
            rows, terms = _terms(some)
            numbers = self._numbers(terms)
            rows, numbers = rows[numbers > 0], numbers[numbers > 0]
            places = np.arange(len(rows)) - rows.searchsorted(rows)
            fits = places < self.width
            zeros[piece * _ROWS_AT_ONCE + rows[fits], places[fits]] = numbers[fits]

    def as_categories(self, table: Table, name: str) -> NDArray[np.float64]:
        """For comparing files: a number for the start of each text, which is below 0 if few of
        its terms are known, and NaN for no text."""
        values = []
        for some in _in_pieces(read_texts(table, name, letters=_COMPARED_LETTERS)):
            rows, terms = _terms(some)
            known = np.bincount(rows, self._numbers(terms) > 0, len(some))
            signs = np.where(known > _FEW_KNOWN * np.bincount(rows, minlength=len(some)), 1, -1)
            values.append(np.where([*map(bool, some)], signs * (_hashed(some) + 1.0), np.nan))
        return np.concatenate(values)
