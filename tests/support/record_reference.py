"""Graphs of records and their models as the docs define them, in plain Python and float64, with no cache."""

import copy
import math
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.support.reference import MASK, aggregate, apply_steps, compute_priority, compute_siphash13, mix_word

SECOND = 10**6
FUTURE = 10**6


class View(NamedTuple):
    node: str | None
    time: int
    keep: int
    is_window: bool = False


class RecordReference:
    """Times are counters. A node is (id, values or None, time or None, [(relation, neighbour, weight, time)])."""

    def __init__(self, schema):
        self.schema = schema
        self.kinds = {kind.name: kind for kind in schema.kinds}
        self.relations = {relation.name: relation for relation in schema.relations}
        self.values, self.times, self.edges, self.newest = {}, {}, {}, None
        self.field_times = {}  # for each timed node, when each of its columns and keys was last written

    def copy(self):
        mirror = copy.copy(self)
        mirror.values, mirror.times, mirror.edges = dict(self.values), dict(self.times), dict(self.edges)
        mirror.field_times = dict(self.field_times)
        return mirror

    def update(self, nodes=(), edges=(), remove_nodes=(), remove_edges=(), as_of=None):
        """`edges` are (source, target, weight, relation, time)."""
        for source, target, _, name, _ in remove_edges:
            self.edges.pop(self._key(name, source, target), None)
        for node in remove_nodes:
            self.values.pop(node, None)
            self.times.pop(node, None)
            self.field_times.pop(node, None)
            self.edges = {key: value for key, value in self.edges.items() if node not in key[1:]}
        now, links = self.get_default_time() if as_of is None else as_of - 1, []
        for node in nodes:
            links += self._upsert(*node, now)
        links += [(name, s, t, weight, time and time * SECOND) for s, t, weight, name, time in edges]
        for name, source, target, weight, time in links:
            if source == target:
                continue
            for end in source, target:
                assert end in self.values or self.get_kind(end).implicit
                self.values.setdefault(end, {})
            key = self._key(name, source, target)
            if self.relations[name].accumulates:
                total, latest = self.edges.get(key, (0, -math.inf))
                latest = max(latest, now if time is None else time) if self.relations[name].timed else None
                self.edges[key] = float(np.float32(total) + np.float32(weight or 1)), latest
                if latest is not None:
                    self._move_clock(latest)
            elif not self.relations[name].timed:
                self.edges[key] = weight or self.edges.get(key, [1.0])[0], None
            elif (time := now if time is None else time) >= self.edges.get(key, (1, -math.inf))[1]:
                self.edges[key] = weight or 1.0, time
                self._move_clock(time)
        return self

    def _move_clock(self, time):
        """Tests give at most one time that is in the future."""
        if time < FUTURE * SECOND:
            self.newest = max(time, self.newest or time)

    def _upsert(self, node, values, time, listed, now):
        kind, time = self.get_kind(node), time and time * SECOND
        keys = {r.key_column: r for r in self.relations.values() if r.key_column and r.source == kind.name}
        if kind.timed and time is None:
            time = self.times.get(node, now)
        links = []
        for name, other, weight, own_time in listed:
            ends = (other, node) if self.get_kind(other).name == self.relations[name].source else (node, other)
            links.append((name, *ends, weight, own_time * SECOND if own_time else time))
        if kind.timed:
            written = self.field_times.get(node, {})
            values = {name: value for name, value in (values or {}).items() if written.get(name, time) <= time}
            self.field_times[node] = written | dict.fromkeys(values, time)
            time = max(time, self.times.get(node, time))
        keyed = []
        for column, relation in keys.items():
            held = [key for key in self.edges if key[:2] == (relation.name, node)]
            if column in (values or {}):
                expected = [f"{relation.target}:{values[column]}"] if values[column] else []
                keyed += [(relation.name, node, target, None, time) for target in expected]
                self.edges = {key: value for key, value in self.edges.items() if key not in held or key[2] in expected}
            elif time != self.times.get(node):
                keyed += [(*key, None, time) for key in held]
        merged = self.values.get(node, {}) | {name: value for name, value in (values or {}).items() if name not in keys}
        self.values[node] = {name: value for name, value in merged.items() if value is not None}
        if kind.timed:
            self.times[node] = time
            self._move_clock(time)
        return keyed + links

    def get_kind(self, node):
        return self.kinds[node.partition(":")[0]]

    def neighbors(self, node, side):
        """Each with its weight and its time."""
        relation = self.relations[side.removeprefix("rev_")]
        both = relation.source != relation.target or not relation.directed
        of_target = {s: v for (name, s, t), v in self.edges.items() if name == relation.name and t == node}
        of_source = {t: v for (name, s, t), v in self.edges.items() if name == relation.name and s == node}
        return of_target | of_source if both else of_source if side.startswith("rev_") else of_target

    def get_time(self, model, node, as_of=None):
        """The time as of which the node is answered."""
        is_event = self.get_kind(node).name in model.spec.event_kinds and node in self.times
        return as_of if as_of is not None else self.times[node] if is_event else self.get_default_time()

    def get_default_time(self):
        return 0 if self.newest is None else self.newest + 1

    def is_visible(self, view, relation, source, target, time):
        own, own_time = view.node, self.times.get(view.node)
        others = [self.times[end] for end in (source, target) if end != own and end in self.times]
        if own in (source, target) and own_time is not None and not view.is_window:
            if relation.key_column and source == own and max([time, *others]) <= own_time:
                return True
            if not relation.key_column and time == own_time and max(others, default=-math.inf) < own_time:
                return True
        ends = [self.times[end] for end in (source, target) if end in self.times]
        age_time = max(ends, default=None) if time is None else time
        if view.keep and age_time is not None and age_time < view.time - view.keep:
            return False
        return all(each < view.time for each in [*others, time] if each is not None)

    def sample(self, node, side, fanout, view=None):
        """Each member with its priority, or with its time and its weight's head start."""
        half_life, ranked = self.schema.half_life, []
        relation = self.relations[side.removeprefix("rev_")]
        for other, (weight, time) in self.neighbors(node, side).items():
            ends = (node, other) if self.get_kind(node).name == relation.source else (other, node)
            if view and not (
                self.is_visible(view, relation, *ends, time) and not (view.is_window and other == view.node)
            ):
                continue
            mark = order = compute_priority(node, other, weight)
            if time is not None:
                mark = time + int(half_life * math.log2(np.float32(weight)))
                order = int(half_life * math.log2(compute_priority(node, other))) - mark
            ranked.append((order, compute_siphash13(other.encode()), other, mark))
        return [entry[2:] for entry in sorted(ranked)[:fanout]]

    def list_window(self, model, node, window, length, as_of=None):
        """The members of one history window, each with its edge's time."""
        view, kinds = View(node, self.get_time(model, node, as_of), model.spec.keep), model.spec.kinds
        anchor, kind = node, kinds[window.kind]
        if window.key >= 0:
            if not (named := self.sample(node, kind.sides[window.key].name, 1, view)):
                return []
            anchor = named[0][0]
            kind = next(each for each in kinds if each.name == self.get_kind(anchor).name)
        side = kind.sides[window.side].name
        edges = self.neighbors(anchor, side)
        return [
            (other, edges[other][1]) for other, _ in self.sample(anchor, side, length, view._replace(is_window=True))
        ]

    def embed(self, model, nodes, as_of=None):
        spec, numbers = model.spec, {kind.name: number for number, kind in enumerate(model.spec.kinds)}
        weights = {name: value.astype(np.float64) for name, value in model.weights.items() if name != "vocabulary"}
        rows = {int(token): row for row, token in enumerate(model.weights.get("vocabulary", ()))}

        def get_weights(prefix, node):
            prefix += f".{numbers[self.get_kind(node).name]}." if len(numbers) > 1 else "."
            return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}

        def compute_message(node, level, view):
            """The sender's kind has the weights."""
            own, x = get_weights(f"layers.{level - 1}", node), compute_state(node, level - 1, view)
            if "pool" in own:
                return np.maximum(x @ own["pool"] + own["pool_bias"], 0)
            return x @ own["lstm_input"] + own["lstm_bias"] if "lstm_input" in own else x

        @cache
        def compute_state(node, level, view):
            if level == 0 and view:
                return compute_state(node, 0, None)
            kind = spec.kinds[numbers[self.get_kind(node).name]]
            if level == 0:
                scaling = get_weights("scaling", node)
                x = compute_inputs(kind, self.values[node], scaling["center"], scaling["scale"])
                x = apply_steps(spec.encoder, get_weights("encoder", node), "", x)
                for token, share in compute_tokens(kind.name, kind.columns, node, self.values[node]):
                    x = x + share * weights["tokens"][rows[token]] if token in rows else x
                return apply_steps(spec.after_tokens, get_weights("after_tokens", node), "", x)
            layer, own, reduced, summaries = spec.layers[level - 1], get_weights(f"layers.{level - 1}", node), [], []
            fanouts = [min(layer.fanout, side.max_fanout or 10**6) for side in kind.sides]
            samples = [self.sample(node, side.name, fanout, view) for side, fanout in zip(kind.sides, fanouts)]
            newest = max(
                (mark for side, sample in zip(kind.sides, samples) if side.timed for _, mark in sample), default=0
            )
            self_count = {"gcn": 1, "selfgcn": 2}.get(layer.aggregator, layer.aggregator.startswith("self"))
            for side, sample, fanout in zip(kind.sides, samples, fanouts):
                for window in (*side.windows, len(sample)):
                    members = [node] * self_count + [other for other, _ in sample[:window]]
                    messages = [compute_message(member, level, view) for member in members]
                    if side.weight_exponent and sample and "mean" in layer.aggregator:
                        edges = self.neighbors(node, side.name)
                        strengths = np.array([edges[other][0] for other, _ in sample[:window]]) ** side.weight_exponent
                        messages[self_count:] = messages[self_count:] * (strengths / strengths.mean())[:, None]
                    reduced += reduce_messages(layer, own, messages)
                if side.summarized:
                    summaries += summarize_sample(
                        spec, side, [mark for _, mark in sample], len(sample) == fanout, newest
                    )
            below = compute_state(node, level - 1, view)
            terms = {"self": below, "neighbor": reduced, "summaries": summaries}
            x = own["bias"] + sum(np.array(values) @ own[name] for name, values in terms.items() if name in own)
            return apply_steps(layer.all_steps, own, "", x, [below])

        views = [
            View(node if node in self.times else None, self.get_time(model, node, as_of), spec.keep) for node in nodes
        ]
        return np.array([compute_state(node, len(spec.layers), view) for node, view in zip(nodes, views)])

    def _key(self, name, source, target):
        relation = self.relations[name]
        alike = relation.source == relation.target and not relation.directed
        return (name, *sorted((source, target))) if alike else (name, source, target)


