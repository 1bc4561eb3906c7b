"""The rows and links that name an unknown node, and the error for them."""

from typing import NamedTuple

import numpy as np

from sageserve.errors import NotFoundError, quote
from sageserve_graph_store.mutation import Mutation
from sageserve_graph_store.resolver.resolve import Delta
from sageserve_graph_store.resolver.workspace import NONE
from sageserve_graph_store.schema import Schema


class FieldNames(NamedTuple):
    """What a request calls its rows, its links, and the setting that skips unknown ones."""

    rows: str
    links: str
    skip_setting: str


def list_skipped(mutation: Mutation, delta: Delta, group_index: int) -> tuple[list[int], list[int]]:
    """Return indices into the group's rows, and into its `Edits.list_links()`."""
    group = mutation.groups[group_index]
    links = slice(group["row_links_start"], group["links_end"])
    is_skipped_row = delta.row_states["scope"][group["rows_start"] : group["rows_end"]] == NONE
    is_skipped_link = delta.unknown_endpoints[links][~mutation.links["is_key_only"][links]]
    return np.flatnonzero(is_skipped_row).tolist(), np.flatnonzero(is_skipped_link).tolist()


def describe_required_input(schema: Schema, kind: int) -> str:
    """Return what a node of this kind must be given to come into existence."""
    if schema.is_dense:
        return "`features`"
    return "neighbours" if schema.kinds[kind].name in schema.featureless_kinds else "values"


def create_unknown_node_error(
    schema: Schema, mutation: Mutation, delta: Delta, group_index: int, names: FieldNames
) -> NotFoundError:
    """Return the error for the group's first skipped row, or else for its first skipped link."""
    group = mutation.groups[group_index]
    rows = mutation.rows[group["rows_start"] : group["rows_end"]]

    def describe_row(index: int) -> str:
        return f"{names.rows}[{index}] ({quote(delta.ids.get(rows[index]['node']))})"

    if skipped_rows := list_skipped(mutation, delta, group_index)[0]:
        required = describe_required_input(schema, rows[skipped_rows[0]]["kind"])
        return NotFoundError(f"{describe_row(skipped_rows[0])} is not in the graph. Give its {required} to add it.")
    index = group["row_links_start"] + np.flatnonzero(delta.unknown_endpoints[group["row_links_start"] :])[0]
    if index < group["links_start"]:
        owner = describe_row(int(np.searchsorted(rows["links_end"], index, "right")))
    else:
        owner = f"{names.links}[{index - group['links_start']}]"
    missing = delta.ids.get(delta.unknown_endpoints[index] - 1)
    return NotFoundError(
        f"{owner} links to {quote(missing)}, which is not in the graph. Add it, or set `{names.skip_setting}`."
    )
