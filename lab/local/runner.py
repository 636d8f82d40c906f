"""`securesplit run`: a job on this machine, from its files to a scored result."""

import contextlib
import csv
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from securesplit.attacks import ATTACKS, Attack, build_attack
from securesplit.attacks.shared.guesses import Guesses
from securesplit.attacks.shared.ledger import Ledger
from securesplit.attacks.shared.outcome import Outcome
from securesplit.core.config.job import Job
from securesplit.core.config.model_names import trust
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.files import claimed, read_json, require_unused, write_json
from securesplit.core.globs import matches
from securesplit.core.storage.run_folder import RunFolder
from securesplit.defenses.chain import resolve
from securesplit.lab.datasets.partition import write_party_files
from securesplit.lab.local.baselines import baselines, require_vertical
from securesplit.lab.local.cluster import Cluster
from securesplit.lab.local.folders import party_folder
from securesplit.lab.local.in_process import train_in_process
from securesplit.lab.local.predict import gather_predictions, gather_warnings
from securesplit.lab.local.roles import assign_roles
from securesplit.lab.scoring.score import score
from securesplit.server.training.result import Result
from securesplit.server.vertical.labels import read_labels


def run_job(
    job: Job, out: Path, in_process: bool = False, resume: bool = False, compare: bool = False
) -> dict[str, Any]:
    """`compare` adds the baselines."""
    out = out.absolute()
    if compare:
        require_vertical(job)
    if not resume:
        require_unused(out, "Continue it with --resume, or choose another --out")
    with _nothing_left_if_refused(out), prepared(job) as (on_files, scratch, known_labels):
        _keep_the_attack(job, out)
        hooks = assign_roles(on_files, out, known_labels)
        if in_process:
            train_in_process(on_files, out, hooks)
        else:
            for hook in hooks.values():
                if isinstance(hook, Attack):
                    hook.require_no_lab()
            with Cluster(on_files, out, scratch, known_labels) as cluster:
                cluster.start_all()
                cluster.wait()
        if compare:
            tables = not any(one.has_images for one in on_files.parties.values())
            Result.load(out).model_copy(
                update={"baselines": baselines(on_files, out, tables)}
            ).save(out)
    return score_job(job, out)


def score_job(job: Job, out: Path) -> dict[str, Any]:
    # The server knew neither the attack nor the dataset behind its files.
    result = Result.load(out).model_copy(update={"job": job.model_dump(mode="json")})
    if job.horizontal:
        gather_predictions(job, out)
        result.warnings = gather_warnings(job, out, result)
    result.save(out)
    folders = [party_folder(out, name) for name in (job.attack.parties if job.attack else ())]
    records = (Ledger, Guesses, Outcome)
    return score(out, [one for one in folders if any(kind.is_in(one) for kind in records)])


def _keep_the_attack(job: Job, out: Path) -> None:
    """The server refuses to resume a changed job, but it never sees this part."""
    attack, path = job.model_dump(mode="json")["attack"], RunFolder(out).attack
    with claimed(out):
        if not path.exists():
            # A folder with other files in it is not ours to add to.
            if not any(out.iterdir()):
                write_json(path, {"attack": attack})
        elif read_json(path)["attack"] != attack:
            raise InputError(
                f"Since the run in {out} began, 'attack' in the job changed. Resume with what it "
                "had, or start a new run in another folder."
            )


@contextlib.contextmanager
def prepared(job: Job) -> Iterator[tuple[Job, Path, Path | None]]:
    """The checked job on real files, a scratch folder, and the labels that an attacker is lent."""
    resolve(job.defenses, job.mode, job.model.kind)
    if job.attack and job.model.kind not in ATTACKS.find(job.attack.name, job.mode).kinds:
        raise InputError(
            f"The attack '{job.attack.name}' cannot serve model.kind '{job.model.kind}'. "
            "Change model.kind, or choose another attack."
        )
    check_files(job)
    for name in filter(None, [job.model.own_top, *(one.model for one in job.parties.values())]):
        trust(name)
    with TemporaryDirectory(prefix="securesplit-") as folder:
        scratch = Path(folder)
        job = write_party_files(job, scratch / "data")
        known_labels = None
        if job.attack:
            known_labels = lend_labels(job, scratch / "known-labels.csv")
            build_attack(job.attack.name, job.attack.options, known_labels, job.mode)
        yield job, scratch, known_labels


def check_files(job: Job, skipped: Collection[str] = ()) -> None:
    """List at once what can be seen without starting anything."""
    problems = []
    tables: dict[str, TableConfig] = {"labels": job.labels} if job.labels else {}
    for name, party in job.parties.items():
        if name in skipped:
            continue
        if party.located and (party.id or (job.horizontal and party.path and party.path.is_dir())):
            tables[f"parties.{name}"] = party
        else:
            problems.append(
                f"The party '{name}' has no file to run on. Set parties.{name}.path and "
                f"parties.{name}.id, or 'database' and 'query' in place of the path."
            )
    for side, table in tables.items():
        files = {"path": table.path, "database": table.sqlite_file}
        problems += [
            f"There is no file {path}. Correct {side}.{key}; it is relative to the job file."
            for key, path in files.items()
            if path and not matches(path)
        ]
        if table.database and not table.query:
            problems.append(f"{side} has a database and no query. Set {side}.query.")
    images = job.dataset or job.horizontal or any(one.has_images for one in job.parties.values())
    if job.model.architecture != "dense" and not (images or job.scores):
        problems.append(
            f"The model '{job.model.architecture}' needs images, and every party holds a table. "
            "Set model.architecture to 'dense', or name a party's column of paths in 'images'."
        )
    if problems:
        raise InputError("\n".join(problems))


def lend_labels(job: Job, path: Path) -> Path | None:
    if job.labels is None:
        return None
    labels = read_labels(job.labels)
    if not labels.classes:
        return None
    pairs = zip(labels.ids, labels.targets, strict=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        known = ((id_, labels.classes[n]) for id_, n in pairs if n >= 0)
        csv.writer(file).writerows([("id", "label"), *known])
    return path


@contextlib.contextmanager
def _nothing_left_if_refused(out: Path) -> Iterator[None]:
    """So that the same command works once the input is mended."""
    existed = out.exists()
    was_empty = not existed or (out.is_dir() and not any(out.iterdir()))
    try:
        yield
    except InputError:
        if was_empty and out.is_dir() and not RunFolder(out).checkpoints.exists():
            for entry in out.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            if not existed:
                out.rmdir()
        raise
