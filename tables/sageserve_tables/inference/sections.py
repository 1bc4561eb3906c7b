"""Deciding whether a table holds nodes, edges or labels, and converting its inferred roles to a section."""

from collections.abc import Sequence

from sageserve_tables.config import CompositeLink, EdgeSection, NodeSection, TaskSection
from sageserve_tables.inference import names, times
from sageserve_tables.inference.candidates import Candidate, Column, Key, format_key, join_keys
from sageserve_tables.inference.links import LinkFinder, is_declared_edge_table, list_free_columns
from sageserve_tables.options import DataOptions
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.time_columns import find_time_column, is_numeric

_MAX_INTEGER_CLASSES = 20
_SPLIT_VALUE = rf"(?i)^\s*({'|'.join(filter(str.isalpha, cells.SPLITS))})\s*$"
_ACTOR_KINDS = ("user", "customer", "member", "client", "visitor", "buyer", "person")


def find_task_key(table: Candidate, finder: LinkFinder) -> Key | None:
    """Return the key of a table that has nothing but one key, a label, and perhaps a time and a split.

    A table that is named after labels may have other columns too.
    """
    if not table.label or finder.is_referenced(table) or not table.links:
        return None
    key = max(table.links, key=len)
    has_other_columns = _list_other_columns(table, [key]) or len(times.list_date_columns(table)) > 1
    is_named_labels = "label" in table.kind and len(table.links) == 1
    return key if is_named_labels or not has_other_columns else None


def find_edge_keys(table: Candidate, finder: LinkFinder, options: DataOptions) -> list[Key] | None:
    """Return the source and the target if the table holds edges. An edge has no columns, so few may be lost.

    A table of pairs that cannot be edges has both keys added to its links.
    """
    id_columns = [(column,) for column in list_free_columns(table) if column.header.is_id]
    keys = sorted([*table.links, *id_columns], key=lambda key: key[-1].header.column_index)
    keys = [key for key in keys if not any(set(key) < set(other) for other in keys)]
    endpoints: list[Key] = [(column,) for column in table.endpoints]
    if is_declared_edge_table(table, options):
        named = [key for key in keys if key[0].header.is_id] if table.table.has_header else []
        leading: list[Key] = [(column,) for column in table.columns]
        return endpoints or (named if len(named) > 1 else leading)[:2]
    is_pair_id = len(keys) == 2 and set(table.id) == {*keys[0], *keys[1]}
    if "nodes" in table.words or (table.id and not is_pair_id) or finder.is_referenced(table):
        return None
    is_labelled = table.split or (table.label and (not endpoints or table.label.profile.distinct_count <= 2))
    if endpoints or len(keys) != 2:
        return None if is_labelled else endpoints or None
    # Where names are trusted, loading reports a blank end.
    has_blank_ends = not finder.trusts_names and any(map(_has_null_or_list, keys))
    has_repeated_id = any(names.is_generic_id(key[0].header) for key in keys)
    if not (is_labelled or has_blank_ends or has_repeated_id or len(_list_other_columns(table, keys)) > 1):
        return keys
    for key in (key for key in keys if key not in table.links):
        finder.link_featureless(table, key[0])
    return None


def create_task_section(table: Candidate, key: Key) -> TaskSection:
    assert table.label
    section = TaskSection(table.name or "labels", table.source.files, kind=table.links[key].kind, id=format_key(key))
    section.label = table.label.header.raw_name
    section.time = table.time.header.raw_name if table.time else None
    section.split = table.split.header.raw_name if table.split else None
    if is_numeric(table.label.profile) and table.label.profile.distinct_count > _MAX_INTEGER_CLASSES:
        section.predict = "number"
    return section


def create_edge_section(table: Candidate, keys: list[Key], finder: LinkFinder, is_only_table: bool) -> EdgeSection:
    source, target = (_infer_endpoint_kind(table, key, finder) for key in keys)
    if target in _ACTOR_KINDS and source not in _ACTOR_KINDS and table.table.has_header and not table.endpoints:
        source, target, keys = target, source, keys[::-1]  # a recommender ranks the targets
    has_names = any(each.header.type == "type" or each.header.key in headers.RELATIONS for each in table.columns)
    name = "" if has_names or (is_only_table and source == target) else table.name
    section = EdgeSection(name, table.source.files, source=source, target=target)
    if table.table.has_header:
        section.source_column, section.target_column = map(format_key, keys)
    return section


