"""Blocks by way of a `Hook`, which takes and gives tensors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from securesplit.client.hook import Seat
from securesplit.client.vertical.model import Block, PartyModel, Sender
from securesplit.core.models.optimizer import Adam
from securesplit.core.models.own import backward, learning
from securesplit.core.scores.objective import Ints
from securesplit.core.storage import State


class HookSender(Sender):
    trained: Tensor
    """What the last `train` gave, for its gradient to flow back through."""

    def __init__(
        self,
        model: PartyModel,
        inputs: Tensor,
        bottom: nn.Module,
        optimizer: Adam,
        scores: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._hook, self._device, design = model.hook, inputs.device, model.design
        self._bottom = bottom
        self._hook.begin(
            Seat(
                name=design.party,
                run_id=design.run_id,
                ids=model.features.ids,
                features=inputs,
                train_rows=self._tensor(design.train_rows),
                bottom=bottom,
                optimizer=optimizer,
                learning_rate=design.learning_rate,
                seed=design.seed,
                folder=model.folder,
                canvas=model.features.canvas,
                scores=scores,
            )
        )

    @classmethod
    def of_scores(cls, model: PartyModel, honest: Callable[[Ints], Block]) -> "HookSender":
        def scores(rows: Tensor) -> Tensor:
            return torch.from_numpy(honest(rows.numpy()))

        inputs, bottom = torch.from_numpy(model.inputs), nn.Identity()
        return cls(model, inputs, bottom, Adam(bottom, 0), scores)

    def train(self, rows: Ints, step: int, epoch: int) -> Block:
        with learning(self._bottom, step):
            self.trained = self._hook.train(self._tensor(rows), step, epoch)
        return _array(self.trained)

    @torch.no_grad()
    def evaluate(self, rows: Ints) -> Block:
        return _array(self._hook.evaluate(self._tensor(rows)))

    @torch.no_grad()
    def serve(self, rows: Ints) -> Block:
        return _array(self._hook.serve(self._tensor(rows)))

    def backward(self, rows: Ints, gradient: Block) -> None:
        slope = self._tensor(gradient)
        self._hook.observe(self._tensor(rows), slope)
        if self.trained.requires_grad:
            backward(self._bottom, (self.trained * slope).sum())

    def learn(self, rows: Ints, targets: Block) -> None:
        self._hook.learn(self._tensor(rows), self._tensor(targets))

    def listed(self) -> list[str]:
        return self._hook.listed()

    def finish(self) -> None:
        self._hook.finish()

    def state(self) -> State:
        return self._hook.state()

    def load_state(self, state: State) -> None:
        self._hook.load_state(state)

    def _tensor(self, values: Ints | Block) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _array(block: Tensor) -> Block:
    return block.detach().cpu().numpy()
