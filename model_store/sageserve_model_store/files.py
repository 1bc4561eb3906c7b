"""A model on disk: a directory with model.json and weights.safetensors. docs/model-format.md describes both."""

import json
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from sageserve.errors import ModelError
from sageserve_kernels.locations import Location
from sageserve_model_store.formats import legacy
from sageserve_model_store.formats.current import MODEL_FORMAT, deserialize_spec, serialize_spec
from sageserve_model_store.model import Model
from sageserve_model_store.weights import compute_content_id

_CONVERTERS = {1: legacy.convert_dense_model, 2: legacy.convert_dense_model, 3: legacy.convert_record_model}


def write_model(model: Model, directory: Path) -> None:
    fields = serialize_spec(model.spec)
    header = {"format": MODEL_FORMAT, "id": compute_content_id(fields, model.weights)}
    text = json.dumps(header | fields | {"provenance": model.provenance}, indent=1)
    (directory / "model.json").write_text(text + "\n", "utf-8")
    (directory / "weights.safetensors").write_bytes(safetensors.numpy.save(model.weights))


def read_model(directory: Location) -> Model:
    """A model of an earlier format is converted, and keeps its stored id."""
    try:
        fields = json.loads((directory / "model.json").read_bytes())
        model_format = fields.pop("format")
        if model_format != MODEL_FORMAT and model_format not in _CONVERTERS:
            raise ModelError(
                f"It is in format {model_format}, and this release reads formats up to {MODEL_FORMAT}. "
                "Upgrade sageserve."
            )
        model_id, provenance = fields.pop("id"), fields.pop("provenance")
        weights = safetensors.numpy.load((directory / "weights.safetensors").read_bytes())
        convert = _CONVERTERS.get(model_format)
        spec, converted = convert(fields, weights, provenance) if convert else (deserialize_spec(fields), weights)
        model = Model(spec, converted, provenance)
        if compute_content_id(fields, weights) != model_id:
            raise ModelError("Its content no longer matches its id, so a file was damaged or edited.")
    except ModelError as error:
        raise ModelError(f"Model version {directory.name} cannot be used. {error}") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        raise ModelError(
            f"Model version {directory.name} is damaged ({cause}). Restore it, or train another."
        ) from error
    model.set_stored_id(model_id)
    return model
