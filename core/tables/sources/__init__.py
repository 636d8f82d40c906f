"""Where a table's rows come from: files, a database or a data frame."""

from securesplit.core.config.loader import load_party
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.tables.sources.base import Source
from securesplit.core.tables.sources.files import Files
from securesplit.core.tables.sources.frames import FRAME_SUFFIX, FrameRows, stored_frame
from securesplit.core.tables.sources.queries import Query


def source_of(config: TableConfig) -> Source:
    if config.keys_file:
        # So every command that takes a table's file takes a party's keys too.
        config = load_party(config.keys_file, {})
    if config.database:
        return Query(config)
    if isinstance(config.data, Source):
        return config.data
    if config.data:
        return FrameRows(config.data)
    if config.path is None:
        raise InputError("A table has no rows to read. Set its 'path', or 'database' and 'query'.")
    if config.path.suffix == FRAME_SUFFIX:
        return FrameRows(stored_frame(config.path))
    return Files(config.path)
