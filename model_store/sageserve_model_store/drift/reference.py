"""The training distributions that a model carries in its provenance. They do not affect its id."""

import base64
import json
import zlib
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from sageserve.errors import ModelError
from sageserve_model_store.drift.histograms import Bins, Counts, count_values, fit_bins
from sageserve_model_store.drift.values import Group, Values
from sageserve_model_store.model import Model

DRIFT_REFERENCE = "drift_reference"  # a key of a model's provenance


class Reference(NamedTuple):
    bins: Bins
    counts: Counts


def encode_references(values_by_group: dict[Group, Values]) -> str:
    """Return the groups' bins and counts, as compressed safetensors in Base64."""
    arrays: dict[str, np.ndarray] = {}
    for group, values in values_by_group.items():
        bins = fit_bins(values)
        fields = bins._asdict() | count_values(values, bins, group.is_scores)._asdict()
        arrays |= {json.dumps([*group, name]): np.ascontiguousarray(array) for name, array in fields.items()}
    return base64.b64encode(zlib.compress(safetensors.numpy.save(arrays))).decode()


def decode_references(model: Model) -> dict[Group, Reference]:
    """The result is empty for a model that was imported, or trained by an earlier release."""
    if not (encoded := model.provenance.get(DRIFT_REFERENCE)):
        return {}
    try:
        arrays = safetensors.numpy.load(zlib.decompress(base64.b64decode(encoded)))
    except (ValueError, TypeError, zlib.error) as error:
        raise ModelError(f"The model's `{DRIFT_REFERENCE}` is damaged ({error}).") from None
    references = {}
    for group in {Group(*json.loads(key)[:2]) for key in arrays}:
        bins, counts = ([arrays[json.dumps([*group, name])] for name in part._fields] for part in (Bins, Counts))
        references[group] = Reference(Bins(*bins), Counts(*counts))
    return references
