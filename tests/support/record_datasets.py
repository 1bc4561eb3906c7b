"""Small typed data sets that can be learned, as folders of tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from sageserve.api import QUIET
from sageserve.api.data import as_graph
from sageserve.api.datasets import read_dataset
from sageserve_graph_store.records import decode_values

FAULTS = Path(__file__).parents[1] / "fixtures/faults"


def write_tables(directory, layout=None, **tables):
    directory.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(directory / f"{name.replace('__', '.')}.csv", index=False)
    if layout:
        (directory / "graph.toml").write_text(layout)
    return directory


def read_tables(data):
    return read_dataset(as_graph(data), QUIET, with_labels=True)


def extract_contents(data):
    nodes = {
        node.decode(): (repr(decode_values(record, data.schema.kinds[kind])), int(time))
        for node, record, kind, time in zip(data.ids, data.records.tolist(), data.kinds, data.times)
    }
    names = [relation.name for relation in data.schema.relations]
    return nodes, {
        (names[r], data.ids[s].decode(), data.ids[t].decode(), int(when))
        for r, s, t, _, when, _ in zip(*data.edges.columns)
    }


PAYMENTS = """
[nodes.payment]
file = "payments.csv"
links = { card = "card", shop = "shop" }
"""


def create_payments(count=1500, seed=0):
    """A payment is a fraud if its card was used just before, or if its shop is a bad one."""
    rng = np.random.default_rng(seed)
    cards, shops = rng.integers(150, size=count), rng.integers(20, size=count)
    again = np.flatnonzero(rng.random(count - 1) < 0.15) + 1
    for row in again:
        cards[row] = cards[row - 1]
    is_fraud = np.append(False, cards[1:] == cards[:-1]) | (shops == 3)
    return pd.DataFrame(
        {
            "id": np.arange(count),
            "time": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(np.arange(count) * 600 + rng.integers(60, size=count), "s"),
            "card": [f"c{card}" for card in cards],
            "shop": [f"s{shop}" for shop in shops],
            "amount": np.where(rng.random(count) < 0.1, np.nan, rng.exponential(30, count).round(2)),
            "channel": rng.choice(["web", "app", "till", ""], count),
            "note": [
                " ".join(rng.choice(["gift", "rent", "for", "mum", "urgent", "café", "late", "fee"], 4))
                for _ in range(count)
            ],
            "label": np.where(is_fraud, "fraud", "fine"),
        }
    )


RATINGS = """
[nodes.film]
file = "films.csv"

[edges.rated]
file = "ratings.csv"
source = "user"
target = "film"

[edges.friend]
file = "friends.csv"
source = "user"
target = "user"

[tasks.films]
recommend = "rated"
"""


def write_ratings(directory, users=300, films=200, timed=False):
    """Each user keeps to one of four genres, and within it to the films with low numbers."""
    rng = np.random.default_rng(0)
    pairs = [(user, int(rng.random() ** 2 * films / 4) * 4 + user % 4) for user in range(users) for _ in range(14)]
    rated = pd.DataFrame(pairs, columns=["source", "target"]).drop_duplicates()
    if timed:
        rated["time"] = rng.permutation(len(rated))
    numbers = np.arange(films)
    return write_tables(
        directory,
        RATINGS,
        films={
            "id": numbers,
            "genre": np.array(["war", "love", "fun", "fear"])[numbers % 4],
            "in_stock": numbers % 100 == 99,
        },
        ratings=rated,
        friends={"source": rng.integers(users, size=200), "target": rng.integers(users, size=200)},
    )
