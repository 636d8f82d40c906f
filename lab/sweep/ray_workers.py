"""Workers as actors on a Ray cluster. Every node needs SecureSplit, and the data at one path."""

import logging
import os
import socket
from typing import Any

from securesplit.core.errors import InputError
from securesplit.core.extras import optional
from securesplit.lab.sweep.work import Worker, WorkItem, WorkResult

_DIAL_SECONDS = 10


class RayWorkers:
    def __init__(self, address: str, count: int | None, threads: int) -> None:
        _require_listener(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray = optional("ray", "ray", "--ray")
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot join Ray at {address} ({error}). Check --ray.") from error
        self._ray: Any = ray
        nodes = [node["Resources"].get("CPU", 0) for node in self._ray.nodes() if node["Alive"]]
        if not (room := sum(int(cores // threads) for cores in nodes)):
            ray.shutdown()
            raise InputError(f"No node at {address} has {threads} cores. Lower --threads.")
        self.count = min(count or room, room)
        self._threads = threads
        self._actors: dict[int, Any] = {}
        self._busy: dict[int, Any] = {}

    def give(self, slot: int, task: WorkItem) -> None:
        if slot not in self._actors:
            actor = self._ray.remote(num_cpus=self._threads, scheduling_strategy="SPREAD")(Worker)
            self._actors[slot] = actor.remote(self._threads)
        self._busy[slot] = self._actors[slot].perform.remote(task)

    def collect(self, seconds: float) -> dict[int, WorkResult]:
        ready, _ = self._ray.wait(list(self._busy.values()), timeout=seconds)
        outcomes = {}
        for slot in [slot for slot, promise in self._busy.items() if promise in ready]:
            try:
                outcomes[slot] = self._ray.get(self._busy.pop(slot), timeout=seconds + 600)
            except self._ray.exceptions.RayError as error:
                self.end(slot)
                outcomes[slot] = WorkResult(error=f"Its Ray worker failed: {error}")
        return outcomes

    def end(self, slot: int) -> None:
        self._busy.pop(slot, None)
        if actor := self._actors.pop(slot, None):
            self._ray.kill(actor)

    def close(self) -> None:
        self._ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host, int(port)), _DIAL_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Give --ray its head's HOST:PORT."
        ) from error
