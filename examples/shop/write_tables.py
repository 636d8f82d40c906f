"""Writes two made-up tables: a lender's loans, and a shop's orders by the same customers.

Customers who send much back are the likelier to default. Those who have defaulted go on to
order gift cards, which would give the outcome away to a model that saw later orders.
"""

import csv
import datetime
import random
from pathlib import Path

random.seed(0)
loans, orders = [], []
for number in range(600):
    customer, returns = f"c{number:04}", random.random()
    applied = datetime.date(2024, 1, 1) + datetime.timedelta(random.randrange(365))
    default = random.random() < returns**2
    loans.append((customer, applied, "yes" if default else "no"))
    for _ in range(random.randrange(10, 30)):
        day = applied + datetime.timedelta(random.randrange(-300, 60))
        kind = "return" if random.random() < returns else "order"
        kind = "gift card" if default and day >= applied else kind
        orders.append((customer, day, kind, round(random.lognormvariate(3.5, 0.7), 2)))

tables = {
    "loans.csv": [("customer", "applied_on", "default"), *loans],
    "orders.csv": [
        ("customer", "placed_at", "kind", "amount"),
        *orders,
    ],
}
for name, rows in tables.items():
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
