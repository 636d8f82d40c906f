"""The same split model on Flower's two-way gRPC stream, which does not poll as a SuperLink does.

It is given every advantage: no TLS, raw bytes, no logging, no checks and one round trip a step.
"""

import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flwr
import numpy as np
import torch
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from ordinary import BOTTOM, PARTIES, TOP, WIDTH, layers, time_epochs
from torch import Tensor
from torch.nn.functional import cross_entropy

_WAIT_SECONDS = 120


def _tensor(data: bytes, dtype: type) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype).copy())


class Party(flwr.client.Client):
    def __init__(self, features: Tensor) -> None:
        self.features, self.bottom = features, layers(BOTTOM)
        self.optimizer = torch.optim.Adam(self.bottom.parameters())

    def fit(self, ins: FitIns) -> FitRes:
        rows, gradient = ins.parameters.tensors
        if gradient:
            self.optimizer.zero_grad()
            self.sent.backward(_tensor(gradient, np.float32).view(-1, WIDTH))
            self.optimizer.step()
        with torch.set_grad_enabled(bool(ins.config["training"])):
            self.sent = self.bottom(self.features.index_select(0, _tensor(rows, np.int32)))
        block = Parameters([self.sent.detach().numpy().tobytes()], "")
        return FitRes(Status(Code.OK, ""), block, len(self.sent), {})


class LabelHolder(flwr.server.Server):
    def __init__(self, data: dict[str, Tensor], epochs: int, batch_size: int) -> None:
        super().__init__(client_manager=flwr.server.SimpleClientManager())
        self.labels, self.plan = data["labels"], (epochs, batch_size, tuple(data["rows"].tolist()))
        self.top = layers(TOP)
        self.optimizer = torch.optim.Adam(self.top.parameters())
        self.gradients, self.pool = [b""] * PARTIES, ThreadPoolExecutor(PARTIES)

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[Any, float]:
        assert self.client_manager().wait_for(PARTIES, _WAIT_SECONDS)
        self.parties = list(self.client_manager().all().values())
        print(json.dumps(time_epochs(*self.plan, self.step)), flush=True)
        return flwr.server.History(), 0

    def step(self, rows: Tensor, training: bool) -> None:
        asked = rows.int().numpy().tobytes()

        def ask(party: Any, gradient: bytes) -> Tensor:
            request = FitIns(Parameters([asked, gradient], ""), {"training": training})
            answer = party.fit(request, _WAIT_SECONDS, None).parameters.tensors[0]
            return _tensor(answer, np.float32).view(-1, WIDTH).requires_grad_()

        blocks = list(self.pool.map(ask, self.parties, self.gradients))
        loss = cross_entropy(self.top(torch.cat(blocks, 1)), self.labels[rows])
        self.gradients = [b""] * PARTIES
        if training:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.gradients = [block.grad.numpy().tobytes() for block in blocks]


def main(role: str, address: str, file: str, epochs: str, batch_size: str) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    data = torch.load(file, mmap=True)
    if role == "server":
        server = LabelHolder(data, int(epochs), int(batch_size))
        flwr.server.start_server(server_address=address, server=server)
    else:
        party = Party(data[role].clone())
        flwr.client.start_client(server_address=address, client=party, insecure=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
