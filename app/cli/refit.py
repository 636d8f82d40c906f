"""The `refit` command."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from securesplit.cli import flags
from securesplit.core.errors import InputError
from securesplit.terminal import showing_logs


def refit(
    folder: Annotated[Path, Argument(metavar="DIR", help="A finished score model's run.")],
    out: flags.Out,
    without: Annotated[
        list[str] | None, Option(metavar="NAME", help="A party to drop. Repeatable.")
    ] = None,
    job: Annotated[
        Path | None, Option(metavar="FILE", help="A job with further parties, to train here.")
    ] = None,
    settings: flags.Settings = None,
) -> None:
    """Fit a score model's top again with other parties or decisions. No party trains twice."""
    with showing_logs(verbose=False):
        from securesplit.core.config.loader import load_job, parse_settings
        from securesplit.core.files import claimed, require_unused
        from securesplit.core.options import suggest
        from securesplit.core.storage.run_folder import RunFolder
        from securesplit.server.coordinator import Coordinator
        from securesplit.server.stopping import StopRequest
        from securesplit.server.training.result import read_result
        from securesplit.server.vertical.earlier import EarlierRun
        from securesplit.summary import print_summary

        require_unused(out)
        earlier, changes = EarlierRun(folder), parse_settings(settings or [])
        # The earlier model's way of deciding gives way to any that is set now.
        if any(
            key.startswith(("decision.threshold", "decision.rate", "decision.costs"))
            for key in changes
        ):
            changes = (
                dict.fromkeys(("decision.threshold", "decision.rate", "decision.costs")) | changes
            )
        stored = earlier.job.model_dump(mode="json") | {"model": {"kind": "scores"}}
        # The folder may be someone else's, so it chooses neither a host nor a password to send it.
        stored["labels"] |= {"password_env": None, "password_file": None}
        checked = load_job(job or stored, changes)
        assert checked.labels
        if checked.labels.may_dial and not (job or {"labels.database", "labels.path"} & {*changes}):
            raise InputError(
                f"The run took its labels from {checked.labels}, which is not read unless "
                "you name it. Give the job with --job."
            )
        for name in without or ():
            if name not in checked.parties:
                raise InputError(f"There is no party '{name}'. {suggest(name, checked.parties)}")
        names = [
            name
            for name in (checked.parties if job else earlier.parties)
            if name not in (without or ())
        ]
        if not names:
            raise InputError("No party would be left. Keep at least one.")
        checked = checked.model_copy(
            update={"parties": {name: checked.parties[name] for name in names}}
        )
        if set(names) - set(earlier.parties):
            from securesplit.lab.local.in_process import train_in_process
            from securesplit.lab.local.runner import check_files

            check_files(checked, skipped=earlier.parties)
            train_in_process(checked, out, {}, earlier=earlier)
        else:
            coordinator = Coordinator(checked, out, None, StopRequest(), earlier)
            with claimed(out):
                coordinator.run()
        # A local run holds its parties' models too, which `predict` needs.
        for name in set(names) & set(earlier.parties):
            if (model := RunFolder(folder).parties / name).is_dir():
                ignored = shutil.ignore_patterns("checkpoints")
                shutil.copytree(model, RunFolder(out).parties / name, ignore=ignored)
    print_summary(read_result(out), out)
