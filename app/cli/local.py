"""The commands that work on files on one machine."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.core.errors import InputError
from securesplit.core.storage.run_folder import RunFolder
from securesplit.terminal import plain, showing_logs

if TYPE_CHECKING:
    from securesplit.core.predictions import Prediction

_DEMO_TITLES = {None: "No defense", "securesplit": "SecureSplit", "quorum": "Quorum"}


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to keep the runs; by default under ./runs.")
    ] = None,
) -> None:
    """Let one of four partners plant a backdoor, without and with the defenses."""
    from securesplit.core.config.loader import load_job
    from securesplit.lab.local.demo import demo_job
    from securesplit.lab.local.launcher import forking_from_here

    with forking_from_here(load_job(demo_job(None))):
        _demo(out)


def _demo(out: Path | None) -> None:
    from securesplit.api import new_run_folder
    from securesplit.core.config.loader import load_job
    from securesplit.core.files import require_unused
    from securesplit.lab.local.demo import DEMO_DEFENSES, demo_job
    from securesplit.lab.local.runner import run_job
    from securesplit.summary import print_comparison

    out = out or new_run_folder("demo")
    require_unused(out)
    attack = demo_job(None)["attack"]
    echo(
        "Four partners each hold a quarter of the pixels of handwritten digits. "
        f"{attack['parties'][0]} plants a backdoor\nthat turns any digit into "
        f"a {attack['target']}. Each run is a server and four client processes."
    )
    results = {}
    for number, defense in enumerate(DEMO_DEFENSES, 1):
        title = _DEMO_TITLES[defense]
        echo(f"Run {number} of {len(DEMO_DEFENSES)}: {title}", err=True)
        with showing_logs(verbose=False):
            results[title] = run_job(load_job(demo_job(defense)), out / (defense or "none"))
    print_comparison(results)
    echo(f"The runs are in {out}.")


def split(
    table: Annotated[Path, Argument(metavar="TABLE", help="A CSV or Parquet file or folder.")],
    label: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    parties: Annotated[int, Option(metavar="N", help="How many parties to make.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the files and the job.")],
    id_column: flags.OptionalId = None,
    read: flags.Read = None,
) -> None:
    """Deal one table's columns out to several parties, to try things on one machine."""
    with showing_logs(verbose=False):
        from securesplit.core.config.read_options import ReadOptions
        from securesplit.lab.datasets.split import split_table

        job = split_table(table, id_column, label, parties, out, ReadOptions.from_flags(read or []))
    echo(f"Wrote {job} and its files. Train with: securesplit run {job} --out {out / 'run'}")


def run(
    job: flags.JobFile,
    out: flags.Out,
    settings: flags.Settings = None,
    in_process: Annotated[
        bool, Option("--in-process", help="One process and no network; the same result.")
    ] = False,
    resume: flags.Resume = False,
    baselines: Annotated[
        bool,
        Option("--baselines", help="Also: pooled, the other kind, and without each protection."),
    ] = False,
) -> None:
    """Train a job here, with the server and each party as a process of its own."""
    from securesplit.core.config.loader import load_job, parse_settings
    from securesplit.lab.local.launcher import forking_from_here

    checked = load_job(job, parse_settings(settings or []))
    with nullcontext() if in_process else forking_from_here(checked):
        from securesplit.lab.local.runner import run_job
        from securesplit.summary import print_summary

        with showing_logs(verbose=False):
            result = run_job(checked, out, in_process, resume, baselines)
    print_summary(result, out)


def score(
    folder: Annotated[Path, Argument(metavar="DIR", help="The server's folder.")],
    ledger: Annotated[
        list[Path] | None, Option(metavar="DIR", help="An attacker's folder. Repeatable.")
    ] = None,
    model: flags.Model = None,
) -> None:
    """Add an attack's figures to a finished run, from the attacker's own ledger."""
    with showing_logs(verbose=False):
        from securesplit.lab.scoring import score as scoring
        from securesplit.summary import print_summary

        result = scoring.score(folder, ledger or [], flags.model_name(model))
    print_summary(result, folder)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of `run` or of the server.")],
) -> None:
    """Make a run's report.html again."""
    with showing_logs(verbose=False):
        from securesplit.server.report.page import write_report

        verdict = write_report(folder)
    echo(plain(f"{verdict.sentence}\nThe report is {RunFolder(folder).report}."))


