"""GraphSAGE as the docs define it, in plain Python and float64, with no cache. It shares no code with the product."""

import copy
import math
from functools import cache

import numpy as np
import scipy.special

MASK = 2**64 - 1


@cache
def compute_siphash13(data):
    def rotate(word, bits):
        return (word << bits | word >> 64 - bits) & MASK

    def mix_state(v):
        for a, b, bits, turn in ((0, 1, 13, True), (2, 3, 16, False), (0, 3, 21, False), (2, 1, 17, True)):
            v[a] = v[a] + v[b] & MASK
            v[b] = rotate(v[b], bits) ^ v[a]
            v[a] = rotate(v[a], 32) if turn else v[a]

    v = [int.from_bytes(word, "big") for word in (b"somepseu", b"dorandom", b"lygenera", b"tedbytes")]
    padded = data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])
    for start in range(0, len(padded), 8):
        word = int.from_bytes(padded[start : start + 8], "little")
        v[3] ^= word
        mix_state(v)
        v[0] ^= word
    v[2] ^= 0xFF
    for _ in range(3):
        mix_state(v)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


def mix_word(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


@cache
def compute_priority(owner, neighbor, weight=1.0):
    word = mix_word(mix_word(compute_siphash13(owner.encode())) + compute_siphash13(neighbor.encode()) & MASK)
    return -math.log(((word >> 12) + 0.5) / 2**52) / float(np.float32(weight))


class ReferenceGraph:
    def __init__(self, directed=False):
        self.directed = directed
        self.features = {}
        self.sources = {}  # node -> {neighbour it draws from: weight}

    def copy(self):
        mirror = copy.copy(self)
        mirror.features, mirror.sources = dict(self.features), {node: dict(to) for node, to in self.sources.items()}
        return mirror

    def update(self, nodes=(), edges=(), remove_nodes=(), remove_edges=()):
        """`nodes` are (id, features or None, neighbours, weights or None), and `edges` (source, target[, weight])."""
        for node in remove_nodes:
            self.features.pop(node, None)
            self.sources.pop(node, None)
            for sources in self.sources.values():
                sources.pop(node, None)
        for source, target in remove_edges:
            for owner, neighbor in self._list_half_edges(source, target):
                self.sources.get(owner, {}).pop(neighbor, None)
        for node, features, _, _ in nodes:
            if features is not None:
                self.features[node] = np.asarray(features, np.float32)
                self.sources.setdefault(node, {})
        listed = [(n, node, w) for node, _, to, weights in nodes for n, w in zip(to, weights or [None] * len(to))]
        for source, target, *weight in [*listed, *edges]:
            for owner, neighbor in self._list_half_edges(source, target) if source != target else ():
                assert neighbor in self.features
                previous_weight = self.sources[owner].get(neighbor, 1.0)
                self.sources[owner][neighbor] = weight[0] if weight and weight[0] else previous_weight
        return self

    @property
    def edge_count(self):
        return sum(map(len, self.sources.values())) // (1 if self.directed else 2)

    def sample(self, node, fanout):
        sources = self.sources[node]
        return sorted(sources, key=lambda neighbor: compute_priority(node, neighbor, sources[neighbor]))[:fanout]

    def embed(self, model, nodes):
        weights = {name: value.astype(np.float64) for name, value in model.weights.items()}

        @cache
        def compute_state(node, level):
            if level == 0:
                return apply_steps(
                    model.spec.encoder, weights, "encoder.", scale_features(model, weights, self.features[node])
                )
            spec, prefix = model.spec.layers[level - 1], f"layers.{level - 1}."
            own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            below = [compute_state(neighbor, level - 1) for neighbor in self.sample(node, spec.fanout)]
            return apply_layer(spec, own, compute_state(node, level - 1), below)

        return np.array([compute_state(node, len(model.spec.layers)) for node in nodes])

    def embed_new(self, model, node, context=(), context_edges=()):
        return self.copy().update([*context], context_edges).update([node]).embed(model, [node[0]])[0]

    def _list_half_edges(self, source, target):
        return [(target, source)] if self.directed else [(target, source), (source, target)]


def scale_features(model, weights, features):
    values = (features.astype(np.float64)[weights["scaling.column"].astype(int)] - weights["scaling.center"]) * weights[
        "scaling.scale"
    ]
    return {"none": values, "unit_length": normalize(values), "clip": np.clip(values, -1, 1)}[model.spec.after_scaling]


def apply_steps(specs, weights, prefix, x, earlier_outputs=()):
    """`earlier_outputs` are the layer's own input, and before it whatever that carries."""
    for index, step in enumerate(specs):
        w = {
            name.rpartition(".")[2]: value
            for name, value in weights.items()
            if name.startswith(f"{prefix}steps.{index}.")
        }
        x = {
            "linear": lambda x, w: x @ w["weight"] + w["bias"],
            "affine": lambda x, w: x * w["scale"] + w["shift"],
            "layer_norm": lambda x, w: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w["scale"] + w["shift"],
            "unit_length": lambda x, w: normalize(x),
            "relu": lambda x, w: np.maximum(x, 0),
            "leaky_relu": lambda x, w, slope=step.slope: np.where(x > 0, x, slope * x),
            "elu": lambda x, w: np.where(x > 0, x, np.exp(x) - 1),
            "gelu": lambda x, w: x * scipy.special.ndtr(x),
            "tanh": lambda x, w: np.tanh(x),
            "residual": lambda x, w: x + earlier_outputs[-1],
            "carry_cat": lambda x, w: np.concatenate([x, *earlier_outputs]),
            "jump_cat": lambda x, w: np.concatenate([*earlier_outputs, x]),
            "carry_max": lambda x, w: np.concatenate([x, np.max(earlier_outputs, axis=0)]),
            "jump_max": lambda x, w: np.max([x, *earlier_outputs], axis=0),
        }[step.name](x, w)
    return x


def apply_layer(spec, weights, own, neighbors):
    own, carried = np.split(own, [spec.input_width])
    neighbors = [row[: spec.input_width] for row in neighbors]
    if own_count := {"gcn": 1, "selfgcn": 2}.get(spec.aggregator):
        total = np.mean([own] * own_count + neighbors, axis=0) @ weights["neighbor"]
    else:
        total = own @ weights["self"]
        if neighbors := [own, *neighbors] if spec.aggregator.startswith("self") else neighbors:
            total = (
                total
                + aggregate(spec.aggregator.removeprefix("self"), weights, np.array(neighbors)) @ weights["neighbor"]
            )
    total = apply_steps(spec.steps, weights, "", total + weights["bias"], [carried, own] if len(carried) else [own])
    total = normalize(total) if spec.normalize == "before_activation" else total
    total = np.maximum(total, 0) if spec.relu else total
    return normalize(total) if spec.normalize == "after_activation" else total


def aggregate(name, weights, rows):
    if name == "lstm":
        output = cell = np.zeros(len(weights["lstm_recurrent"]))
        for row in rows:
            gates = row @ weights["lstm_input"] + output @ weights["lstm_recurrent"] + weights["lstm_bias"]
            enter, forget, leave, _ = np.split(1 / (1 + np.exp(-gates)), 4)
            cell = forget * cell + enter * np.tanh(np.split(gates, 4)[3])
            output = leave * np.tanh(cell)
        return output
    if name.endswith("pool"):
        rows = np.maximum(rows @ weights["pool"] + weights["pool_bias"], 0)
    return rows.max(axis=0) if name.startswith("max") else rows.mean(axis=0)


def normalize(vector):
    return vector / (np.linalg.norm(vector) or 1)


def assert_same_vectors(actual, expected, tolerance=1e-5):
    """To `tolerance` of each vector's norm, which is the first promise."""
    actual, expected = np.atleast_2d(actual), np.atleast_2d(expected)
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=1)
    assert (errors <= tolerance * np.linalg.norm(expected, axis=1) + 1e-9).all(), f"errors up to {errors.max():g}"
