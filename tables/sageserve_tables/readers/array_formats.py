"""Graphs that come as arrays: .npz archives, and the GraphSAGE paper's own files. Nothing is unpickled."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from sageserve.errors import InvalidInputError, quote
from sageserve_tables.dataset import TEST, TRAIN, UNUSED, VAL
from sageserve_tables.readers.chunks import (
    DenseData,
    EdgeChunk,
    LabelCells,
    NodeChunk,
    to_flagged_label_lists,
    to_label_lists,
)

_VALUES_PER_CHUNK = 2**21
_EDGES_PER_CHUNK = 2**18
_CSR_PARTS = ("data", "indices", "indptr")


def read_array(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError, EOFError:
        raise InvalidInputError(f"{path} is not a .npy file of plain numbers. Pickled arrays are never read.") from None
    return _require_matrix(array, str(path))


def read_npz(path: Path, numeric_labels: bool) -> DenseData:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return from_arrays(arrays, str(path), numeric_labels)
    except KeyError as error:
        expected = "x and edge_index, or the CSR arrays attr_* and adj_*"
        raise InvalidInputError(f"{path}: {error.args[0]}. Expected {expected}.") from None
    except (ValueError, TypeError, IndexError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"{path} is not an .npz of plain arrays that fit together: {error}") from None


def read_paper_files(graph_path: Path, numeric_labels: bool) -> DenseData:
    """PREFIX-G.json, PREFIX-id_map.json, PREFIX-feats.npy and, if it is there, PREFIX-class_map.json."""
    prefix = str(graph_path)[: -len("G.json")]
    try:
        graph = _read_json(graph_path)
        rows = _read_json(Path(f"{prefix}id_map.json"))
        names = [str(node["id"]) for node in graph["nodes"]]
        if missing := next((name for name in names if name not in rows), None):
            raise InvalidInputError(f"{prefix}id_map.json has no row for the node {quote(missing)}.")
        features = read_array(Path(f"{prefix}feats.npy"))[[rows[name] for name in names]]
        split = np.array([_get_paper_split(node) for node in graph["nodes"]], np.int8)
        labels = LabelCells(split=split)
        if (class_path := Path(f"{prefix}class_map.json")).exists():
            classes = _read_json(class_path)
            unlabelled = np.full(np.shape(next(iter(classes.values()))), np.nan).tolist()
            values = np.array([classes.get(name, unlabelled) for name in names])
            labels = _to_label_cells(values, None, numeric_labels)._replace(split=split)
        links = graph["links" if "links" in graph else "edges"]
        endpoints = [[link[end] for link in links] for end in ("source", "target")]
        by_position = "links" in graph and _has_positional_endpoints(graph_path, names, *endpoints)
        ids = pa.array(names, pa.string())
        sources, targets = (
            ids.take(pa.array(c, pa.int64())) if by_position else pa.array(map(str, c), pa.string()) for c in endpoints
        )
    except (KeyError, TypeError, IndexError, ValueError, StopIteration) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InvalidInputError(f"{prefix}* are not in the GraphSAGE paper's format ({cause}).") from None

    def iter_chunks() -> Iterator[NodeChunk | EdgeChunk]:
        yield from _iter_node_chunks(str(graph_path), ids, features, labels)
        yield EdgeChunk(str(graph_path), np.arange(len(sources)), sources, targets)

    used_columns = {"features": f"{prefix}feats.npy"} | ({"label": str(class_path)} if class_path.exists() else {})
    return DenseData(features.shape[1], (), iter_chunks(), graph.get("directed") or None, used_columns)


def _has_positional_endpoints(path: Path, names: list[str], sources: list[Any], targets: list[Any]) -> bool:
    """The paper's NetworkX version wrote endpoints as indices into the node list. Later versions write ids."""
    endpoints = set(sources + targets)
    if not all(isinstance(end, int) and 0 <= end < len(names) for end in endpoints):
        return False
    positions = {name: position for position, name in enumerate(names)}
    if any(str(end) not in positions for end in endpoints) or all(positions[str(end)] == end for end in endpoints):
        return True
    # Both interpretations are valid. NetworkX sorts links by source, which may rule one out.
    sources_as_ids = [positions[str(source)] for source in sources]
    fits_positions, fits_ids = (reading == sorted(reading) for reading in (sources, sources_as_ids))
    if fits_positions == fits_ids:
        raise InvalidInputError(
            f"{path}: the ends of its links could be ids, or positions in the list of nodes. "
            'If they are ids, rename "links" to "edges".'
        )
    return fits_positions


