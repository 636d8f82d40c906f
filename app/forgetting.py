"""Removes people's ids from what either side has stored, also beside a process that serves."""

import contextlib
import csv
import io
import itertools
import json
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from securesplit.client.counts import mark
from securesplit.core import limits
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.files import (
    claimed,
    json_line,
    make_durable,
    read_json,
    rewrite_log,
    settled_lines,
    write_atomically,
    write_json,
)
from securesplit.core.ids.rules import checked_rules, normalized
from securesplit.core.predictions import as_given, inert
from securesplit.core.storage.lineup import Lineup
from securesplit.core.storage.run_folder import RunFolder

_NAMES = RunFolder(Path())
# Those of a run and of its own answers keep their places, which other files go by.
_NO_ID = ""
_ATTACKERS_FILES = ("ledger.safetensors", "guesses.safetensors")

Entry = dict[str, Any]


@dataclass
class Forgotten:
    changed: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def forget(target: Path, ids: Sequence[str], rules: Sequence[str] = ()) -> Forgotten:
    """`target` is a folder, or a file that `predict` wrote. One file's failure stops no other.
    Ids are normalised by `rules`, and by those of each run that the folder holds."""
    files, done = list(dict.fromkeys(_files(target))), Forgotten()
    people = _People(ids, {tuple(rules), *(one for path in files for one in _id_rules(path, done))})
    if not any(_cleaner(path, people) or path.suffix == ".safetensors" for path in files):
        raise InputError(
            f"{target} holds nothing that SecureSplit wrote. Give the --out of a server, a client "
            "or `predict`."
        )
    for path in files:
        try:
            if (clean := _cleaner(path, people)) and clean(path):
                done.changed.append(path)
        except FileNotFoundError:
            continue  # A server has deleted an old day of its log meanwhile.
        except SecureSplitError as error:
            done.failures.append(str(error))
        except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
            done.failures.append(f"Cannot read {path} ({error!r}). Mend or delete it.")
        done.notes += _notes(path)
    return done


def _files(target: Path) -> Iterator[Path]:
    """With those of the models that it serves from other folders."""
    if not target.is_dir():
        yield from [target.resolve()] if target.is_file() else []
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Run this as its owner.")

    lineup = Lineup.find(target)
    for root in [target, *(one.folder(target) for one in (lineup.models if lineup else ()))]:
        for folder, _, names in os.walk(root, onerror=refuse):
            yield from (Path(folder, name).resolve() for name in sorted(names))


def _id_rules(path: Path, done: Forgotten) -> Iterator[tuple[str, ...]]:
    """An operator has them in its job, and a partner in its record of each handshake."""
    try:
        if path.name in (_NAMES.result.name, _NAMES.progress.name):
            labels = read_json(path).get("job", {}).get("labels") or {}
            yield checked_rules(labels.get("normalize", ()))
        elif path.name == _NAMES.sent.name:
            lines = (line for line in settled_lines(path) if b'"normalize"' in line)
            yield from (checked_rules(json.loads(line).get("normalize", ())) for line in lines)
    except (SecureSplitError, OSError, AttributeError, TypeError, ValueError):
        done.notes.append(f"Cannot tell from {path} how ids are normalised. Give --normalize.")


def _notes(path: Path) -> Iterator[str]:
    if path.name == _NAMES.rows.name and not RunFolder(path.parent).result.exists():
        yield f"The run in {path.parent} is not finished. If you resume it, repeat this afterwards."
    if path.name in _ATTACKERS_FILES:
        yield f"{path.parent} is an attacker's, whose records keep their ids. Delete it when done."


def _cleaner(path: Path, people: "_People") -> Callable[[Path], bool] | None:
    """What takes the people out of such a file, and says whether it held any."""
    if path.name == _NAMES.rows.name:
        return people.from_rows
    if path.name == _NAMES.sent.name:
        return lambda path: _clean_log(path, people.from_sent)
    if path.name in (_NAMES.counts(True).name, _NAMES.counts(False).name):
        return lambda path: _clean_log(path, people.from_counts)
    if path.parent.name == _NAMES.decisions.name and path.suffix == ".jsonl":
        return lambda path: _clean_log(path, people.from_decisions)
    if path.name == f".{_NAMES.rows}.partial" or path.name == f".{_NAMES.predictions}.partial":
        return _delete_leftover
    return people.from_predictions if path.suffix == ".csv" and _holds_answers(path) else None


