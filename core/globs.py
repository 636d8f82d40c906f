"""Paths with wildcards, such as exports/part-*.parquet."""

import re
from pathlib import Path


def glob_root(path: Path) -> Path | None:
    """The folder that a pattern starts from. A path that exists is no pattern, and brackets alone
    make none, or a missing report[1].csv would be taken for report1.csv."""
    if path.exists():
        return None
    root = next(folder for folder in path.parents if folder.exists())
    return root if re.search(r"[*?]", str(path.relative_to(root))) else None


def matches(path: Path) -> list[Path]:
    """The files and folders that a pattern or a plain path stands for, sorted."""
    if (root := glob_root(path)) is None:
        return [path] if path.exists() else []
    # Python takes ** only as a whole part, and elsewhere people mean * by it.
    pattern = re.sub(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])", "*", str(path.relative_to(root)))
    return sorted(root.glob(pattern))
