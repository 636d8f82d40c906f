"""The command that writes a whole model in a standard form."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from securesplit.core.errors import InputError
from securesplit.core.extras import optional
from securesplit.terminal import plain, showing_logs


def export(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A client's folder, or that of a local run.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
) -> None:
    """Write a splitfed or U-shaped model as ONNX, with its preprocessing and classes."""
    if out.is_dir() or (out.exists() and not overwrite):
        raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
    optional("onnxscript", "onnx", "Exporting")
    with showing_logs(verbose=False):
        from securesplit.client.horizontal.export import export
        from securesplit.client.horizontal.inference import any_whole_model
        from securesplit.core.tables.table import listing

        inputs = export(any_whole_model(folder), out)
    echo(plain(f"Wrote {out}, which takes {listing(inputs)}.").plain)