def reduce_messages(layer, weights, messages):
    width = layer.hidden_width or layer.input_width
    if not messages:
        return [0.0] * width
    if layer.aggregator == "lstm":
        identity = {"lstm_input": np.eye(4 * width), "lstm_bias": 0}
        return list(aggregate("lstm", weights | identity, messages))
    return list(np.max(messages, axis=0) if "max" in layer.aggregator else np.mean(messages, axis=0))


def summarize_sample(spec, side, marks, is_full, newest):
    def encode_thermometer(level):
        return np.clip(level - np.arange(12), 0, 1)

    degree = len(marks)
    if is_full and not side.timed:
        degree = max(degree, degree / (1 - math.exp(-marks[-1])) - 1)
    parts = [encode_thermometer(math.log2(1 + degree))]
    if side.timed:
        ages = [encode_thermometer(math.log2(1 + (newest - mark) / spec.age_unit) / spec.age_step) for mark in marks]
        parts += [np.mean(ages, axis=0) if ages else np.zeros(12), *[*ages, np.ones(12), np.ones(12)][:2]]
    return np.concatenate(parts).tolist()


def compute_inputs(kind, values, center, scale):
    row = []
    for column in kind.columns:
        span, value = slice(len(row), len(row) + column.width), values.get(column.name)
        scaled = np.zeros(column.width)
        filled = column.median if value is None else value
        if filled is not None and column.width:
            scaled = (np.asarray(filled, np.float64) - center[span]) * scale[span]
        row += [*(np.clip(scaled, -1, 1) if column.clipped else scaled), *[value is None] * column.flags_missing]
    return np.array(row or [0.0], np.float64)


def compute_tokens(kind, columns, node, values):
    """Each with its weight."""

    def token(column, word):
        return mix_word(compute_siphash13(f"{kind}:{column.lower()}".encode()) + mix_word(word) & MASK)

    found = [(token("", compute_siphash13(node.encode())), 1)]
    for column in columns:
        value = values.get(column.name)
        if column.type in ("category", "list", "text") and value:
            words = {"category": [value], "list": value}.get(column.type) or re.findall("[a-z0-9]+", value.lower())
            found += [(token(column.name, hash_word(word)), len(words) ** -0.5) for word in words]
    return found


def hash_word(word):
    state = 0
    for byte in word.encode():
        state = (state ^ byte) * 0x100000001B3 + 1 & MASK
    return state
