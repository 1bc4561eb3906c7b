"""Summaries and the features made from them, against plain NumPy."""

import numpy as np
import pytest

from sageserve.errors import ModelError
from sageserve_graph_store.records import HEAD, create_packer
from sageserve_graph_store.timestamps import DAY, NO_TIME, SECOND
from sageserve_kernels.arrays import compute_offsets
from sageserve_kernels.ids import Ids
from sageserve_model_store.aggregates.encoder import SummaryEncoder
from sageserve_model_store.aggregates.features import encode_quantiles
from sageserve_model_store.aggregates.windows import Windows
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.files import read_model, write_model
from sageserve_model_store.heads import trees
from sageserve_model_store.model import Model
from sageserve_model_store.schema_binding import SchemaBinding
from sageserve_model_store.spec import TYPICAL_FEATURES
from tests.support.aggregate_samples import (
    CODED_BUYERS,
    CODED_COLOURS,
    FLAGGED_TAGS,
    HALF_LIVES,
    ITEM,
    ORDER,
    USER,
    add_random_aggregates,
    hash_id,
)
from tests.support.record_samples import SCHEMA, create_random_item, create_record_model

MODEL = add_random_aggregates(create_record_model())
ENCODER = SummaryEncoder(MODEL, SchemaBinding(MODEL, SCHEMA))
WINDOW_KINDS = [(USER, ORDER), (USER, ITEM), (ORDER, ORDER), (ORDER, USER)]  # the node's, and the members'
NOW = 45 * SECOND


def create_row(rng, kind):
    row = {"kind": kind, "time": NO_TIME, "keys": [None, None]}
    if kind == ORDER:
        keys = [f"{name}:{rng.integers(4)}" if rng.random() < 0.8 else None for name in ("user", "item")]
        amount = float(rng.integers(5)) if rng.random() < 0.8 else None
        return row | {"time": int(rng.integers(30 * DAY)), "keys": keys, "Amount": amount}
    return row | (create_random_item(rng) if kind == ITEM else {})


def pack_record(row):
    columns = enumerate(SCHEMA.kinds[row["kind"]].columns)
    cells = (create_packer(number, column)(row.get(column.name)) for number, column in columns)
    return HEAD.pack(row["time"], row["kind"]) + b"".join(cells)


def create_windows(rng):
    """Return rows, and windows over them that are unsorted, have tied times, and are shared by several nodes."""
    rows = [create_row(rng, index % 3) for index in range(90)]
    indices, members = np.zeros((30, len(WINDOW_KINDS)), np.int64), [np.empty(0, np.int64)]
    for column, (kind, member_kind) in enumerate(WINDOW_KINDS):
        indices[kind::3, column] = rng.choice([0, *range(len(members), len(members) + 5)], 10)
        members += [3 * rng.choice(30, size, replace=False) + member_kind for size in (1, 2, 5, 12, 30)]
    offsets = compute_offsets(np.array(list(map(len, members))))
    inputs = NodeInputs(Ids.from_list(list(map(pack_record, rows))), np.arange(90, dtype=np.uint64))
    keys = np.array([[hash_id(key) if key else 0 for key in row["keys"]] + [0, 0] for row in rows], np.uint64)
    times = rng.integers(1, 40, offsets[-1]) * SECOND
    return rows, Windows(inputs, keys, np.arange(30), indices, offsets, np.concatenate(members), times)


def get_value(row, name, convert=float):
    return np.nan if row.get(name) is None else convert(row[name])


def find_code(value, coded):
    return np.nan if value is None else [*coded, value].index(value)


def compute_own_features(row, kind):
    if kind == ITEM:
        tags = [get_value(row, "tags", lambda tags, tag=tag: tag in tags) for tag in FLAGGED_TAGS]
        shape = np.broadcast_to(get_value(row, "shape", np.array), 3)
        features = [get_value(row, "price"), find_code(row.get("colour"), CODED_COLOURS), *tags, *shape]
    else:
        time = np.datetime64(max(0, row["time"]), "us").item()
        calendar = time.hour + time.minute / 60 + (time.second + time.microsecond / 1e6) / 3600, time.weekday()
        features = [get_value(row, "Amount"), find_code(row["keys"][0], CODED_BUYERS), *calendar]
    return features if row["kind"] == kind else [np.nan] * len(features)


