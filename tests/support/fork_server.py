"""Real `securesplit` processes that start quickly. Imports are most of a small run's time, so each
process is forked from a server that has done them.

After `install()`, `subprocess` starts `python -m securesplit...` this way. The process is the
caller's own child, with its own streams, environment, folder and command line, so signals, exit
codes and process lists behave as usual. With SECURESPLIT_TEST_COLD set, or off Linux, nothing is
forked.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

# Modules of `securesplit`, by today's names and a release's. Those that do not exist are skipped.
# The operator's attack brings scikit-learn, which a client's audit would otherwise import anew.
_PRELOADED = """
    cli api summary attacks fed.aggregation server.main server.run client.main client.run
    client.horizontal.party client.prediction_client core.inputs.checking
    defenses.quorum.defense defenses.label_protection lab.local.runner
    client.vertical.network client.vertical.exposure attacks.operator.recovery
""".split()  # noqa: SIM905
# Read as Python or a library loads, so each set of values needs a server of its own.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "OMP_NUM", "OPENBLAS_NUM", "CUDA_")
_LAUNCHERS = {"run", "demo", "chaos"}
_SET_CHILD_SUBREAPER = 36
_MESSAGE_BYTES = 200_000
_COMMAND_LINE_BYTES = 8000
_SECONDS = 200

_execute = subprocess.Popen._execute_child
_signature = inspect.signature(_execute)
_servers, _lock = {}, threading.Lock()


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
    folder = str(Path(call["cwd"] or ".").resolve(strict=True))
    request = json.dumps([words, environment, folder, call["start_new_session"]]).encode()
    streams = [call[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    streams = [number if stream == -1 else stream for number, stream in enumerate(streams)]
    with _lock:
        server = _server_for(environment)
        # The server forks twice and the middle process ends, which hands the new one to us.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(server, [request], streams)
            popen.pid = max(int(server.recv(20)) for _ in ("server", "child"))
        finally:
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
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


def _socket_pair():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(_SECONDS)
    return ours, theirs


def _server_for(environment):
    if (settings := _settings(environment)) not in _servers:
        ours, theirs = _socket_pair()
        with theirs:
            process = subprocess.Popen(
                # The last argument is room for the command lines of its children.
                [sys.executable, "-P", __file__, " " * _COMMAND_LINE_BYTES],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=environment | dict(settings),
                cwd="/",
            )
        atexit.register(lambda: (ours.close(), process.wait(_SECONDS)))
        _servers[settings] = ours
    return _servers[settings]


def _serve(channel):
    """Returns only in a new process, with its command line. Ends when the caller does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        request, streams, *_ = socket.recv_fds(channel, _MESSAGE_BYTES, 3)
        if not request:
            os._exit(0)
        if middle := os.fork():
            for stream in streams:
                os.close(stream)
            os.waitpid(middle, 0)
            channel.send(b"0")
            continue
        if os.fork():
            os._exit(0)
        words, environment, folder, new_session = json.loads(request)
        if _LAUNCHERS.intersection(words) and "--in-process" not in words:
            # A launcher can adopt only its own descendants, so it gets a server of its own.
            ours, theirs = _socket_pair()
            if not os.fork():
                for stream in streams:
                    os.close(stream)
                ours.close()
                channel.close()
                return _serve(theirs)
            theirs.close()
            _servers[_settings(environment)] = ours
        _become(words, environment, folder, new_session, streams)
        with channel:
            channel.send(str(os.getpid()).encode())
        return words


def _become(words, environment, folder, new_session, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    sys.path[:0] = [folder] * ("-P" not in words[:2]) + _python_path(environment)
    if new_session:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    # Tests look for leftover processes by their command lines: fields 48 and 49 in proc(5).
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    line = b"\0".join(map(os.fsencode, words))[: end - start - 1].ljust(end - start, b"\0")
    ctypes.memmove(start, line, len(line))


def _main():
    status = []
    # Runs after every other exit handler, and spares the taking apart of torch.
    atexit.register(lambda: status and (sys.stdout.flush(), os._exit(*status)))
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    gc.disable()
    for name in _PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"securesplit.{name}")
    gc.freeze()
    gc.enable()
    install()
    words = _serve(channel)
    sys.argv = words[words.index("-m") + 1 :]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        if isinstance(ended.code, int):
            status.append(ended.code)
        raise


if __name__ == "__main__":
    _main()
