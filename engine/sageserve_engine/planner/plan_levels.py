"""Planning every level of some targets' trees."""

from typing import Any

import numpy as np

from sageserve_engine.cache.state_tier import States, advance_epoch
from sageserve_engine.cache.tables import Tables, count_uses
from sageserve_engine.planner.expand import expand_level, list_child_visits
from sageserve_engine.planner.first_layer import find_inputs
from sageserve_engine.planner.level import Level
from sageserve_engine.planner.overlay import Overlay
from sageserve_engine.planner.schedule import compute_change_stamps, list_work
from sageserve_kernels.arrays import Ints, Records
from sageserve_kernels.jit import allocating_helper


@allocating_helper
def plan_levels(
    tables: Tables,
    states: tuple[States, ...],
    overlay: Overlay,
    misses: Records,
    sides: Records,
    targets: tuple[Ints, Ints, Ints],
    settings: tuple[int, int, int, bool, bool],
    has_records: bool,
    returns_stages: bool,
) -> tuple[list[Any], list[Any], Ints, tuple[int, int, int], tuple[bool, bool, bool]]:
    """Plan the states at `top_level` for `targets`, which are scopes, nodes, and kinds by the model's numbering.

    `states` is by level, `sides` is a table of [layer, kind, side], and the other settings are `expand_level`'s.
    Return, from the top down, the fields of each `Stage` and of each `Work`; the `Leaves.references` of the work at
    level 1; the numbers of visits, of members and of states to compute; and whether the work is complete, whether there
    are too many members, and whether any sample depends on its view's time. A miss leaves the work incomplete.
    """
    top_level, half_life, max_members, describes_members, whole_trees = settings
    scopes, nodes, kinds = targets
    empty = np.empty(0, np.int64)
    # Nothing is removed from a list, since Numba would not release its arrays.
    levels, level_kinds, level_children = [], [], []
    stages, work = [], []
    is_too_large = any_depends_on_time = False
    visit_count = member_count = computed_count = 0
    for level_states in states:
        advance_epoch(level_states)
    for number in range(top_level, 0, -1):
        level_settings = number, half_life, max_members, describes_members, whole_trees
        fields, descriptions, depends_on_time = expand_level(
            tables, states[number], overlay, misses, sides[number - 1], scopes, nodes, kinds, level_settings
        )
        level = Level(scopes, nodes, *fields)
        if not len(level.offsets):
            is_too_large = True
            break
        max_members -= len(level.members)
        visit_count, member_count = visit_count + len(nodes), member_count + len(level.members)
        any_depends_on_time |= depends_on_time
        below, children = (empty, empty, empty), empty
        if number > 1:
            below, children = list_child_visits(
                sides[number - 1], scopes, kinds, level.offsets, level.members, descriptions[0]
            )
        levels.append(level)
        level_kinds.append(kinds)
        level_children.append(children)
        if returns_stages:
            stage = scopes, nodes, level.cutoffs, level.members, children, kinds, level.offsets
            stages.append(stage + descriptions)
        scopes, nodes, kinds = below
        if not len(nodes):
            break

    stamps = [empty]
    for index in range(-1 if is_too_large or misses[0].node else len(levels) - 1, -1, -1):
        number = top_level - index
        stamps.append(
            compute_change_stamps(
                tables, states[number], overlay, number, levels[index], level_children[index], stamps[-1]
            )
        )
    required, references = np.arange(len(targets[1])), empty
    for index in range(len(stamps) - 1):
        number = top_level - index
        children, changed = level_children[index], stamps[-1 - index]
        work.append(list_work(tables, number, levels[index], level_kinds[index], children, changed, required))
        _, visits, offsets, required, _, insertions = work[-1]
        computed_count += len(visits) + insertions.shape[1]
        if number == 1:
            references = find_inputs(
                tables, overlay, misses, has_records, levels[index].scopes, visits, offsets, required
            )
    for index in range(len(work) - 1):
        inputs, below_references = work[index][3], work[index + 1][0]
        for position, visit in enumerate(inputs):
            inputs[position] = below_references[visit]
    is_complete = len(work) > 0 and not misses[0].node
    if is_complete:
        count_uses(tables, visit_count + member_count)
    counts = visit_count, member_count, computed_count
    return stages, work, references, counts, (is_complete, is_too_large, any_depends_on_time)
