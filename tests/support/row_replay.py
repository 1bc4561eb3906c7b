"""Random tables with row versions, and what a server would hold had their rows been applied in time order."""

import math
from collections import defaultdict

import pandas as pd

from sageserve import api
from tests.support.reference import compute_priority, compute_siphash13

LAST_TIME = 9
KEYS = {"customer": {"plan": "plan", "referrer": "customer"}, "order": {"buyer": "customer"}}


def create_tables(rng):
    """Times are counters with many ties. A customer's rows are in three tables, two of which lack some columns."""

    def draw_times(count):
        return (1 + rng.permutation(LAST_TIME)[:count]).tolist()

    def draw_key(prefix, count):
        return None if rng.random() < 0.2 else f"{prefix}{rng.integers(count)}"

    tables = defaultdict(list)
    for index in range(6):
        for time in draw_times(rng.integers(1, 6)):
            balance = None if rng.random() < 0.2 else rng.integers(100) + 0.5
            values = {"balance": balance, "plan": draw_key("p", 3), "referrer": draw_key("c", 6), "age": time + 0.5}
            table, columns = [("full", values), ("balances", ["balance"]), ("ages", ["age"])][rng.integers(3)]
            keys = {name: values[name] for name in KEYS["customer"]}
            tables[table].append({"id": f"c{index}", "at": time, **keys} | {name: values[name] for name in columns})
    for table, columns in ("full", ["balance", "age"]), ("balances", ["balance"]), ("ages", ["age"]):
        keys = {"plan": "p0", "referrer": "c0"}
        tables[table].append({"id": f"{table}", "at": 1, **keys} | dict.fromkeys(columns, 0.5))
    for index in range(10):
        tables["orders"].append({"id": f"o{index}", "at": draw_times(1)[0], "buyer": draw_key("c", 6), "total": index})
    for _ in range(8):
        pair = {"source": f"c{rng.integers(6)}", "target": f"o{rng.integers(10)}"}
        tables["views"] += [pair | {"at": time} for time in draw_times(rng.integers(1, 4))]
        tables["likes"].append({"source": f"c{rng.integers(6)}", "target": f"o{rng.integers(10)}"})
    return tables


def to_graph(tables, **options):
    frames = {name: pd.DataFrame(rows).sample(frac=1, random_state=0) for name, rows in tables.items()}
    files = {"customer": [frames[name] for name in ("full", "balances", "ages")], "order": frames["orders"]}
    endpoints = {"source": "customer", "target": "order"}
    return api.Graph.from_layout(
        {
            "nodes": {kind: {"file": files[kind], "id": "id", "time": "at", "links": KEYS[kind]} for kind in KEYS},
            "edges": {
                "views": {"file": frames["views"], "time": "at", **endpoints},
                "likes": {"file": frames["likes"], **endpoints},
            },
        },
        **options,
    )


class Replay:
    """The rows and edges that `seed` sees as of `time`. With `sees_own_row`, that includes its row of that time."""

    def __init__(self, tables, seed, time, keep, sees_own_row):
        self.values, self.times = defaultdict(dict), defaultdict(lambda: -math.inf)
        rows = [("customer", row) for name in ("full", "balances", "ages") for row in tables[name]]
        for kind, row in sorted(rows + [("order", row) for row in tables["orders"]], key=lambda pair: pair[1]["at"]):
            node = f"{kind}:{row['id']}"
            is_first = node not in self.times
            if row["at"] < time or (row["at"] == time and (is_first or (node == seed and sees_own_row))):
                self.values[node] |= {name: value for name, value in row.items() if name not in ("id", "at")}
                self.times[node] = row["at"]
            elif is_first:
                self.times[node] = row["at"]
        own_time = self.times[seed] if seed in self.values else None

        def is_visible(source, target, edge_time, is_key):
            times = [self.times[node] for node in (source, target) if node != seed]
            if seed in (source, target) and own_time is not None:
                is_own_key = is_key and source == seed and times[0] <= own_time
                if is_own_key or (not is_key and edge_time == own_time and times[0] < own_time):
                    return True
            age_time = max(self.times[source], self.times[target]) if edge_time is None else edge_time
            return max(*times, edge_time or 0) < time and not (keep and age_time < time - keep)

        edges = {
            (f"{node.partition(':')[0]}.{column}", node, f"{kind}:{values[column]}"): self.times[node]
            for node, values in self.values.items()
            for column, kind in KEYS[node.partition(":")[0]].items()
            if values[column]
        }
        for relation in "views", "likes":
            for row in sorted(tables[relation], key=lambda row: row.get("at", 0)):
                source, target, edge_time = f"customer:{row['source']}", f"order:{row['target']}", row.get("at")
                if (edge_time or 0) < time or is_visible(source, target, edge_time, is_key=False):
                    edges[relation, source, target] = edge_time
        self.edges = {
            (relation, source, target): edge_time
            for (relation, source, target), edge_time in edges.items()
            if source != target and is_visible(source, target, edge_time, is_key="." in relation)
        }

    def get_cells(self, node):
        keys = KEYS.get(node.partition(":")[0], ())
        return {name: value for name, value in self.values[node].items() if value is not None and name not in keys}

    def sample_side(self, node, relation, is_source, fanout):
        ranked = []
        for (name, source, target), time in self.edges.items():
            if name == relation and node == (source if is_source else target):
                other = target if is_source else source
                priority = compute_priority(node, other, 1.0) if time is None else -time
                ranked.append((priority, compute_siphash13(other.encode()), other))
        return [other for *_, other in sorted(ranked)[:fanout]]
