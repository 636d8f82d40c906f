"""Opening a file as text, unpacked if need be, or saying what else it is."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from securesplit.core.config.read_options import option
from securesplit.core.errors import InputError

_WORKBOOK = "an Excel workbook or another spreadsheet. Save the sheet as CSV in UTF-8"
_EXPORT = "file. Export the table as CSV or Parquet"
# By how their content begins.
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": _WORKBOOK,
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS {_EXPORT}",
    rb"\$FL[23]@": f"an SPSS {_EXPORT}",
    rb"<stata_dta>": f"a Stata {_EXPORT}",
    rb"RD[AX]\d\n|X\n\0\0\0": f"an R data {_EXPORT}",
    rb"ARROW1\0": f"an Arrow or Feather {_EXPORT}",
    rb"ORC[\0-\x08\n\x11]": f"an ORC {_EXPORT}",
    rb"Obj\x01": f"an Avro {_EXPORT}",
    rb"SQLite format 3": "an SQLite file. Name it under 'database', with a 'query'",
    rb"\x80[\x04\x05]\x95": f"a Python pickle {_EXPORT}",
    rb'\[?\s*\{\s*"': f"a JSON {_EXPORT}",
    rb"PAR1\x15|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[ \0]": "packed. Unpack it",
}


@contextmanager
def open_text(path: Path, encoding: str, skip: int) -> Iterator[TextIO]:
    packing = ""
    try:
        with ExitStack() as stack:
            data: Any = stack.enter_context(path.open("rb"))
            start = data.peek()
            if start.startswith(b"\x1f\x8b"):
                packing, data = "gzip", gzip.GzipFile(fileobj=data)
            elif start.startswith(b"\xfd7zXZ"):
                packing, data = "xz", lzma.LZMAFile(data)  # noqa: SIM115
            elif re.match(rb"BZh\d1AY", start):
                packing, data = "bzip2", bz2.BZ2File(data)
            elif start.startswith(b"PK\x03\x04"):
                packing = "zip"
                data = _only_member(path, stack.enter_context(zipfile.ZipFile(data)))
            for magic, what in _OTHER_FORMATS.items():
                if re.match(magic, data.peek(512)):
                    raise InputError(f"{path} is {what}.")
            codec = "utf-8-sig" if encoding == "utf-8" else encoding
            file = stack.enter_context(io.TextIOWrapper(data, codec))
            for _ in range(skip):
                file.readline()
            yield file
    except UnicodeError as error:
        raise not_text(path, encoding) from error
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{path} is a damaged {packing} file ({error}). Copy it again.") from error


def not_text(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is neither Parquet nor {encoding} text. Save it as CSV in UTF-8, or set "
        f"{option('encoding', 'NAME')} (Excel on Windows writes cp1252 or utf-16)."
    )


def _only_member(path: Path, archive: zipfile.ZipFile) -> Any:
    names = archive.namelist()
    if {"[Content_Types].xml", "content.xml", "Index/Document.iwa"} & set(names):
        raise InputError(f"{path} is {_WORKBOOK}.")
    files = [name for name in names if not re.search(r"(^|/)(\.|__MACOSX|_SUCCESS|$)", name)]
    tables = [name for name in files if name.lower().endswith((".csv", ".tsv"))] or files
    if len(tables) != 1:
        raise InputError(f"{path} is a zip of {len(tables)} files. Unpack it, and name the table.")
    try:
        return archive.open(tables[0])
    except RuntimeError as error:
        raise InputError(f"{path} is a zip with a password or a rare method. Unpack it.") from error
