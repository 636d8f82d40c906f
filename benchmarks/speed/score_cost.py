"""A score model's processor time, against that of one LightGBM model on the pooled columns."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import Bench, ratio
from score_runs import SEED, adult, children_seconds, deployed, generated

from securesplit.core.scores.objective import Objective
from securesplit.core.tasks.privacy import default_epsilon, stray_chance
from securesplit.lab.local.launcher import with_threads

_POOLED = Path(__file__).with_name("pooled.py")


def _pooled(job: dict[str, Any], signal: float) -> dict[str, float]:
    used = children_seconds()
    command = [sys.executable, _POOLED, json.dumps(job, default=str), str(signal)]
    done = subprocess.run(command, env=with_threads(1), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"whole": children_seconds() - used}


def _compare(bench: Bench, job: dict[str, Any], seeds: Sequence[int], private: bool = True) -> None:
    """Without `private` labels, both sides have the very same labels and loss."""
    epsilon = default_epsilon(2) if private else None
    signal, pairs = Objective(2, stray_chance(epsilon, 2)).signal, []
    for seed in seeds:
        seeded = job | {"train": {"seed": seed}, "privacy": {"label_epsilon": epsilon}}
        ours, theirs = deployed(bench, seeded), _pooled(seeded, signal)
        pairs.append((ours, theirs))
        print(f"  seed {seed}: {ours}")
        print(
            f"    pooled: {theirs['whole']:.1f} s of processor ({theirs['training']:.2f} in "
            f"training); {theirs['rounds']} rounds; AUC {theirs['auc']:.4f}"
        )
    for part in ("training", "whole"):
        seconds = zip(*((getattr(ours, part), theirs[part]) for ours, theirs in pairs), strict=True)
        print(f"  {part}: {ratio(*seconds)}", flush=True)


def against_pooled(bench: Bench) -> None:
    print("Adult, four partners:")
    _compare(bench, job := adult(bench), (SEED, SEED + 1, SEED + 2))
    print("Adult without label privacy:")
    _compare(bench, job, (SEED,), private=False)
    print("1,000,000 generated rows, four partners of 25 columns:")
    _compare(bench, generated(bench, 1_000_000, 4, 25), (SEED,))