def compute_window_features(own, members, times, column):
    """Weights are measured from NOW directly."""
    own_kind, member_kind = WINDOW_KINDS[column]
    weights = np.exp2((times - NOW) / np.array(HALF_LIVES)[:, None])
    relative_weights = weights / weights.max(axis=1, initial=0, keepdims=True)
    relative_weights[relative_weights < 2**-30] = 0
    ages, firsts, ranks = np.unique(NOW - times, return_index=True, return_inverse=True)
    gaps = np.diff(ages)
    features = [0, ages[-1] if members else np.nan, *((gaps[0], gaps.mean()) if len(gaps) else [np.nan] * 2)]
    features += [len(times), len(ages), *(ages[rank] if rank < len(ages) else np.nan for rank in (0, 1, 2, 5, 24))]
    features += [*weights.sum(axis=1), *weights[:, firsts].sum(axis=1)]
    if member_kind == ORDER:
        features += [gaps.std() / gaps.mean() if len(gaps) > 1 else np.nan]
        features += [gaps.max(), ages[0] / gaps.mean(), ages[0] / gaps.sum()] if len(gaps) else [np.nan] * 3
        bursts = np.append(gaps / (gaps + HALF_LIVES[0] / 5), 1)[: len(ages)]
        features += [len(ages) / ages[-1] if members else np.nan, *weights[:, firsts] @ bursts]
    item_channels = [("price", float), ("colour", "red".__eq__), ("colour", "green".__eq__)]
    item_channels.append(("tags", lambda tags: "old" in tags))
    for name, convert in {USER: [], ITEM: item_channels, ORDER: [("Amount", float)]}[member_kind]:
        values = np.array([get_value(member, name, convert) for member in members], float)
        rank_means = compute_means(values, ranks < np.array([[1], [3], [10]]))
        features += [*rank_means, *weights @ np.nan_to_num(values), *compute_means(values, relative_weights)]
    if member_kind == ORDER:
        items = np.array([member["keys"][1] or "" for member in members], str)
        features += [*sum((weights[:, items == item].max(axis=1) for item in set(items) - {""}), np.zeros(5))]
    if own_kind == member_kind:
        is_match = items == own["keys"][1]
        matches = [NOW - times[is_match].max() if is_match.any() else np.nan, *weights[::2] @ is_match]
        matches += [*compute_means(is_match, weights[::2]), compute_means(values, relative_weights[2] * is_match)]
        features += matches if own["keys"][1] and members else [np.nan] * len(matches)
        amount = get_value(own, "Amount")
        features.append(compute_means((np.sign(amount - values) + 1) / 2, np.ones(len(values))))
        others = np.append(rank_means[0], compute_means(values, relative_weights[::2]))
        features += [*np.where(others == amount, 0, (amount - others) / (abs(amount) + abs(others)))]
    return features


def compute_means(values, weights):
    return weights @ np.nan_to_num(values) / (1.0 * weights @ ~np.isnan(values))


@pytest.mark.parametrize("seed", range(3))
def test_features_match_the_reference(seed):
    rows, windows = create_windows(np.random.default_rng(seed))
    features = MODEL.compute_features(ENCODER.summarize(windows), np.full(30, NOW))
    for node, actual in enumerate(features):
        expected = [*compute_own_features(rows[node], ITEM), *compute_own_features(rows[node], ORDER)]
        for column, window in enumerate(windows.indices[node]):
            run = slice(*windows.offsets[window : window + 2])
            with np.errstate(invalid="ignore"):
                members = [rows[member] for member in windows.members[run]]
                expected += compute_window_features(rows[node], members, windows.times[run], column)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_summary_does_not_depend_on_the_other_nodes(rng):
    _, windows = create_windows(rng)
    for node, expected in enumerate(ENCODER.summarize(windows)):
        alone = windows._replace(own_rows=windows.own_rows[[node]], indices=windows.indices[[node]])
        np.testing.assert_array_equal(ENCODER.summarize(alone)[0], expected)


def test_removing_a_factor_changes_only_its_features(rng):
    factors = {factor.name: factor for factor in ENCODER.factors}
    assert factors["Amount"].window == -1
    assert factors["mean Amount of recent orders of the user"].window == 2
    summaries, times = ENCODER.summarize(create_windows(rng)[1]), np.array([NOW])
    for factor in ENCODER.factors:
        expected = MODEL.compute_features(summaries[:1], times)
        expected[0, factor.indices] = MODEL.weights[TYPICAL_FEATURES][factor.indices]
        actual = MODEL.compute_features(ENCODER.remove(summaries[0], factor.indices)[None], times)
        np.testing.assert_array_equal(actual, expected)


def test_quantile_inputs_interpolate_between_knots():
    knots = np.float32([[0, 0, 0, 1, 5]])
    features = np.float32([[-1, 0, 0.5, 3, 5, 9, np.nan]]).T.copy()
    ranks = (encode_quantiles(features, np.int32([0]), knots)[:, 0] / 12**0.5 + 0.5) * 4
    np.testing.assert_allclose(ranks, [0, 1, 2.5, 3.5, 4, 4, 2], atol=1e-6)
    flags = encode_quantiles(features, np.int32([0]), np.full((1, 5), 3, np.float32))[:, 0]
    assert (flags != 0).tolist() == (features[:, 0] == 3).tolist()


def test_a_stored_model_predicts_the_blend_of_its_logits(rng, tmp_path):
    write_model(MODEL, tmp_path)
    stored = read_model(tmp_path)
    assert (stored.spec, stored.id) == (MODEL.spec, MODEL.id)
    summaries, times = ENCODER.summarize(create_windows(rng)[1]), np.full(30, NOW)
    vectors, features = np.float32(rng.standard_normal((30, 8))), MODEL.compute_features(summaries, times)
    odds = np.exp(0.6 * MODEL.compute_network_logits(vectors, features) + 0.4 * MODEL.compute_tree_logits(features))
    np.testing.assert_allclose(stored.predict(vectors, summaries, times), odds / odds.sum(axis=1)[:, None], rtol=1e-5)


def test_a_tree_with_a_cycle_is_rejected():
    nodes = MODEL.weights[trees.NODES].copy()
    nodes[0, 1] = 0
    with pytest.raises(ModelError, match="out of range"):
        Model(MODEL.spec, MODEL.weights | {trees.NODES: nodes})
