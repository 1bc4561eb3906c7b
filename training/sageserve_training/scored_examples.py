"""Choosing the examples that a model is tested on, where the data is not the data that it was trained on."""

from dataclasses import replace

import numpy as np

from sageserve.errors import InvalidInputError
from sageserve_graph_store.timestamps import NO_TIME, as_text
from sageserve_model_store.model import Model
from sageserve_tables.dataset import TEST, UNUSED, VAL, Dataset, Examples, has_times

UNSEEN_FROM = "labels_unseen_from"  # a key of a model's provenance, in microseconds


def record_label_period(data: Dataset) -> dict[str, int]:
    """Return the provenance that gives the first time after the train and val labels, and after their windows."""
    if data.examples is None or not has_times(times := data.examples.times[data.examples.split <= VAL]):
        return {}
    return {UNSEEN_FROM: int(times.max()) + max(1, data.horizon)}


def select_test_examples(examples: Examples, model: Model, tests_all: bool) -> Examples:
    """Put all in the test split if `tests_all`, or if they have no split and are all later than the model's labels."""
    unseen_from = model.provenance.get(UNSEEN_FROM)
    are_all_new = unseen_from is not None and examples.has_default_split and (examples.times >= unseen_from).all()
    if not (tests_all or are_all_new):
        return examples
    return examples._replace(split=np.full(len(examples.split), TEST, np.int8))


def prepare_test_split(data: Dataset, model: Model, tests_all: bool) -> tuple[Dataset, list[str]]:
    """Apply `select_test_examples`, and leave out windows that overlap the model's own. Also return remarks."""
    if data.examples is None:
        if tests_all:
            raise InvalidInputError("`split` is all, which scores every label, and the data has none.")
        return data, []
    examples, remarks = select_test_examples(data.examples, model, tests_all), []
    unseen_from = model.provenance.get(UNSEEN_FROM)
    if unseen_from is None or not has_times(examples.times):
        remarks += ["Every label was scored, including any that the model was trained on."] * tests_all
    elif (is_seen := (examples.split == TEST) & (examples.times < unseen_from)).any():
        period = f"before {as_text(unseen_from, data.schema.counted_time)}, where the model's own labels end"
        if data.horizon:
            examples = examples._replace(split=np.where(is_seen, UNUSED, examples.split).astype(np.int8))
            remarks.append(f"{int(is_seen.sum()):,} examples are left out, since their windows start {period}.")
            if not (examples.split == TEST).any():
                raise InvalidInputError(f"Every closed window starts {period}. Give later events.")
        elif tests_all:
            remarks.append(f"{int(is_seen.sum()):,} of the scored labels are from {period}.")
    split = data.split.copy()
    split[examples.nodes[(examples.split == TEST) & (examples.times == NO_TIME)]] = TEST
    return replace(data, examples=examples, split=split), remarks