def predict(
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="A local run's folder.")] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="A party's new rows; 'labels' is the label holder."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME=MODULE:FUNCTION", help="What builds that side's own PyTorch model."),
    ] = None,
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="A serving server.")] = None,
    ids: Annotated[Path | None, Option(metavar="FILE", help="The ids to ask it about.")] = None,
    id_column: flags.OptionalId = None,
    columns: Annotated[
        bool, Option("--columns", help="Send the other columns of --ids as the label holder's own.")
    ] = False,
    invite: flags.Invite = None,
    identity: flags.IdentityFolder = None,
    insecure: flags.Insecure = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
) -> None:
    """Predict new rows with a local run (DIR and --data) or a server (--server and --ids)."""
    with showing_logs(verbose=False):
        from securesplit.core.predictions import write_predictions

        if out.is_dir() or (out.exists() and not overwrite):
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        if invite and ids and not (folder or data):
            from securesplit.client.joining import joined

            identity, server, _ = joined(invite, identity, insecure, "caller", server, 0)
        if folder and not (server or ids or invite):
            if id_column or columns or identity or insecure:
                flags.log.warning(
                    "--id, --columns, --identity and --insecure are for --server only."
                )
            classes, rows = _ask_folder(folder, data or [], model or [])
        elif server and ids and not (folder or data or model):
            classes, rows = _ask_server(server, ids, id_column, columns, identity, insecure)
        else:
            raise InputError(
                "Give either DIR with --data NAME=FILE, or --server or --invite with --ids FILE."
            )
        write_predictions(out, classes, rows)
    counts = Counter(row.status for row in rows).most_common()
    echo(f"Wrote {len(rows):,} rows to {out}: {', '.join(f'{n:,} {s}' for s, n in counts)}.")


def _by_name(pairs: list[str], flag: str, what: str) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not value or name in values:
            raise InputError(f"Cannot use {flag} {pair}. Give NAME={what}, once for each party.")
        values[name] = value
    return values


def _ask_folder(
    folder: Path, data: list[str], models: list[str]
) -> tuple[tuple[str, ...], list["Prediction"]]:
    from securesplit.client.horizontal.inference import holds_whole_model, predict_own

    files = {name: Path(one).expanduser() for name, one in _by_name(data, "--data", "FILE").items()}
    # A client's own whole model needs no lab, which the honest images lack.
    if holds_whole_model(folder):
        return predict_own(folder, files)
    from securesplit.lab.local.predict import predict_locally

    named = _by_name(models, "--model", "MODULE:FUNCTION")
    return predict_locally(folder, files, {side: flags.model_name(named[side]) for side in named})


def _ask_server(
    server: str,
    path: Path,
    named: str | None,
    with_columns: bool,
    identity: Path | None,
    insecure: bool,
) -> tuple[tuple[str, ...], list["Prediction"]]:
    from securesplit.client.prediction_client import Client
    from securesplit.core.tables.id_lists import read_ids
    from securesplit.core.tables.table import read_table

    columns: dict[str, list[object]] = {}
    if with_columns:
        table = read_table(path, named or "id")
        for name in table.columns:
            words, codes = table.words(name)
            fractions = name in table.numeric and any("." in word for word in words)
            cells = [float(word or "nan") if fractions else word for word in words]
            columns[name] = [cells[code] for code in codes]
    with Client(server, identity=identity, insecure=insecure) as client:
        rows = client.predict(table.ids if with_columns else read_ids(path, named), columns=columns)
        return client.classes, rows
