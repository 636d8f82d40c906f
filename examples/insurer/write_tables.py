"""Write made-up claims into the current folder: a desk's notes, a garage's photos, the outcomes."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

KNOWN, NEW = 500, 20
OPENINGS = ["The caller says that", "Told by e-mail that", "According to the form,", "Reported:"]
SLIGHT = ["the mirror is scratched", "a light has a small chip", "the door is scuffed"]
SEVERE = ["the car was towed away", "both airbags went off", "the engine will not start"]
PLACES = ["in a car park", "at a junction", "on the motorway", "outside the house"]


def photo(random: np.random.Generator, cracked: bool) -> Image.Image:
    """A panel of any colour, with a round dent or with cracks."""
    image = Image.new("RGB", (64, 64), tuple(random.integers(120, 256, 3).tolist()))
    if cracked:
        ImageDraw.Draw(image).line(random.integers(64, size=12).tolist(), "black", 2)
    else:
        left, top = random.integers(40, size=2).tolist()
        ImageDraw.Draw(image).ellipse((left, top, left + 24, top + 24), "grey")
    return image


def main() -> None:
    random = np.random.default_rng(0)
    Path("photos").mkdir()
    tables: dict[str, list[list[object]]] = {
        "claims": [["claim", "written_off"]],
        "desk": [["claim", "car_age", "note"]],
        "garage": [["claim", "photo"]],
    }
    for n in range(KNOWN + NEW):
        severe, cracked, age = *(random.random(2) < 0.5), random.integers(20)
        lost = 3 * severe + 2.5 * cracked + age / 10 + random.normal() / 2 > 3.7
        parts = OPENINGS, SEVERE if severe else SLIGHT, PLACES
        note = f"{' '.join(map(random.choice, parts))}. Reference {random.integers(10**6)}."
        photo(random, cracked).save(path := f"photos/{n}.png")
        tables["claims"].append([n, "yes" if lost else "no"])
        tables["desk"].append([n, age, note])
        tables["garage"].append([n, path])
    for name, (header, *rows) in tables.items():
        for prefix, some in (("", rows[:KNOWN]), ("new-", rows[KNOWN:])):
            with Path(f"{prefix}{name}.csv").open("x", newline="") as file:
                csv.writer(file).writerows([header, *some])


if __name__ == "__main__":
    main()
