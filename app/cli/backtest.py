"""The `backtest` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.terminal import plain, showing_logs


def backtest(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of `run` or of the server.")],
    outcomes: Annotated[Path, Option(metavar="FILE", help="A table of ids and what came of them.")],
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file. A page goes beside it.")],
    column: Annotated[str, Option(metavar="COL", help="The column of outcomes.")],
    id_column: flags.IdColumn = "id",
    decisions: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="What `predict` wrote, in place of the log. Repeatable."),
    ] = None,
    read: flags.Read = None,
    model: flags.Model = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out and its page.")] = False,
) -> None:
    """Compare past decisions with their outcomes, and name the partners whose scores fail."""
    page = flags.require_free_page(out, [outcomes, *(decisions or ())], overwrite)
    with showing_logs(verbose=False):
        from securesplit.core.config.read_options import ReadOptions
        from securesplit.core.files import write_json
        from securesplit.server.backtest.findings import findings
        from securesplit.server.backtest.page import verdict, write_page

        options = ReadOptions.from_flags(read or [])
        result = findings(
            folder, decisions or [], outcomes, id_column, column, options, flags.model_name(model)
        )
        write_json(out, result)
        write_page(page, result)
    blamed = [f"{one['party']}: {one['evidence']}" for one in result["blamed"]]
    lines = [verdict(result)[1], *blamed, *result["warnings"], f"Wrote {out} and {page}."]
    echo(plain("\n".join(lines)))
