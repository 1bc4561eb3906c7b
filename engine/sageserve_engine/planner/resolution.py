"""What `plan_chunk` has made of a mutation, for a caller that needs more than the vectors."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sageserve_graph_store.mutation import Mutation
from sageserve_graph_store.resolver.resolve import Delta
from sageserve_kernels.arrays import Flags, Hashes, Ints, Records
from sageserve_kernels.ids import Ids
from sageserve_kernels.jit import kernel
from sageserve_kernels.packed_arguments import PackedArguments
from sageserve_model_store.encoders.inputs import NodeInputs


class ResolutionDetails(NamedTuple):
    """If any of the first three fields is not empty, nothing has been planned."""

    unread_names: Ints  # of which the tier does not know whether they exist
    requests: np.ndarray  # the resolver's
    unread_slots: Ints  # of targets whose records are not cached
    exists: Flags  # by name
    views: Records  # the overlay's
    delta: Delta


class Resolution:
    """Most of its arrays stay packed, since passing each to Python and back would cost more than a small plan."""

    def __init__(self, fields: tuple[Any, ...], mutation: Mutation, input_hashes: Hashes, has_records: bool) -> None:
        self._mutation = mutation
        # For kernels: the graph tier's `Tables`, the miss list, the `Overlay`, the targets, and the details.
        self.packed: PackedArguments = fields[0]
        self.is_settled: bool = fields[1]  # whether nothing is unread or unknown
        self.known: Ints = fields[2]  # the targets' indices among the chunk's nodes; the others are not in the graph
        # For each target, if the graph has times: the time as of which it is answered, and whether the clock gave that.
        self.times: Ints = fields[3]
        self.follows_clock: Flags = fields[4]
        text, starts, ends = fields[5]
        # The values that the overlay refers to.
        self.request_inputs = NodeInputs(
            Ids(text.tobytes(), starts, ends) if has_records else mutation.features, input_hashes
        )

    @cached_property
    def details(self) -> ResolutionDetails:
        fields, views, hashes, delta = _unpack_details(self.packed)
        mutation = self._mutation
        return ResolutionDetails._make((*fields, views, Delta(mutation.ids, hashes, mutation.features, *delta)))


@kernel
def _unpack_details(packed: PackedArguments) -> tuple[Any, ...]:
    _, _, overlay, _, (fields, delta) = packed.values
    return fields, overlay.views, overlay.hashes, delta
