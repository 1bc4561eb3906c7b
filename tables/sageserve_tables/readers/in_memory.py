"""Graphs that are objects in this process. Their types are recognized by duck typing, so no library is imported."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from sageserve.errors import InvalidInputError
from sageserve_tables.readers import cells, headers
from sageserve_tables.readers.array_formats import decode_label_array, from_arrays
from sageserve_tables.readers.chunks import DenseData
from sageserve_tables.readers.table import translate_read_errors
from sageserve_tables.readers.table_files import TableFile

PYG_FIELDS = ("x", "edge_index", "edge_weight", "y", *headers.MASKS)


def to_table_files(tables: Any, name: str) -> list[TableFile]:
    """Convert one table, or a mapping from kinds to tables.

    The key of an edge table is (source, target) or (source, relation, target).
    """
    if tables is None:
        return []
    if not (isinstance(tables, Mapping) and all(map(_is_table, tables.values()))):
        contents = as_arrow(tables, name)
        return [TableFile(Path(name), contents=contents)] if contents.num_columns else []
    files = []
    for key, table in tables.items():
        kind = (key if isinstance(key, str) else f"{key[0]}:{key[-1]}").lower()
        relation = key[1] if not isinstance(key, str) and len(key) == 3 else ""
        files.append(TableFile(Path(f"{name} {kind}"), kind, contents=as_arrow(table, name), relation=relation))
    return files


def read_arrays(provided: Mapping[str, Any], numeric_labels: bool, ids: Any = None) -> DenseData:
    """The arrays have PyG's names. `x` may be a sparse matrix, and so may `edge_index`, as an adjacency matrix."""
    arrays = {name: _as_numpy(array) for name, array in provided.items() if array is not None}
    if scipy.sparse.issparse(arrays.get("edge_index")):
        adjacency = arrays["edge_index"].tocoo()
        present = adjacency.data != 0
        arrays["edge_index"] = np.stack(adjacency.coords)[:, present]
        if (adjacency.data[present] != 1).any():
            arrays["edge_weight"] = adjacency.data[present]
    if "edge_index" in arrays and not arrays["edge_index"].size:
        arrays["edge_index"] = np.empty((2, 0), np.int64)
    if missing := [name for name in ("x", "edge_index") if name not in arrays]:
        raise InvalidInputError(f"The graph has no {missing[0]}. It needs features, and edges.")
    try:
        return from_arrays(
            arrays, "the arrays", numeric_labels, None if ids is None else cells.to_text(pa.array(list(ids)))
        )
    except (ValueError, TypeError, IndexError) as error:
        raise InvalidInputError(f"The arrays do not fit together: {error}.") from None


def convert_networkx(graph: Any) -> tuple[pa.Table, pa.Table]:
    """Return a node table and an edge table, with a column for each attribute."""
    with translate_read_errors("The NetworkX graph"):
        nodes = _from_rows({**attributes, "id": str(node)} for node, attributes in graph.nodes(data=True))
        edge_rows = graph.edges(data=True)
        edges = _from_rows({**attributes, "source": str(a), "target": str(b)} for a, b, attributes in edge_rows)
    return nodes, edges if len(edges) else pa.table({"source": [], "target": []})


def convert_hetero_data(
    data: Any, directed: bool | None, numeric_labels: bool
) -> tuple[list[TableFile], list[TableFile]]:
    """Convert PyG's `HeteroData`. An edge type and its `rev_` counterpart become one undirected relation."""
    nodes, edges = _extract_hetero_tables(data, numeric_labels)
    pairs = {key: set(zip(table["source"].to_pylist(), table["target"].to_pylist())) for key, table in edges.items()}

    def find_reverse(key: tuple[str, ...]) -> tuple[str, ...] | None:
        reversed_pairs = {pair[::-1] for pair in pairs[key]}
        names = (f"rev_{key[1]}", key[1].removeprefix("rev_")) if key[0] != key[2] else (key[1],)
        return next((other for name in names if pairs.get(other := (key[2], name, key[0])) == reversed_pairs), None)

    reverses = {key: find_reverse(key) for key in edges}
    selected = [
        key
        for key, reverse in reverses.items()
        if not reverse or (key[1].startswith("rev_"), key) <= (reverse[1].startswith("rev_"), reverse)
    ]
    names = Counter(key[1] for key in selected)
    files = []
    for key in selected:
        (file,) = to_table_files({key: edges[key]}, "edges")
        name = key[1] if names[key[1]] == 1 else "_".join(key)
        files.append(file._replace(relation=name, directed=not reverses[key] if directed is None else directed))
    return to_table_files(nodes, "nodes"), files


def _extract_hetero_tables(
    data: Any, numeric_labels: bool
) -> tuple[dict[str, pa.Table], dict[tuple[str, ...], pa.Table]]:
    nodes, edges = {}, {}
    for kind in data.node_types:
        arrays = _extract_arrays(data[kind])
        columns: dict[str, Any] = {"id": np.arange(data[kind].num_nodes)}
        columns |= {mask: arrays[mask] for mask in headers.MASKS if mask in arrays}
        if "x" in arrays:
            columns["features"] = pa.FixedSizeListArray.from_arrays(arrays["x"].ravel(), arrays["x"].shape[1])
        if "y" in arrays:
            columns["label"] = arrays["y"].ravel() if numeric_labels else decode_label_array(arrays["y"], None)
        nodes[kind] = pa.table(columns)
    for edge_type in data.edge_types:
        arrays = _extract_arrays(data[edge_type])
        weights = {"weight": arrays["edge_weight"]} if "edge_weight" in arrays else {}
        edges[edge_type] = pa.table(dict(zip(("source", "target"), arrays["edge_index"])) | weights)
    return nodes, edges


def _extract_arrays(storage: Any) -> dict[str, Any]:
    return {name: _as_numpy(array) for name in PYG_FIELDS if (array := getattr(storage, name, None)) is not None}


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "columns") or isinstance(value, Mapping)


def as_arrow(table: Any, name: str) -> pa.Table:
    # A lazy frame has `collect`. The class is asked, since pandas also exposes each column as an attribute.
    if hasattr(type(table), "collect") or not (_is_table(table) or hasattr(table, "__arrow_c_stream__")):
        kind = type(table).__name__
        raise InvalidInputError(f"`{name}` is a {kind}; give a pandas, Polars or Arrow table that is in memory.")
    try:
        return _from_pandas(table) if hasattr(table, "reset_index") else pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidInputError(f"The table of {name} cannot be read: {error}.") from None


def _from_pandas(frame: Any) -> pa.Table:
    # An index that has a name is a column. One with none is row numbers, and must not become a feature.
    named = [level for level in frame.index.names if level is not None and level not in frame.columns]
    columns = (frame.reset_index(named) if named else frame).items()
    pairs = [(str(name), _from_series(series)) for name, series in columns]
    return pa.table([column for _, column in pairs], [name for name, _ in pairs])


def _from_series(series: Any) -> pa.Array:
    try:
        return pa.array(series.sparse.to_dense() if hasattr(series.dtype, "fill_value") else series)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # values of several types, which a file would hold as text
        return pa.array(series.astype("string"))


def _as_numpy(array: Any) -> Any:
    if scipy.sparse.issparse(array):
        return scipy.sparse.csr_array(array)
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def _from_rows(rows: Iterable[dict[Any, Any]]) -> pa.Table:
    listed = list(rows)
    names = dict.fromkeys(name for row in listed for name in row)
    return pa.table({str(name): [row.get(name) for row in listed] for name in names})
