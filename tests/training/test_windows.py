"""The windows that training samples, against a filter over the table."""

import numpy as np
import pytest

from sageserve import api
from sageserve.api import QUIET
from sageserve.api.datasets import read_dataset
from sageserve_graph_store.timestamps import SECOND
from sageserve_model_store.aggregates.windows import WINDOW_LENGTH, WindowSpec
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_training.samplers.windows import WindowSampler
from sageserve_training.training_graph import TrainingGraph
from tests.support.aggregate_samples import hash_id
from tests.support.record_datasets import PAYMENTS, write_tables
from tests.support.record_samples import create_record_model


@pytest.mark.parametrize("keep_seconds", [0, 40])
def test_a_window_has_the_newest_strictly_earlier_events_of_the_key(tmp_path, rng, keep_seconds):
    count = 900
    times, cards, shops = (
        rng.integers(1, 300, count),
        (rng.random(count) < 0.1).astype(int),
        rng.integers(5, size=count),
    )
    table = {"id": range(count), "time": times, "card": cards, "shop": shops, "label": rng.choice(["a", "b"], count)}
    directory = write_tables(tmp_path, PAYMENTS + 'time = "time"', payments=table)
    data = read_dataset(api.Graph.from_files(directory), QUIET, with_labels=True)
    model = create_record_model(data.schema, windows=(WindowSpec(0, 0, 0),), keep=keep_seconds * SECOND)
    nodes = np.array([data.ids.index(f"payment:{row}".encode()) for row in range(count)])
    sampler = WindowSampler(TrainingGraph(data), SchemaBinding(model, data.schema))
    windows = sampler.sample(nodes, times * SECOND, np.zeros(len(data.edges), np.bool_))

    rows_by_hash = {hash_id(f"payment:{row}"): row for row in range(count)}
    rows = np.array([rows_by_hash[each] for each in windows.rows.hashes.tolist()])
    assert rows[windows.own_rows].tolist() == list(range(count))
    assert windows.keys[:, 1].tolist() == [hash_id(f"shop:{shop}") for shop in shops[rows]]
    assert (np.diff(windows.offsets).max() == WINDOW_LENGTH) == (not keep_seconds)
    for row, (window,) in enumerate(windows.indices):
        run = slice(*windows.offsets[window : window + 2])
        members = rows[windows.members[run]]
        is_visible = (cards == cards[row]) & (times < times[row]) & (times >= times[row] - (keep_seconds or 300))
        assert is_visible[members].all() and len(set(members)) == len(members)
        assert times[members].tolist() == sorted(times[is_visible], reverse=True)[:WINDOW_LENGTH]
        assert (windows.times[run] == times[members] * SECOND).all()
