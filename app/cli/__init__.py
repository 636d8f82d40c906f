"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import ctypes
import gc
import os

import typer

from securesplit.cli import local
from securesplit.cli.backtest import backtest
from securesplit.cli.certs import certs
from securesplit.cli.chaos import chaos
from securesplit.cli.check import check
from securesplit.cli.export import export
from securesplit.cli.flags import explained
from securesplit.cli.forget import forget
from securesplit.cli.invite import invite
from securesplit.cli.models import models
from securesplit.cli.party.commands import attacker, client, fed_server
from securesplit.cli.party.exposure import exposure
from securesplit.cli.refit import refit
from securesplit.cli.server import server
from securesplit.cli.sweep import sweep
from securesplit.cli.tokens import token

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

app = typer.Typer(
    help="Split learning between organisations that don't trust each other.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    local.demo,
    check,
    local.split,
    local.run,
    local.predict,
    export,
    backtest,
    refit,
    forget,
    invite,
    server,
    client,
    exposure,
    fed_server,
    attacker,
    local.score,
    local.report,
    sweep,
    chaos,
):
    # Within the command, or Typer would take Ctrl-C for its own.
    app.command()(explained()(command))
app.add_typer(certs, name="certs")
app.add_typer(token, name="token")
app.add_typer(models, name="models")


def _keep_freed_memory() -> None:
    """glibc would hand a step's tensors back to the system, and fault them in again at the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 128 * 2**20)


def _skip_destructors() -> None:
    """Once Python has ended, PyTorch's C++ would spend a fifth of a second taking itself apart."""
    if on_exit := getattr(libc := ctypes.CDLL(None), "on_exit", None):
        on_exit(libc._exit, None)


def main() -> None:
    """Exit with 0 when done, 2 for bad input and 1 for a run that failed."""
    # gRPC would print a line of its own for every failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Importing torch makes a million objects, and searching them for cycles, at start and at
    # exit, takes a third of a short process's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    atexit.register(_skip_destructors)
    _keep_freed_memory()
    with explained():
        app(prog_name="securesplit")
