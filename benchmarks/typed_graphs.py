"""Generated tables for the typed benchmarks: payments with raw columns, and ratings."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness

PAYMENTS, ACCOUNTS, MERCHANTS = 800_000, 180_000, 20_000
ITEMS, USERS, RATINGS = 1_000_000, 200_000, 4_000_000
START = np.datetime64("2024-01-01T00:00:00")
_PAYMENTS_LAYOUT = """
[nodes.payment]
file = "payments.parquet"
id = "id"
label = "fraud"
time = "at"
links = { account = "account", merchant = "merchant" }

[nodes.merchant]
file = "merchants.parquet"
id = "id"

[edges.saved]
file = "saved.parquet"
source = "account"
target = "merchant"

[edges.knows]
file = "knows.parquet"
source = "account"
target = "account"
"""
_RATINGS_LAYOUT = """
[nodes.item]
file = "items.parquet"
id = "id"

[edges.rated]
file = "ratings.parquet"
source = "user"
target = "item"

[tasks.feed]
recommend = "rated"
"""


def sample_heavy_tailed(rng: np.random.Generator, upper_bound: int, count: int) -> np.ndarray:
    return (upper_bound * rng.random(count) ** 4).astype(np.int64)


def generate_payment_columns(rng: np.random.Generator, count: int, divisor: float = 1) -> dict[str, np.ndarray]:
    return {
        "amount": rng.lognormal(3, 1, count).round(2),
        "channel": rng.choice(["web", "app", "till", "phone"], count),
        "abroad": rng.random(count) < 0.1,
        "account": rng.integers(round(ACCOUNTS / divisor), size=count),
        "merchant": sample_heavy_tailed(rng, round(MERCHANTS / divisor), count),
    }


def ensure_payment_tables(divisor: float = 1) -> Path:
    """Three kinds and four relations. Every count of nodes is divided by `divisor`.

    `graph.npz` beside the directory has the same edges and numbers, for the peer.
    """
    if (directory := harness.WORK_DIRECTORY / f"payments-{divisor}" / "tables").exists():
        return directory
    rng = np.random.default_rng(0)
    payment_count, account_count, merchant_count = (round(count / divisor) for count in (PAYMENTS, ACCOUNTS, MERCHANTS))
    rows = generate_payment_columns(rng, payment_count, divisor)
    fraud = rng.random(payment_count) < 0.02 + 0.2 * rows["abroad"]
    saved = (
        rng.integers(account_count, size=2 * account_count),
        sample_heavy_tailed(rng, merchant_count, 2 * account_count),
    )
    knows = rng.integers(account_count, size=(2, 2 * account_count))
    tables = {
        "payments": {"id": np.arange(payment_count), **rows, "at": START + np.arange(payment_count), "fraud": fraud},
        "merchants": {
            "id": np.arange(merchant_count),
            "sector": np.char.add("sector", rng.integers(50, size=merchant_count).astype(str)),
            "rating": rng.random(merchant_count),
        },
        "saved": {"source": saved[0], "target": saved[1]},
        "knows": {"source": knows[0], "target": knows[1]},
    }
    _write_tables(directory, tables, _PAYMENTS_LAYOUT)
    links = {
        "payment.by.account": (np.arange(payment_count), rows["account"]),
        "payment.at.merchant": (np.arange(payment_count), rows["merchant"]),
        "account.saved.merchant": saved,
        "account.knows.account": knows[:, knows[0] != knows[1]],
    }
    numbers = {
        "payment": np.stack([rows["amount"], rows["abroad"]], axis=1),
        "merchant": tables["merchants"]["rating"][:, None],
        "account": np.zeros((account_count, 1)),
    }
    arrays = {name: np.stack(endpoints) for name, endpoints in links.items()}
    arrays |= {kind: values.astype(np.float32) for kind, values in numbers.items()}
    np.savez(directory.with_name("graph.npz"), allow_pickle=False, **arrays)
    return directory


def sample_liked_items(rng: np.random.Generator, tastes: np.ndarray) -> np.ndarray:
    """An item for each of `tastes`, which is the remainder of the item's number by 100."""
    return sample_heavy_tailed(rng, ITEMS // 100, len(tastes)) * 100 + tastes


def ensure_rating_tables() -> Path:
    if (directory := harness.WORK_DIRECTORY / "ratings").exists():
        return directory
    rng = np.random.default_rng(0)
    items = np.arange(ITEMS)
    users = rng.integers(USERS, size=RATINGS)
    tastes = rng.integers(100, size=(USERS, 3))[users, rng.integers(3, size=RATINGS)]
    columns = {"genre": np.char.add("genre", (items % 100).astype(str)), "price": rng.lognormal(3, 1, ITEMS)}
    tables = {
        "items": {"id": items, **columns, "on_sale": rng.random(ITEMS) < 0.01},
        "ratings": {"source": users, "target": sample_liked_items(rng, tastes)},
    }
    _write_tables(directory, tables, _RATINGS_LAYOUT)
    return directory


def _write_tables(directory: Path, tables: dict[str, dict[str, np.ndarray]], layout: str) -> None:
    directory.mkdir(parents=True)
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), directory / f"{name}.parquet")
    (directory / "graph.toml").write_text(layout)
