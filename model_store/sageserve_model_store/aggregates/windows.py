"""The events that history aggregates are computed from. The engine and the training sampler both supply them."""

from dataclasses import dataclass
from typing import NamedTuple

from sageserve_kernels.arrays import Hashes, Ints
from sageserve_model_store.encoders.inputs import NodeInputs

WINDOW_LENGTH = 256
OWN_ANCHOR = -1


@dataclass(frozen=True)
class WindowSpec:
    """One timed sample of one anchor, as of the node's time, without the node itself and its own links.

    It has the first WINDOW_LENGTH members. Kinds and sides are indices into the model's.
    """

    kind: int  # of the node that is predicted for
    key: int  # that kind's side whose first member is the anchor, or OWN_ANCHOR for the node itself
    side: int  # among the sides of the anchor's kind


class Windows(NamedTuple):
    """The windows of some nodes. Window w has the members in `offsets[w]:offsets[w + 1]`, in the order of its sample.

    Window 0 is empty. Several nodes may share a window, but only for one `WindowSpec`.
    """

    rows: NodeInputs  # of the nodes and the members; a node may have several
    # (row_count, the most sides of any kind): at a key's side, the id hash of the first node that it names; else 0.
    keys: Hashes
    own_rows: Ints  # (node_count,)
    indices: Ints  # (node_count, len(spec.windows)): windows
    offsets: Ints
    members: Ints  # rows
    times: Ints  # of each member's edge, in microseconds
