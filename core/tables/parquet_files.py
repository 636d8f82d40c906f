"""Loading Parquet files, with a column for each field of a struct and each place of a list."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb

from securesplit.core import limits
from securesplit.core.tables.cell_store import literal

is_number_type = re.compile(r"U?[A-Z]*INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]*\)").fullmatch
_NESTED = ("struct", "list", "array", "map", "union")
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def load_parquet(
    database: duckdb.DuckDBPyConnection, paths: Sequence[Path]
) -> tuple[list[tuple[str, str]], dict[str, str], list[int]]:
    """Create the table `cells`, with columns c0, c1, ...

    Returns what `flatten` does, and each file's number of rows.
    """
    # Absolute and escaped, so that DuckDB cannot take a name for a URL or a pattern.
    files = [glob.escape(str(path.absolute())) for path in paths]
    source = "read_parquet($files, union_by_name=true, hive_partitioning=false)"
    described = database.execute(f"FROM {source} LIMIT 0", {"files": files}).description
    names = [name.strip() for name, *_ in described]
    aliases = ", ".join(f"c{index}" for index in range(len(names)))
    database.execute(f"CREATE TABLE cells AS FROM {source} AS file({aliases})", {"files": files})
    sql = "SELECT num_rows FROM parquet_file_metadata(?)"
    counts = [database.execute(sql, [file]).fetchall()[0][0] for file in files]
    return *flatten(database, names), counts


def flatten(
    database: duckdb.DuckDBPyConnection, names: list[str]
) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """Add the parts of nested columns to `cells`, whose columns have these names.

    Returns each column's name and type, and for each nested column why it is left out, or "" if
    its parts stand for it.
    """
    nested, parts = {}, []
    for index, (name, kind) in enumerate(zip(names, database.table("cells").types, strict=True)):
        if kind.id not in _NESTED:
            continue
        nested[name] = ""
        for part, sql, part_kind in _flattened(database, name, f"c{index}", kind):
            if sql:
                parts.append((part, sql))
            else:
                nested[part] = (
                    f"has the type {str(part_kind)[:60]}, which is not a struct or a list of "
                    "numbers of one length, and is left out. Flatten it into columns to use it"
                )
    if parts:
        added = ", ".join(f"{sql} AS c{n}" for n, (_, sql) in enumerate(parts, len(names)))
        database.execute(f"CREATE OR REPLACE TABLE cells AS SELECT *, {added} FROM cells")
    names = [*names, *(name for name, _ in parts)]
    return list(zip(names, map(str, database.table("cells").types), strict=True)), nested


def _flattened(
    database: duckdb.DuckDBPyConnection, name: str, sql: str, kind: Any
) -> Iterator[tuple[str, str | None, Any]]:
    """The name, SQL and type of each plain part. The SQL is None for what has no fixed parts."""
    if kind.id == "struct":
        fields = {
            field: (f"struct_extract({sql}, {literal(field)})", inner)
            for field, inner in kind.children
        }
        if list(fields) == _SPARK_VECTOR:
            # A sparse vector lists only the places that are not zero.
            _, size, places, values = (field for field, _ in fields.values())
            dense = f"""CASE WHEN {places} IS NULL THEN {values} ELSE list_transform(
                range(least({size}, {limits.COLUMNS + 1})),
                lambda place: coalesce({values}[list_position({places}, place)], 0)) END"""
            yield from _flattened(database, name, f"({dense})", fields["values"][1])
            return
        for field, (inner_sql, inner) in fields.items():
            yield from _flattened(database, f"{name}.{field}", inner_sql, inner)
    elif kind.id in ("list", "array") and is_number_type(str(inner := kind.children[0][1])):
        query = f"SELECT DISTINCT len({sql}) AS n FROM cells WHERE n > 0 LIMIT 2"
        lengths = [length for (length,) in database.execute(query).fetchall()]
        if len(lengths) == 1 and lengths[0] <= limits.COLUMNS:
            yield from ((f"{name}[{n}]", f"{sql}[{n + 1}]", inner) for n in range(lengths[0]))
        else:
            yield name, None, kind
    else:
        yield name, None if kind.id in _NESTED else sql, kind