def create_node_section(table: Candidate) -> NodeSection:
    section = NodeSection(table.kind, table.source.files, id=format_key(table.id))
    section.label = table.label.header.raw_name if table.label else None
    if table.split and table.split.profile.compute_match_share(_SPLIT_VALUE) < 0.5:
        section.split = ""
    for key, link in sorted(table.links.items(), key=lambda item: item[0][-1].header.column_index):
        columns = format_key(key)
        section.links[get_link_name(table, key)] = (
            link.kind if isinstance(columns, str) else CompositeLink(link.kind, columns)
        )
    parts = {part for key in (table.id, *table.links) for part in key}
    for column in list_free_columns(table):
        if names.is_key_name(column.header) and column not in parts and column is not table.time:
            is_code = column.profile.type == "number" and names.is_code_name(column.header)
            if is_code or (column.header.is_id and column.profile.type == "category"):
                (section.ignore if is_code and column.is_unique else section.categories).append(column.header.raw_name)
    return section


def get_link_name(table: Candidate, key: Key) -> str:
    """Return the key's column. A composite key is named after its target, unless that name is taken."""
    if len(key) == 1:
        return key[0].header.raw_name
    name = table.links[key].kind
    is_repeated = sum(len(other) > 1 and link.kind == name for other, link in table.links.items()) > 1
    return "_".join([*(part.header.key for part in key), "key"]) if is_repeated or table.find_column(name) else name


def find_inherited_times(tables: Sequence[Candidate], finder: LinkFinder) -> dict[Candidate, str]:
    """Return KEY.COLUMN for each table with no time whose rows belong to timed rows, as lines belong to orders."""
    origins = {table: (table, table.time) for table in tables if table.time}
    settings = {}
    for _ in tables:  # bounds the length of a chain of parents
        for table in (table for table in tables if table not in origins):
            is_referenced = finder.is_referenced(table)
            parents = {
                key: parent
                for key, (_, parent) in table.links.items()
                if parent and parent in origins and not _has_null_or_list(key)
                # An entity does not date from the entity that it belongs to.
                if not is_referenced or (parent.links and not times.list_date_columns(table))
            }
            ranks = {
                key: (bool(each.links), times.compute_median_time(*origins[each])) for key, each in parents.items()
            }
            if key := max(ranks, key=ranks.__getitem__, default=None):
                origins[table] = origins[parents[key]]
                settings[table] = f"{get_link_name(table, key)}.{origins[table][1].header.raw_name}"
    return settings


def _has_null_or_list(key: Key) -> bool:
    return any(cells.is_list(part.profile.sample) for part in key) or join_keys(key).null_count > 0


def _list_other_columns(table: Candidate, keys: Sequence[Key]) -> list[Column]:
    """Return the columns with values that are not among `keys`, and have no role such as the time or the weight."""
    used = {*table.reserved, *times.list_date_columns(table), *(part for key in keys for part in key)}
    counter = find_time_column([column.profile for column in table.columns])
    return [
        column
        for column in table.columns
        if column not in used and column.profile is not counter and len(column.profile.non_blank)
        if not (column.header.is_index or column.header.key in (*headers.WEIGHTS, *headers.RELATIONS))
    ]


def _infer_endpoint_kind(table: Candidate, key: Key, finder: LinkFinder) -> str | None:
    """Return None if the ids have no kind, or have it as their prefix. Being an edge's end is evidence of a key."""
    if (link := table.links.get(key)) and link.parent:
        return link.kind or None
    if table.table.has_header and not table.endpoints:
        if not link:
            finder.link_featureless(table, key[0])
        if link := table.links.get(key):
            return link.kind
        if key[0].header.is_id:
            return f"{table.kind}_{names.infer_target_name(key[0].header)}"
    if key[0].profile.compute_match_share(r"^\s*\w+:") > 0.5:
        return None
    matches = [each for each in finder.references if each.key == key and each.is_loadable]
    best = max(matches, key=lambda each: each.score, default=None)
    return best.parent.kind or None if best else finder.default_kind
