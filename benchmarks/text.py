"""A column of text on the film reviews, against TF-IDF with logistic regression."""

import argparse
import csv
import gzip
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

import securesplit
from securesplit.server.records.rows import read_rows

SETTINGS: dict[str, dict[str, Any]] = {
    "scores, no label privacy": {"privacy.label_epsilon": None},
    "scores": {},
    "network, no label privacy": {"privacy.label_epsilon": None, "model.kind": "network"},
    "network": {"model.kind": "network"},
}


def write_job(reviews: list[dict[str, str]], folder: Path) -> dict[str, Any]:
    for column in ("review", "sentiment"):
        with (folder / f"{column}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["id", column], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(reviews)
    labels = {"path": folder / "sentiment.csv", "id": "id", "column": "sentiment"}
    critic = {"path": folder / "review.csv", "id": "id", "text": ["review"]}
    return {"format": 2, "labels": labels, "parties": {"critic": critic}}


def pooled_tf_idf(reviews: list[dict[str, str]], run: Path) -> float:
    """On the true labels of every row but the run's test rows, with its penalty cross-validated."""
    rows, text_of = read_rows(run), {one["id"]: one["review"] for one in reviews}
    texts = np.array([text_of[id_] for id_ in rows.ids], object)
    test = np.array(rows.splits) == "test"
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=3, sublinear_tf=True)
    model = GridSearchCV(LogisticRegression(), {"C": [1, 10, 100]}, scoring="roc_auc", cv=3)
    model.fit(terms.fit_transform(texts[~test]), rows.labels[~test])
    scores = model.decision_function(terms.transform(texts[test]))
    return float(roc_auc_score(rows.labels[test], scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with movie-reviews.csv.gz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    given = parser.parse_args()
    with gzip.open(given.data / "movie-reviews.csv.gz", "rt", encoding="utf-8") as file:
        reviews = list(csv.DictReader(file))
    with TemporaryDirectory() as scratch:
        job = write_job(reviews, Path(scratch))
        for name in given.settings:
            for seed in given.seeds:
                run, began = Path(scratch, f"{name}-{seed}"), time.process_time()
                overrides = SETTINGS[name] | {"train.seed": seed}
                result = securesplit.run(job, run, overrides=overrides, in_process=True, quiet=True)
                seconds, blamed = time.process_time() - began, len(result["blamed"])
                print(f"{name}, seed {seed}: {result['auc']:.3f}, {seconds:.0f} s, {blamed} blamed")
                if name == next(iter(SETTINGS)):
                    print(f"TF-IDF, seed {seed}: {pooled_tf_idf(reviews, run):.3f}")


if __name__ == "__main__":
    main()
