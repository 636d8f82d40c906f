"""The command that breaks a deployment on purpose."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.cli.party.options import ModeName
from securesplit.core.errors import InputError, RunError
from securesplit.terminal import plain, showing_logs


def chaos(
    scenario: Annotated[
        Path | None, Argument(metavar="[SCENARIO]", help="A file of faults; one is built in.")
    ] = None,
    scores: Annotated[
        bool, Option("--scores", help="Run the built-in scenario for a score model.")
    ] = False,
    mode: Annotated[ModeName | None, Option(help="Run the built-in scenario for a mode.")] = None,
    compose: Annotated[
        Path | None,
        Option(metavar="FILE", help="Start this docker-compose.yml instead of local processes."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to keep the run; by default under ./runs.")
    ] = None,
    settings: flags.Settings = None,
) -> None:
    """Kill, freeze and attack your own training and serving, and check that they recover."""
    with showing_logs(verbose=True):
        from securesplit.api import new_run_folder
        from securesplit.core.config.loader import parse_settings
        from securesplit.lab.chaos.run import run_chaos
        from securesplit.lab.chaos.scenario import BUILT_IN, SCORES, Scenario

        if sum(map(bool, (scenario, scores, mode))) > 1:
            raise InputError(
                "--scores and --mode each stand for a built-in scenario. Give one, or a file."
            )
        built_in = SCORES if scores else BUILT_IN[mode or "vertical"]
        checked = Scenario.load(scenario or built_in, parse_settings(settings or []))
        out = out or new_run_folder("chaos")
        verdicts = run_chaos(checked, out, compose)
    width = max(len(verdict.subject) for verdict in verdicts)
    for verdict in verdicts:
        word = "pass" if verdict.passed else "FAIL"
        echo(plain(f"{word}  {verdict.subject:<{width}}  {verdict.evidence}").plain)
    if failed := sum(not verdict.passed for verdict in verdicts):
        raise RunError(f"{failed} of {len(verdicts)} checks failed. The logs are in {out}.")
    echo(f"All {len(verdicts)} checks passed. The run is in {out}.")
