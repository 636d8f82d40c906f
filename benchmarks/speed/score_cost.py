"""A score model's processor time, against that of one LightGBM model on the pooled columns."""

import json
import subprocess
import sys
import time
from typing import Any

import pooled
from bench import Bench, ratio, spread
from score_runs import adult, around_training, children_seconds, deployed, generated

import securesplit
from securesplit.core.scores.objective import Objective
from securesplit.core.tasks.privacy import default_epsilon, stray_chance
from securesplit.lab.local.launcher import with_threads

_SIGNAL = Objective(2, stray_chance(default_epsilon(2), 2)).signal
_SEEDS = (21, 22, 23, 24, 25)


def _pooled_process(job: dict[str, Any]) -> dict[str, float]:
    used = children_seconds()
    command = [sys.executable, pooled.__file__, json.dumps(job, default=str), str(_SIGNAL)]
    done = subprocess.run(command, env=with_threads(1), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"whole": children_seconds() - used}


def _as_processes(bench: Bench, job: dict[str, Any]) -> None:
    ours, theirs = deployed(bench, job), _pooled_process(job)
    print(f"  scores: {ours}")
    print(
        f"  pooled: {theirs['whole']:.1f} s of processor ({theirs['training']:.2f} in training); "
        f"{theirs['rounds']} rounds; AUC {theirs['auc']:.4f}"
    )
    print(f"  whole processes {ours.whole / theirs['whole']:.2f}x; ", end="")
    print(f"training in them {ours.training / theirs['training']:.2f}x", flush=True)


def _training_alone(bench: Bench, job: dict[str, Any]) -> None:
    """In this process, after a warm-up: on a small table, what a new process imports on first
    use takes longer than the training itself."""
    ours, theirs = [], []
    for seed in (_SEEDS[0], *_SEEDS):
        seeded = job | {"train": {"seed": seed}}
        with around_training(time.process_time) as seen:
            securesplit.run(seeded, bench.folder(), in_process=True, quiet=True)
        ours.append(seen[-1] - seen[0])
        theirs.append(pooled.fit(seeded, _SIGNAL)["training"])
    print(f"  training alone {spread(ours[1:], ' s')} against {spread(theirs[1:], ' s')}: ", end="")
    print(ratio(ours[1:], theirs[1:]), flush=True)


def against_pooled(bench: Bench) -> None:
    print("Adult, four partners:")
    _as_processes(bench, job := adult(bench))
    _training_alone(bench, job)
    print("1,000,000 generated rows, four partners of 25 columns:")
    _as_processes(bench, generated(bench, 1_000_000, 4, 25))
