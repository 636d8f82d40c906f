"""What the defenses are told of a splitfed or U-shaped run."""

from collections.abc import Sequence

import torch

from securesplit.core.config.job import Job
from securesplit.core.models.halves import server_widths
from securesplit.defenses import Setup


def setup_for(
    job: Job, classes: Sequence[str], rows: int, batch_size: int, seed: int, device: torch.device
) -> Setup:
    return Setup(
        parties=job.party_names,
        classes=tuple(classes),
        width=job.model.embedding,
        # A row has a single block, which this leaves as it is.
        merge="mean",
        train_rows=rows,
        batch_size=batch_size,
        seed=seed,
        device=device,
        mode=job.mode,
        server_widths=server_widths(
            job.mode, job.model.embedding, job.model.top_layers, len(classes)
        ),
        learning_rate=job.train.learning_rate,
        format=job.format,
    )


def switched_on(option: bool | None, setup: Setup) -> bool:
    """A switch that the job leaves unset is on from format 2."""
    return setup.format > 1 if option is None else option


def needs_fisher(job: Job) -> bool:
    """Whether each update comes with its Fisher information, which doubles its parcel."""
    return any(defense.name == "fdcr" for defense in job.defenses)
