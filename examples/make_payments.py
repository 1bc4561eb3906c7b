"""Write a table of made-up payments, and its graph.toml. Every run writes the same rows.

usage: python examples/make_payments.py DIRECTORY
"""

import csv
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

START = datetime(2025, 1, 1, tzinfo=UTC)
BAD_SHOP = "s3"
LAYOUT = """\
[nodes.payment]
file = "payments.csv"
links = { card = "card", shop = "shop" }
"""


def write_payments(directory: Path, count: int = 1500) -> None:
    """A payment is a fraud if its shop is the bad one, or if its card was used under a minute before."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    time = START
    card = "c0"
    with (directory / "payments.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["id", "time", "card", "shop", "amount", "channel", "label"])
        for number in range(count):
            if is_repeat := rng.random() < 0.1:
                time += timedelta(seconds=int(rng.integers(5, 60)))
            else:
                time += timedelta(minutes=int(rng.integers(10, 60)))
                card = f"c{rng.integers(150)}"
            shop = f"s{rng.integers(20)}"
            amount = f"{rng.exponential(30):.2f}"
            channel = rng.choice(["web", "app", "till"])
            label = "fraud" if is_repeat or shop == BAD_SHOP else "fine"
            table.writerow([number, f"{time:%Y-%m-%dT%H:%M:%SZ}", card, shop, amount, channel, label])
    (directory / "graph.toml").write_text(LAYOUT)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_payments(Path(sys.argv[1]))
