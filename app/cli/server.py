"""The `server` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from securesplit.cli import flags
from securesplit.cli.flags import LogFormat, explained
from securesplit.core.errors import InputError
from securesplit.core.reloading import ReloadRequest
from securesplit.terminal import showing_logs

if TYPE_CHECKING:
    pass


def server(
    job: flags.JobFile,
    out: flags.Out,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where parties connect.")] = "",
    beside: Annotated[
        Path | None,
        Option(metavar="DIR", help="Train through the port of the server that serves from DIR."),
    ] = None,
    identity: flags.IdentityFolder = None,
    insecure: flags.Insecure = False,
    resume: flags.Resume = False,
    serve: flags.Serve = False,
    refit: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep this score model's parties; only new ones join."),
    ] = None,
    keep_parties: Annotated[
        bool, Option("--keep-parties", help="When stopped, have the parties wait for a restart.")
    ] = False,
    settings: flags.Settings = None,
    http: Annotated[
        str | None, Option(metavar="HOST:PORT", help="With --serve: answer HTTP and JSON here too.")
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Offer Prometheus metrics here.")
    ] = None,
    seed: flags.Seed = None,
    log_format: flags.Logs = LogFormat.text,
) -> None:
    """Hold the labels: train with the job's parties, or serve predictions."""
    (reload := ReloadRequest()).listen()
    with explained(log_format), showing_logs(True, log_format == LogFormat.json):
        if serve:
            flags.one_thread()
        from securesplit.core.config.loader import load_job, parse_settings
        from securesplit.proto.channel import require_free
        from securesplit.proto.dialing import load_identity

        checked = load_job(job, parse_settings(settings or []))
        if bool(listen) == bool(beside) or (beside and (serve or identity or insecure)):
            raise InputError(
                "Give --listen HOST:PORT. Or, to train through a serving server's port and under "
                "its identity, give --beside DIR without --serve, --identity and --insecure."
            )
        credentials = load_identity(identity, insecure, "server") if listen else None
        if listen:
            require_free(listen)
        transports = []
        if http:
            if not serve:
                raise InputError("--http offers predictions. Add --serve, or leave it out.")
            require_free(http, "--http")
            from securesplit.server.gateway.listener import HttpServer

            transports.append(HttpServer(http, credentials).listening)

        from securesplit.server import main
        from securesplit.server.metrics import expose_metrics
        from securesplit.server.rpc.grpc_server import GrpcServer
        from securesplit.summary import print_summary

        if metrics:
            expose_metrics(metrics)
        if serve:
            main.serve(checked, out, GrpcServer(listen, credentials), reload, transports)
            return
        port = main.beside(beside) if beside else nullcontext(GrpcServer(listen, credentials))
        with port as listener:
            result = main.train(checked, out, listener, resume, seed, keep_parties, refit)
    print_summary(result, out)