def from_arrays(arrays: Any, file: str, numeric_labels: bool, ids: pa.Array | None = None) -> DenseData:
    """The arrays are named as in an .npz archive. With no `ids`, a node's id is its row number."""

    def find_array(*names: str) -> str | None:
        return next((name for name in names if name in arrays), None)

    def read_csr(stem: str) -> Any:
        stem = f"{stem}_matrix." if f"{stem}_matrix.data" in arrays else f"{stem}_"
        matrix = scipy.sparse.csr_array(
            tuple(arrays[stem + split_index] for split_index in _CSR_PARTS), arrays[f"{stem}shape"]
        )
        matrix.check_format()
        return matrix

    dense = find_array("x", "attr_matrix")
    sparse_edges = "edge_index" not in arrays and find_array("adj_data", "adj_matrix.data")
    features = _require_matrix(arrays[dense], file) if dense else read_csr("attr")
    weights = None
    if sparse_edges:
        adjacency = read_csr("adj").tocoo()
        adjacency.eliminate_zeros()
        edges = np.stack(adjacency.coords)
        weights = None if (adjacency.data == 1).all() else adjacency.data
    else:
        edges = arrays["edge_index"]
        weights = arrays.get("edge_weight")
        edges = edges.T if edges.shape[0] != 2 else edges
    count = features.shape[0]
    label_name = find_array("y", "labels")
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise ValueError("edge_index must be whole numbers in 2 rows")
    if (weights is not None and weights.shape != edges.shape[1:]) or (label_name and len(arrays[label_name]) != count):
        raise ValueError("there must be one weight for each edge, and one label for each node")
    labels = (
        _to_label_cells(arrays[label_name], _read_class_names(arrays), numeric_labels) if label_name else LabelCells()
    )
    split = np.full(count, UNUSED, np.int8) if "train_mask" in arrays else None
    for split_index, name in (TRAIN, "train_mask"), (VAL, "val_mask"), (TEST, "test_mask"):
        if split is not None and name in arrays:
            split[arrays[name].reshape(count, -1)[:, 0].astype(bool)] = split_index

    if ids is not None and (len(ids) != count or (edges.size and not 0 <= edges.min() <= edges.max() < count)):
        raise ValueError("there must be one id for each node, and the edges must be row numbers")
    get_ids = _as_ids if ids is None else ids.take

    def iter_chunks() -> Iterator[NodeChunk | EdgeChunk]:
        yield from _iter_node_chunks(file, get_ids(np.arange(count)), features, labels._replace(split=split))
        for start in range(0, edges.shape[1], _EDGES_PER_CHUNK):
            page = slice(start, start + _EDGES_PER_CHUNK)
            sources, targets = map(get_ids, edges[:, page])
            page_weights = None if weights is None else weights[page].astype(np.float32)
            yield EdgeChunk(file, np.arange(start, start + len(sources)), sources, targets, page_weights)

    used_columns = {"id": "the row numbers" if ids is None else "ids", "features": dense or "attr_*"} | (
        {"label": label_name} if label_name else {}
    )
    return DenseData(features.shape[1], (), iter_chunks(), used_columns=used_columns)


def _iter_node_chunks(file: str, ids: pa.Array, features: Any, labels: LabelCells) -> Iterator[NodeChunk]:
    size = 1 + _VALUES_PER_CHUNK // max(1, features.shape[1])
    for page in (slice(start, start + size) for start in range(0, len(ids), size)):
        rows = features[page].toarray() if scipy.sparse.issparse(features) else features[page]
        page_labels = LabelCells(*(None if column is None else column[page] for column in labels))
        with np.errstate(over="ignore"):
            values = rows.astype(np.float32)
        yield NodeChunk(file, np.arange(page.start, page.start + len(rows)), ids[page], values, page_labels)


def _to_label_cells(values: np.ndarray, class_names: np.ndarray | None, numeric_labels: bool) -> LabelCells:
    if not numeric_labels:
        return LabelCells(decode_label_array(values, class_names))
    if values.size != len(values) or values.dtype.kind not in "biuf" or np.isinf(values).any():
        raise ValueError("with `predict` number, each node must have one finite number, or NaN, as its label")
    return LabelCells(numbers=values.ravel().astype(np.float64))


def decode_label_array(values: np.ndarray, names: np.ndarray | None) -> pa.Array:
    """Return a list of names for each row. A negative or NaN label becomes null."""
    values = values.reshape(len(values), -1)
    if values.dtype.kind in "US":
        return to_label_lists(pa.array(values[:, 0].astype(str)))
    unknown = ~(values >= 0).any(axis=1)
    if values.shape[1] > 1 and (values[~unknown].sum(axis=1) != 1).any():
        return pc.if_else(unknown, None, to_flagged_label_lists(values > 0, list(map(str, range(values.shape[1])))))
    classes = np.where(unknown, 0, values.argmax(axis=1) if values.shape[1] > 1 else values[:, 0]).astype(np.int64)
    text = pa.array(names[classes]) if names is not None and classes.max() < len(names) else _as_ids(classes)
    return to_label_lists(pc.if_else(unknown, None, text))


def _read_class_names(arrays: Any) -> np.ndarray | None:
    try:
        return np.asarray(arrays["class_names"], str)
    except KeyError, ValueError:  # they are often pickled; the class indices are used instead
        return None


def _get_paper_split(node: dict[str, Any]) -> int:
    if "val" not in node or "test" not in node:
        return UNUSED
    if node["test"]:
        return TEST
    return VAL if node["val"] else TRAIN


def _as_ids(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def _require_matrix(array: Any, file: str) -> np.ndarray:
    is_array = isinstance(array, np.ndarray | scipy.sparse.csr_array)
    if not is_array or array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InvalidInputError(f"{file}: the features must be a matrix of numbers, with a row for each node.")
    return array  # type: ignore[no-any-return]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
