"""Label an account as it signs up, by whom it shares a device with, and then store it. The data is made up."""

import tempfile
from pathlib import Path

import numpy as np
from commands import run_sageserve, start_server

from sageserve_client import Client, Nodes

rng = np.random.default_rng(0)
# The first hundred accounts are a ring. Each looks almost ordinary, but they share devices with each other.
accounts = [f"a{n},{'fraud' if n < 100 else 'honest'},{rng.normal(9 if n < 100 else 5, 3):.1f}" for n in range(600)]
shared = [f"a{n},a{rng.integers(100) if n < 100 else rng.integers(100, 600)}" for n in range(600) for _ in range(4)]

with tempfile.TemporaryDirectory() as directory:
    Path(directory, "nodes.csv").write_text("\n".join(["id,label,logins_a_day", *accounts]))
    Path(directory, "edges.csv").write_text("\n".join(["source,target", *shared]))
    store, models = ("--store", f"{directory}/graph.sqlite"), ("--models", f"{directory}/models")
    run_sageserve("load", directory, *store)
    run_sageserve("train", directory, "--class-weights", "--dim", 32, *models)

    with start_server(*store, *models) as address, Client(address) as client:
        for name, neighbors in ("ann", ["a301", "a302", "a303"]), ("bob", ["a1", "a2", "a3"]):
            account = Nodes(name, {"logins_a_day": 7}, neighbors)
            prediction = client.predict(account)
            print(f"{name}: {prediction.labels[0][0]} ({prediction.probabilities.max():.0%})")
            client.update(account)
