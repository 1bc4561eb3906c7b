"""Answers a `Query` with one pipeline for each shard."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice, repeat
from typing import Any

from sageserve_graph_store.backends.redis.layout import GraphKeys, Layout, Partition
from sageserve_graph_store.backends.redis.shards import RoutedCommand, Shards
from sageserve_graph_store.store import Pair, Query, Reply

_KEYS_PER_COMMAND = 5000
# One command and one reply for many half-edges cost Python far less than a ZSCORE for each.
_READ_SCORES_SCRIPT = """#!lua flags=no-writes
local scores = {}
for i = 1, #KEYS do scores[i] = redis.call('ZSCORE', KEYS[i], ARGV[i]) end
return scores"""
_MIN_SCORES_PER_SCRIPT = 16
_MAX_SCORES_PER_SCRIPT = 1000


def run_query(
    shards: Shards, keys: GraphKeys, layout: Layout, query: Query, probes: Sequence[RoutedCommand] = ()
) -> tuple[Reply, dict[Partition, bytes | None]]:
    """Return the reply, and the version of each partition that was read. `probes` are sent only for their errors."""
    exists, features = _group_ids(layout, query.exists), _group_ids(layout, query.features)
    degree_partitions, sample_partitions = layout.get_partitions(query.degrees), layout.get_partitions(query.samples)
    edge_partitions = layout.get_partitions([node for node, _ in query.ends])
    involved = list(
        {*(partition for partition, _ in exists + features), *degree_partitions, *sample_partitions, *edge_partitions}
    )
    prefix_field = Partition._fields.index("outgoing" if query.outgoing else "incoming")

    commands: list[RoutedCommand] = [(p.slot, ("HGET", p.state, "version")) for p in involved]
    commands += [(p.slot, ("SMISMEMBER", p.ids, *[query.exists[i] for i in indices])) for p, indices in exists]
    commands += [(p.slot, ("MGET", *[p.features + query.features[i] for i in indices])) for p, indices in features]
    commands += [(p.slot, ("ZCARD", p.incoming + node)) for p, node in zip(degree_partitions, query.degrees)]
    commands += [
        (p.slot, ("ZRANGE", p[prefix_field] + node, *span))  # type: ignore[operator]
        for p, node, span in zip(sample_partitions, query.samples, _build_range_arguments(query))
    ]
    # On a Cluster, a script with several keys would wait while their slot moves.
    uses_script = (
        len(query.ends) >= _MIN_SCORES_PER_SCRIPT and shards.allows_cross_slot_scripts and len(layout.partitions) == 1
    )
    score_commands = _build_score_commands(query.ends, edge_partitions, prefix_field, uses_script)
    commands += score_commands
    if query.receipts:
        commands.append((keys.slot, ("HMGET", keys.receipts, *query.receipts)))

    replies = iter(shards.run([*commands, *probes])[: len(commands)])
    versions = dict(zip(involved, replies))
    reply = Reply(
        exists=list(map(bool, _merge_grouped_replies(exists, replies, len(query.exists)))),
        features=_merge_grouped_replies(features, replies, len(query.features)),
        degrees=list(islice(replies, len(degree_partitions))),
        samples=list(islice(replies, len(sample_partitions))),
    )
    score_replies = islice(replies, len(score_commands))
    scores = chain.from_iterable(score_replies) if uses_script else score_replies
    reply.ends = [None if score is None else int(float(score)) for score in scores]
    reply.receipts = next(replies, [])
    if query.with_scores:
        reply.scores = [int(float(score)) for sample in reply.samples for score in sample[1::2]]
        reply.samples = [sample[::2] for sample in reply.samples]
    return reply, versions


def _build_score_commands(
    ends: Sequence[Pair], partitions: list[Partition], prefix_field: int, uses_script: bool
) -> list[RoutedCommand]:
    if not uses_script:
        return [
            (p.slot, ("ZSCORE", _build_set_key(p, prefix_field, node), neighbor))
            for p, (node, neighbor) in zip(partitions, ends)
        ]
    slot, prefix = partitions[0].slot, _build_set_key(partitions[0], prefix_field, b"")
    pages = (zip(*page) for page in batched(ends, _MAX_SCORES_PER_SCRIPT, strict=False))
    return [
        (slot, ("EVAL", _READ_SCORES_SCRIPT, len(nodes), *[prefix + node for node in nodes], *neighbors))
        for nodes, neighbors in pages
    ]


def _build_range_arguments(query: Query) -> Iterable[tuple[object, ...]]:
    """For each sample, the arguments of ZRANGE that follow its key."""
    scores = [b"WITHSCORES"] if query.with_scores else []
    if query.lowest_scores:
        page = "BYSCORE", "LIMIT", query.skip, query.depth, *scores
        return ((min_score, "+inf", *page) for min_score in query.lowest_scores)
    return repeat((b"%d" % query.skip, b"%d" % (query.skip + query.depth - 1), *scores))


def _build_set_key(partition: Partition, prefix_field: int, node: bytes) -> bytes:
    return partition[prefix_field] + node  # type: ignore[operator, return-value]


def _group_ids(layout: Layout, ids: Sequence[bytes]) -> list[tuple[Partition, Sequence[int]]]:
    return [
        (partition, indices[start : start + _KEYS_PER_COMMAND])
        for partition, indices in layout.group_by_partition(ids).items()
        for start in range(0, len(indices), _KEYS_PER_COMMAND)
    ]


def _merge_grouped_replies(
    groups: list[tuple[Partition, Sequence[int]]], replies: Iterator[Any], count: int
) -> list[Any]:
    if len(groups) == 1:
        return list(next(replies))
    values: list[Any] = [None] * count
    for (_, indices), reply in zip(groups, replies):
        for index, value in zip(indices, reply):
            values[index] = value
    return values
