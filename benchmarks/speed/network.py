"""Training over gRPC with mutual TLS, against one ordinary process, Flower and the floors."""

import contextlib
import json
import math
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import ordinary
import torch
from bench import MNIST_TRAIN_ROWS, PLAIN, TURNS, Bench, epoch_seconds, ratio, spread

from securesplit.core.config.job import Job
from securesplit.core.inputs.features import PixelFeatures
from securesplit.lab.local.launcher import share_cores, with_threads
from securesplit.server.vertical.labels import read_labels

EPOCHS = {5000: 6, 128: 3}
_WAIT_SECONDS = 600


def against_one_process_and_flower(bench: Bench) -> None:
    data, file = _tensors(bench.job("mnist", {})), bench.folder() / "mnist.pt"
    torch.save(data, file)
    for size, epochs in EPOCHS.items():
        job = bench.job("mnist", {"train.epochs": epochs, "train.batch_size": size} | PLAIN)
        ours, plain, theirs = [], [], []
        for _ in range(TURNS):
            plain += ordinary.one_process(data, epochs, size)
            ours += epoch_seconds(bench.deploy(job))
            theirs += _on_flower(bench.flower, file, epochs, size) if bench.flower else []
        a_step = 1000 / math.ceil(MNIST_TRAIN_ROWS / size)
        print(f"batch {size}: SecureSplit {spread(ours, ' ms a step', a_step)}")
        print(f"  one process {spread(plain, ' ms', a_step)}; ours takes {ratio(ours, plain)}")
        if theirs:
            print(f"  Flower {spread(theirs, ' ms', a_step)}; it takes {ratio(theirs, ours)} ours")
        print(f"  floor: matrix products {spread(ordinary.matrix_products(size, 9), ' ms', 1000)}")
        wire = _raw_tcp(4 * size * ordinary.WIDTH * ordinary.PARTIES)
        print(f"  floor: raw TCP {spread(wire, ' ms', 1000)}", flush=True)


def _tensors(job: Job) -> dict[str, torch.Tensor]:
    assert job.labels
    data = {"labels": torch.from_numpy(read_labels(job.labels).targets)}
    for name, party in job.parties.items():
        pixels = PixelFeatures(party.path)
        data[name] = torch.from_numpy(pixels.encode(pixels.fit(range(MNIST_TRAIN_ROWS))))
    return data | {"rows": torch.tensor([MNIST_TRAIN_ROWS, 60_000 - MNIST_TRAIN_ROWS])}


def _on_flower(python: Path, file: Path, epochs: int, size: int) -> list[float]:
    """With the threads that `securesplit run` gives each process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    script = Path(__file__).with_name("on_flower.py")
    servers, parties = share_cores(os.cpu_count() or 1, ordinary.PARTIES)
    with contextlib.ExitStack() as cleanup:

        def start(role: str, threads: int) -> subprocess.Popen[bytes]:
            quiet = {"FLWR_TELEMETRY_ENABLED": "0", "no_grpc_proxy": host, "GRPC_VERBOSITY": "NONE"}
            process = subprocess.Popen(
                [python, script, role, f"{host}:{port}", file, str(epochs), str(size)],
                env=with_threads(threads) | quiet,
                stdout=subprocess.PIPE,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        server = start("server", servers)
        # Its clients do not dial twice.
        while server.poll() is None and not _listens(host, port):
            time.sleep(0.1)
        for party in range(ordinary.PARTIES):
            start(f"p{party}", parties)
        return json.loads(server.communicate(timeout=_WAIT_SECONDS)[0])


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((host, port))


def _raw_tcp(size: int, repeats: int = 20) -> list[float]:
    """A step's bytes, there and back on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]

    def echo() -> None:
        buffer = bytearray(size)
        while far.recv_into(buffer, size, socket.MSG_WAITALL):
            far.sendall(buffer)
        far.close()

    threading.Thread(target=echo, daemon=True).start()
    buffer, seconds = bytearray(size), []
    with near:
        for _ in range(repeats + 3):
            began = time.perf_counter()
            near.sendall(buffer)
            near.recv_into(buffer, size, socket.MSG_WAITALL)
            seconds.append(time.perf_counter() - began)
    return seconds[3:]
