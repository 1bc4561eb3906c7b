"""Recommend to a user, and then an item, that the model never saw. The shop is made up. See docs/recommending.md."""

import tempfile
from pathlib import Path

import numpy as np
from commands import run_sageserve, start_server

from sageserve_client import Client, Nodes

CATEGORIES = "garden", "kitchen", "music", "sport"
ITEMS_PER_CATEGORY = 40
LAYOUT = """\
[nodes.item]
file = "items.csv"

[edges.bought]
file = "purchases.csv"
source = "user"
target = "item"

[tasks.shop]
recommend = "bought"
"""


def write_shop(directory: Path, users: int = 300) -> None:
    """Each user keeps to one category, and favours its items with low numbers. Every fifth item is sold out."""
    rng = np.random.default_rng(0)
    items = ["id,category,price,in_stock"]
    for category in CATEGORIES:
        for number in range(ITEMS_PER_CATEGORY):
            items.append(f"{category}-{number},{category},{rng.uniform(5, 80):.2f},{number % 5 != 0}")
    purchases = ["user_id,item_id"]
    for user in range(users):
        category = CATEGORIES[user % len(CATEGORIES)]
        numbers = np.unique((rng.random(10) ** 2 * ITEMS_PER_CATEGORY).astype(int))
        purchases += [f"{user},{category}-{number}" for number in numbers]
    (directory / "items.csv").write_text("\n".join(items))
    (directory / "purchases.csv").write_text("\n".join(purchases))
    (directory / "graph.toml").write_text(LAYOUT)


def recommend(client: Client) -> None:
    # A new user is only a request, with the items that they have chosen so far.
    gardener = Nodes("user:ann", neighbors=["item:garden-1", "item:garden-2", "item:garden-7"])
    feed = client.search(gardener, k=5, kind="item", exclude_neighbors=True, where={"in_stock": True})
    print("In stock for ann:", *feed.ids[0])

    # No user has bought the new item, so it is ranked by its columns alone.
    client.update(Nodes("item:trowel", {"category": "garden", "price": 12.5, "in_stock": True}))
    musician = Nodes("user:bob", neighbors=["item:music-1", "item:music-2", "item:music-7"])
    for user in gardener, musician:
        ranking = client.search(user, k=200, kind="item", exclude_neighbors=True).ids[0]
        print(f"For {user.ids}, the new trowel ranks {ranking.index('item:trowel') + 1} of {len(ranking)}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_shop(Path(directory))
        store = "--store", f"{directory}/graph.sqlite"
        models = "--models", f"{directory}/models"
        run_sageserve("load", directory, *store)
        run_sageserve("train", directory, *models)
        with start_server(*store, *models) as address, Client(address) as client:
            recommend(client)


if __name__ == "__main__":
    main()
