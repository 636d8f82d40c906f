"""The rows of a file, of a folder of part files, or of the files that fit a pattern."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import unquote

import duckdb

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.globs import glob_root, matches
from securesplit.core.tables.cell_store import bound_memory
from securesplit.core.tables.csv_files import CsvFile, open_csv
from securesplit.core.tables.parquet_files import is_parquet, load_parquet
from securesplit.core.tables.sources.base import CheckHeader, Loaded, Part, Source

_TABLE_SUFFIXES = {".parquet", ".parq", ".pq", ".csv", ".tsv"}
# Such folders also keep the files of rows that were since changed or deleted.
_VERSIONED = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Files(Source):
    name: Path

    def __init__(self, path: Path) -> None:
        self.name = path

    def load(
        self,
        database: duckdb.DuckDBPyConnection,
        options: ReadOptions,
        is_id: Callable[[str], bool],
        check_header: CheckHeader,
    ) -> Loaded:
        root, files = self._files()
        names = ["" if file == root else str(file.relative_to(root)) for file in files]
        partitions = _partitions(root, files)
        size = sum(file.stat().st_size for file in files)
        formats = set(map(is_parquet, files))
        if len(formats) > 1:
            raise InputError(
                f"{self.name} holds both Parquet and other files. Keep one table's parts in it."
            )
        if formats == {True}:
            columns, nested, counts = load_parquet(database, files)
            header = [name for name, _ in columns]
            parts = [Part(rows, name=name) for rows, name in zip(counts, names, strict=True)]
            loaded = Loaded(header, parts, dict(columns), nested)
            check_header([*header, *(key for key in partitions if key not in header)], None)
            bound_memory(database, size, len(header))
        else:
            texts = [open_csv(file, options, is_id) for file in files]
            header = [name.strip() for name in texts[0].header]
            check_header([*header, *(key for key in partitions if key not in header)], texts[0])
            bound_memory(database, size, len(header))
            loaded = Loaded(header, _load_csv(database, texts, names))
        _add_partitions(database, loaded, partitions)
        return loaded

    def _files(self) -> tuple[Path, list[Path]]:
        """What their names are relative to, and the files."""
        path = self.name
        if root := glob_root(path):
            return root, _matching_files(root, path)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(
                f"{path} is not a file. Name a CSV or Parquet file, or a folder of parts."
            )
        return path, _part_files(path) if path.is_dir() else [path]


def _add_partitions(
    database: duckdb.DuckDBPyConnection, loaded: Loaded, partitions: dict[str, list[str]]
) -> None:
    header = loaded.header
    starts = [0, *itertools.accumulate(part.rows for part in loaded.parts)]
    for key, values in partitions.items():
        if key not in header:
            database.execute(f"ALTER TABLE cells ADD COLUMN c{len(header)} VARCHAR")
            database.execute(
                f"""UPDATE cells SET c{len(header)} = part.word
                FROM (SELECT unnest(?) AS start, unnest(?) AS stop, unnest(?) AS word) AS part
                WHERE cells.rowid >= part.start AND cells.rowid < part.stop""",
                [starts[:-1], starts[1:], values],
            )
            header.append(key)


def _load_csv(
    database: duckdb.DuckDBPyConnection, files: list[CsvFile], names: list[str]
) -> list[Part]:
    parts: list[Part] = []
    for file, name in zip(files, names, strict=True):
        if file.header != files[0].header:
            raise InputError(
                f"{file.path} has another header than {files[0].path}. A folder is read as the "
                "parts of one table: give each the same header, or name one file."
            )
        table = "part" if parts else "cells"
        read = file.load(database, table)
        ((rows,),) = database.execute(f"SELECT count(*) FROM {table}").fetchall()
        if parts:
            database.execute("INSERT INTO cells FROM part; DROP TABLE part")
        parts.append(Part(rows, read, name))
    return parts


def _visible(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Without markers and checksums, such as _SUCCESS and .part-0.crc."""
    return [
        path
        for path in sorted(paths)
        if not any(name[0] in "._" and "=" not in name for name in path.relative_to(folder).parts)
    ]


def _is_part(file: Path) -> bool:
    """Hive and Athena give their parts no suffix, and Dask calls them 0.part."""
    suffixes = {suffix.lower() for suffix in file.suffixes}
    return bool(suffixes & _TABLE_SUFFIXES) or file.suffix in ("", ".gz", ".part")


def _require_plain(folder: Path) -> None:
    for marker, kind in _VERSIONED.items():
        if any(folder.glob(marker)):
            raise InputError(
                f"{folder} is a table in the {kind} format, whose files may hold deleted rows. "
                "Export it as plain Parquet."
            )
    if (folder / "_temporary").exists() and not (folder / "_SUCCESS").exists():
        raise InputError(f"{folder} is still being written, or its export failed. Export it again.")


def _filled(files: Iterable[Path]) -> list[Path]:
    """Spark writes an empty CSV part for a task with no rows. An empty Parquet part is damaged."""
    return [file for file in files if file.stat().st_size or file.suffix == ".parquet"]


def _matching_files(root: Path, pattern: Path) -> list[Path]:
    """A folder that matches stands for its parts."""
    found = _visible(root, matches(pattern))
    for folder in {above for one in found for above in one.parents if above.is_relative_to(root)}:
        _require_plain(folder)
    files = {file for one in found for file in (_part_files(one) if one.is_dir() else [one])}
    if not (filled := _filled(sorted(files))):
        raise InputError(f"No file with rows matches {pattern}. Check the pattern.")
    return filled


def _part_files(folder: Path) -> list[Path]:
    _require_plain(folder)
    files = [one for one in _visible(folder, folder.rglob("*")) if not one.is_dir()]
    if other := next((file for file in files if not _is_part(file)), None):
        raise InputError(
            f"{folder} holds {other.name!r}, which is no part of a table. Name one CSV or Parquet "
            "file, or a folder with nothing but one table's parts."
        )
    if not (files := _filled(files)):
        raise InputError(f"{folder} holds no CSV or Parquet files. Check the path.")
    return files


def _partitions(root: Path, files: list[Path]) -> dict[str, list[str]]:
    """The columns that folders such as `country=DE` stand for, with each file's value."""
    columns: dict[str, list[str]] = {}
    for index, file in enumerate(files):
        for folder in file.relative_to(root).parts[:-1]:
            key, equals, value = map(unquote, folder.partition("="))
            if key and equals:
                values = columns.setdefault(key, [""] * len(files))
                values[index] = "" if value == _NO_PARTITION else value
    return columns
