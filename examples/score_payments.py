"""From one table of payments to a live fraud score. The payments are made up. docs/fraud.md explains each step."""

import tempfile
from pathlib import Path

from commands import run_sageserve, start_server
from make_payments import BAD_SHOP, write_payments

from sageserve_client import Client, Nodes


def score_and_store(client: Client, number: int, time: str, card: str, shop: str) -> None:
    row = {"time": time, "card": card, "shop": shop, "amount": 25.0, "channel": "web"}
    payment = Nodes(f"payment:{number}", row)
    result = client.predict(payment)
    risk = result.probabilities[0, result.label_names.index("fraud")]
    print(f"payment:{number} at {time}, card {card}, shop {shop}: {result.labels[0][0]} (risk {risk:.0%})")
    client.update(payment)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_payments(Path(directory))
        store = "--store", f"{directory}/graph.sqlite"
        models = "--models", f"{directory}/models"
        run_sageserve("load", directory, *store)
        # A fixed number of epochs keeps the example short. Without it, training stops by itself.
        run_sageserve("train", directory, "--epochs", 15, *models)

        with start_server(*store, *models) as address, Client(address) as client:
            score_and_store(client, 9001, "2025-02-04T09:00:00Z", card="c7", shop="s1")
            # The same card again, twenty seconds later. Only the payment just stored gives this one away.
            score_and_store(client, 9002, "2025-02-04T09:00:20Z", card="c7", shop="s1")
            score_and_store(client, 9003, "2025-02-04T09:30:00Z", card="c8", shop=BAD_SHOP)


if __name__ == "__main__":
    main()
