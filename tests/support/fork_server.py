"""Has `subprocess` fork each `python -m securesplit...` from a server that has done the imports.

It is the server that `securesplit run` uses (lab/local/fork_server.py), so signals, exit codes and
process lists behave as usual. With SECURESPLIT_TEST_COLD set, or off Linux, nothing is forked.
"""

import atexit
import importlib.util
import inspect
import os
import subprocess
import sys
import threading
from pathlib import Path

if __name__ == "__main__":
    # By its path, since `securesplit` may stand for a release here.
    _path = Path(__file__).parents[2] / "lab" / "local" / "fork_server.py"
    _spec = importlib.util.spec_from_file_location("forking", _path)
    _spec.loader.exec_module(forking := importlib.util.module_from_spec(_spec))
else:
    from securesplit.lab.local import fork_server as forking

# Modules of `securesplit`, by today's names and a release's. Those that do not exist are skipped.
# The operator's attack brings scikit-learn, which a client's audit would otherwise import anew.
_PRELOADED = """
    cli api summary attacks fed.aggregation server.main server.run client.main client.run
    client.horizontal.party client.prediction_client core.inputs.checking
    defenses.quorum.defense defenses.quorum.scores.defense defenses.label_protection
    lab.local.runner client.vertical.network client.vertical.exposure attacks.operator.recovery
    core.scores.library:lightgbm
""".split()  # noqa: SIM905
# Read as Python or a library loads, so each set of values needs a server of its own.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "OMP_NUM", "OPENBLAS_NUM", "CUDA_")
# Room on a server's command line for those of its children.
_PADDING = " " * 8000

_execute = subprocess.Popen._execute_child
_signature = inspect.signature(_execute)
_servers, _lock = {}, threading.RLock()


def install():
    if sys.platform == "linux":
        subprocess.Popen._execute_child = _execute_or_fork


def _execute_or_fork(popen, *arguments):
    call = _signature.bind(popen, *arguments).arguments
    environment = os.environ if call["env"] is None else call["env"]
    environment = {name: os.fspath(value) for name, value in environment.items()}
    words = [*map(os.fsdecode, call["args"])] if isinstance(call["args"], list | tuple) else []
    module = [word for word in words[:4] if word != "-P"][:3]
    if (
        not " ".join(module).startswith(f"{sys.executable} -m securesplit")
        or environment.get("SECURESPLIT_TEST_COLD")
        or any(call[name] for name in ("preexec_fn", "pass_fds", "shell"))
        or call["process_group"] != -1
    ):
        return _execute(popen, *arguments)
    folder = Path(call["cwd"] or ".").resolve(strict=True)
    streams = [call[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    streams = [number if stream == -1 else stream for number, stream in enumerate(streams)]
    server = _server_for(environment)
    popen.pid = server.start(words, environment, streams, folder, call["start_new_session"])
    popen._child_created = True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    return popen._close_pipe_fds(*(call[name] for name in pipes))


def _python_path(environment):
    return [folder for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _settings(environment):
    """What a server must have been started with. Of the path, only a SecureSplit on it counts."""
    settings = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    ours = [one for one in _python_path(environment) if Path(one, "securesplit").is_dir()]
    return frozenset((settings | {"PYTHONPATH": os.pathsep.join(ours)}).items())


def _server_for(environment):
    with _lock:
        if (settings := _settings(environment)) not in _servers:
            modules = [f"securesplit.{name}" for name in _PRELOADED]
            command = [sys.executable, "-P", __file__, *modules, _PADDING]
            _servers[settings] = forking.ForkServer.spawn(command, environment | dict(settings))
            atexit.register(_servers[settings].close)
        return _servers[settings]


def _run(words):
    sys.path[:0] = [str(Path.cwd())] * ("-P" not in words[:2]) + _python_path(os.environ)
    # These start `python -m securesplit` themselves, and can adopt only their own descendants.
    is_release = "securesplit.lab.local" not in sys.modules
    if "chaos" in words or (is_release and "run" in words and "--in-process" not in words):
        _servers[_settings(os.environ)] = forking.ForkServer.fork()
    forking.run_module(words)


if __name__ == "__main__":
    install()
    forking.main(_run)
