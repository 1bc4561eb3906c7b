"""The kinds of a stored dense graph whose vector has a zero-padded block of features for each kind."""

from sageserve_graph_store.header import GraphHeader
from sageserve_graph_store.store import GraphReader


def find_block_kinds(store: GraphReader, header: GraphHeader) -> tuple[str, ...]:
    """The kinds of node that have their own block of features, such as `user` for `user:age`.

    Where the header does not say, the prefixes of the features' names are kinds only if each begins some node's id.
    """
    if not header.schema.is_dense:
        return tuple(kind.name for kind in header.schema.kinds if kind.name)
    if header.kinds is not None:
        return header.kinds
    if not all(":" in name for name in header.feature_names):
        return ()
    prefixes = sorted({name.partition(":")[0] for name in header.feature_names})
    unseen = {prefix.encode() for prefix in prefixes}
    if len(prefixes) > 1:
        for page in store.scan():
            if not all(b":" in node for node in page):
                break
            unseen -= {node.partition(b":")[0] for node in page}
            if not unseen:
                return tuple(prefixes)
    return ()
