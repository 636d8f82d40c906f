"""What is fixed when a run begins, and must be the same when it is resumed."""

import hashlib
import secrets
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from securesplit.core.config.job import Job
from securesplit.core.config.model_names import bare
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.seeds import fresh_seed
from securesplit.core.storage.manifests import Manifest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tasks.labels import LabelTable
from securesplit.defenses.chain import with_all_options

C = TypeVar("C")
# Where the rows are, how faults are met and how the model is served may change between attempts.
_MAY_CHANGE: dict[str, Any] = {
    "recovery": True,
    "serving": True,
    "device": True,
    "labels": {*TableConfig.LOCATION, "match_cache"},
}


class RunManifest(Manifest, Generic[C]):
    FILE, KIND = "server/design.safetensors", "run's design"

    job: dict[str, Any]
    run_id: str
    seed: int
    labels: str
    """A digest of the label file."""
    times: str = ""
    """A digest of the rows' times, as partners get them."""
    cohort: C | None = None
    """The mode's record of the run's rows, once they are chosen."""

    @classmethod
    def open(
        cls, run: Path, job: Job, labels: LabelTable | None, seed: int | None, times: str = ""
    ) -> Self:
        """The one stored in `run`, or a new one if there is none."""
        digest, folder = _digest(job, labels) if labels else "", RunFolder(run)
        settings = job.model_dump(mode="json")
        if not (stored := RunManifest[Any].find(run)):
            for path in (folder.result, folder.predictions, folder.rows, folder.checkpoints):
                if path.exists():
                    name = path.relative_to(run)
                    raise InputError(f"{run} holds {name} but no run to resume. Change --out.")
            seed = fresh_seed() if seed is None else seed
            return cls(
                job=settings, run_id=secrets.token_hex(8), seed=seed, labels=digest, times=times
            )
        then, now = _essentials(Job.parse(stored.job, str(run))), _essentials(job)
        changed = [f"'{key}' in the job" for key in now if then[key] != now[key]]
        changed += ["the label file"] if (stored.labels, stored.times) != (digest, times) else []
        if changed:
            raise InputError(
                f"Since the run in {run} began, {' and '.join(changed)} changed. Resume with what "
                "it had, or start a new run in another folder."
            )
        return cls.load(run).model_copy(update={"job": settings})


def as_stored(job: Job, run: Path) -> Job:
    """The job as the server keeps it: without the attack, and with its defenses' options."""
    stored = RunManifest[Any].find(run)
    before = Job.parse(stored.job, str(run)).defenses if stored else ()
    defenses = with_all_options(job, before)
    return job.model_copy(update={"attack": None, "defenses": defenses})


def _essentials(job: Job) -> dict[str, Any]:
    # The first release stored only the options that the job gave.
    job = job.model_copy(update={"defenses": with_all_options(job)})
    if job.model.own_top:
        job = job.updated("model", top=bare(job.model.own_top))
    settings = job.model_dump(mode="json", exclude=_MAY_CHANGE)
    return settings | {"parties": list(job.parties), "matching": job.id_matching}


def _digest(job: Job, labels: LabelTable) -> str:
    digest = hashlib.sha256("\0".join([*labels.table.written_ids(), *labels.classes]).encode())
    for values in (labels.targets, labels.amounts, labels.weights):
        digest.update(b"" if values is None else values.tobytes())
    for name in job.labels.features if job.labels else ():
        words, codes = labels.table.words(labels.table.find(name, "Correct labels.features"))
        digest.update("\0".join(words).encode() + codes.tobytes())
    return digest.hexdigest()
