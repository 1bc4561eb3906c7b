"""From a plan's visits to its computations: validating them bottom-up, and listing the required ones top-down."""

from typing import NamedTuple

import numpy as np

from sageserve_engine.cache.state_tier import States
from sageserve_engine.cache.tables import Tables
from sageserve_engine.planner import validity
from sageserve_engine.planner.level import OVERLAID, Level
from sageserve_engine.planner.overlay import Overlay
from sageserve_engine.planner.validity import CACHE_WRITE
from sageserve_graph_store.resolver.workspace import STORED
from sageserve_kernels.arrays import Ints, Records
from sageserve_kernels.jit import allocating_helper
from sageserve_kernels.pair_table import create_pair_table, find_pair, pack_pair


class Work(NamedTuple):
    """The states to compute at one level. Result i is that of `visits[i]`, from `inputs[offsets[i]:offsets[i + 1]]`."""

    references: Ints  # for every visit that is needed: its row in the state tier, or ~i for result i
    visits: Ints
    offsets: Ints
    inputs: Ints  # at level 1, nodes; above, visits of the level below, which `plan_levels` replaces by references
    cache_writes: Records
    # (3, count): rows of states, references to the new nodes that enter them, and the states' kinds, which ascend.
    # Their results follow the others.
    insertions: Ints


@allocating_helper
def compute_change_stamps(
    tables: Tables, states: States, overlay: Overlay, number: int, level: Level, children: Ints, below: Ints
) -> Ints:
    """Return the sequence at which each visit's inputs last changed, given `below`'s. It also sets `level.rows`."""
    changed = np.empty(len(level.nodes), np.int64)
    validity.validate_cached_states(tables, states, overlay, number, level, children, below, changed)
    return changed


@allocating_helper
def list_work(
    tables: Tables, number: int, level: Level, kinds: Ints, children: Ints, changed: Ints, required: Ints
) -> tuple[Ints, Ints, Ints, Ints, Records, Ints]:
    """Return the fields of `Work` for the `required` visits that have no row. Visits to one state share a result."""
    count = len(level.nodes)
    needed = np.zeros(count, np.bool_)
    for visit in required:
        needed[visit] = True
    references = level.rows.copy()
    visits = np.empty(count, np.int64)
    offsets = np.zeros(count + 1, np.int64)
    inputs = np.empty(len(level.members), np.int64)
    cache_writes = np.empty(count, CACHE_WRITE)
    listed = create_pair_table(count)
    result_indices = np.empty(len(listed), np.int32)
    result_count = write_count = insertion_count = 0
    for visit, node in enumerate(level.nodes):
        insertion_count += needed[visit] and level.inserted[visit] > 0
        if level.rows[visit] or not needed[visit]:
            continue
        if changed[visit] != OVERLAID:
            entry = find_pair(listed, STORED, node)
            if listed[entry]:
                references[visit] = ~result_indices[entry]
                continue
            listed[entry] = pack_pair(STORED, node)
            result_indices[entry] = result_count
            validity.record_cache_write(
                cache_writes[write_count], tables, result_count, node, changed[visit], level.cutoffs[visit]
            )
            write_count += 1
        references[visit] = ~result_count
        visits[result_count] = visit
        filled = offsets[result_count]
        for index in range(level.offsets[visit], level.offsets[visit + 1]):
            inputs[filled] = children[index] if number > 1 else level.members[index]
            filled += 1
        result_count += 1
        offsets[result_count] = filled
    insertions, index, kind = np.empty((3, insertion_count), np.int64), 0, 0
    while index < insertion_count:
        for visit in range(count):
            if needed[visit] and level.inserted[visit] and kinds[visit] == kind:
                insertions[0, index], insertions[1, index] = level.rows[visit], -level.inserted[visit]
                insertions[2, index], references[visit] = kind, ~(result_count + index)
                index += 1
        kind += 1
    offsets = offsets[: result_count + 1]
    return references, visits[:result_count], offsets, inputs[: offsets[-1]], cache_writes[:write_count], insertions