def _holds_answers(path: Path) -> bool:
    """A user's own table may lie in the same folder, and is never touched."""
    try:
        with path.open("rb") as file:
            header = file.readline(2**20)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Run this as its owner.") from error
    return header.startswith(b"id,prediction,") and b",status,parties" in header


class _People:
    def __init__(self, ids: Sequence[str], rule_sets: set[tuple[str, ...]]) -> None:
        self._normal = {rules: set(normalized(ids, rules)) - {""} for rules in rule_sets if rules}
        ids = [*ids, *itertools.chain(*self._normal.values())]
        self._ids = set(ids)
        self._logged = {id_[: limits.ID_BYTES] for id_ in ids}
        self._cells = set(map(inert, ids))
        self._marks = {mark(id_.encode()) for id_ in ids}

    def _is_named(self, cell: str) -> bool:
        """A file of answers has the spelling of whoever asked."""
        return cell in self._cells or any(
            normalized([as_given(cell)], rules)[0] in ids for rules, ids in self._normal.items()
        )

    def from_sent(self, entry: Entry) -> Entry:
        if "ids" not in entry:
            return entry
        return entry | {"ids": [id_ for id_ in entry["ids"] if id_ not in self._ids]}

    def from_decisions(self, entry: Entry) -> Entry | None:
        return None if entry.get("id") in self._logged else entry

    def from_counts(self, entry: Entry) -> Entry:
        """They still count. A mark keeps its length, since a client keeps its place in the log."""
        if "people" not in entry:
            return entry
        marks = [
            mark(secrets.token_bytes()) if one in self._marks else one for one in entry["people"]
        ]
        return entry | {"people": marks}

    def from_rows(self, path: Path) -> bool:
        if self._ids.isdisjoint((stored := read_json(path))["ids"]):
            return False
        with _changing(path) as mode:
            stored = read_json(path)
            stored["ids"] = [_NO_ID if id_ in self._ids else id_ for id_ in stored["ids"]]
            write_json(path, stored, mode)
        return True

    def from_predictions(self, path: Path) -> bool:
        def lines() -> Iterator[list[str]]:
            with path.open(newline="", encoding="utf-8") as file:
                yield from filter(None, csv.reader(file))

        if not any(self._is_named(line[0]) for line in itertools.islice(lines(), 1, None)):
            return False
        numbered = path.name == _NAMES.predictions.name and RunFolder(path.parent).rows.exists()
        with _changing(path) as mode:
            writer = csv.writer(text := io.StringIO())
            for number, line in enumerate(lines()):
                if not (number and self._is_named(line[0])):
                    writer.writerow(line)
                elif numbered:
                    writer.writerow([_NO_ID, *line[1:]])
            write_atomically(path, text.getvalue().encode(), mode)
        return True


def _clean_log(path: Path, clean: Callable[[Entry], Entry | None]) -> bool:
    def cleaned(line: bytes) -> bytes:
        kept = clean(entry := json.loads(line))
        return line if kept == entry else json_line(kept) if kept else b""

    if all(cleaned(line) == line for line in settled_lines(path)):
        return False
    with _changing(path) as mode:
        rewrite_log(path, cleaned, mode)
    return True


def _delete_leftover(path: Path) -> bool:
    with _changing(path):
        path.unlink()
    return True


@contextlib.contextmanager
def _changing(path: Path) -> Iterator[int]:
    """Yields the file's permissions. Its folder is claimed, which one that trains has done too."""
    if (status := path.stat()).st_uid != os.geteuid():
        raise InputError(f"{path} is another user's, who could lose it. Run this as its owner.")
    with claimed(path.parent):
        yield stat.S_IMODE(status.st_mode)
        make_durable(path.parent)
