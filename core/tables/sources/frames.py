"""The rows of a pandas, Polars or Arrow frame."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import duckdb

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.files import write_atomically
from securesplit.core.frames import Frame, arrow
from securesplit.core.tables.cell_store import bound_memory
from securesplit.core.tables.parquet_files import flatten
from securesplit.core.tables.sources.base import CheckHeader, Loaded, Part, Source

C = TypeVar("C", bound=TableConfig)

FRAME_SUFFIX = ".securesplit-frame"


class FrameRows(Source):
    def __init__(self, frame: Frame) -> None:
        self.name, self._frame = frame.name, frame

    def load(
        self,
        database: duckdb.DuckDBPyConnection,
        options: ReadOptions,
        is_id: Callable[[str], bool],
        check_header: CheckHeader,
    ) -> Loaded:
        table = self._frame.table
        names = [name.strip() for name in table.column_names]
        database.register("frame", table.rename_columns([f"c{n}" for n in range(len(names))]))
        database.execute("CREATE TABLE cells AS FROM frame")
        database.unregister("frame")
        columns, nested = flatten(database, names)
        check_header(header := [name for name, _ in columns], None)
        bound_memory(database, table.nbytes, len(header))
        return Loaded(header, [Part(len(table))], dict(columns), nested)


def portable(config: C, folder: Path) -> C:
    """For another process, to which a frame goes as a private file in `folder`."""
    if not (frame := config.data):
        return config
    pa, path = arrow(), folder / f"{frame.name}{FRAME_SUFFIX}"
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), frame.table.schema) as writer:
        writer.write_table(frame.table)
    write_atomically(path, [sink.getvalue()])
    return config.at(path)


def stored_frame(path: Path) -> Frame:
    pa = arrow()
    try:
        return Frame.of(pa.ipc.open_stream(pa.memory_map(str(path))).read_all(), path.stem)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Could not read {path} ({error}). Check the path.") from error
