"""The parts of a model that PyTorch Geometric or DGL trained, read from its state dict with no PyTorch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sageserve.errors import InvalidInputError, quote
from sageserve_kernels.arrays import Floats

_BATCH_NORM_EPSILON = 1e-5
_CONVERSION_HINT = """{path} is not a safetensors file. Convert a PyTorch checkpoint where PyTorch is installed:
  import torch, safetensors.torch
  safetensors.torch.save_file(torch.load({path!r}, map_location="cpu"), "model.safetensors")"""


class _Library(NamedTuple):
    names: dict[str, str]  # from a key's suffix to the name of a layer's weight; several biases are summed
    aggregators: dict[str, tuple[str | None, str | None]]  # from its name to sageserve's, without and with a pool


_LIBRARIES = {
    "pyg": _Library(
        {
            "lin_l.weight": "neighbor",
            "lin_l.bias": "bias",
            "lin_r.weight": "self",
            "lin.weight": "pool",
            "lin.bias": "pool_bias",
        },
        {"mean": ("mean", "meanpool"), "max": ("max", "maxpool")},
    ),
    "dgl": _Library(
        {
            "fc_neigh.weight": "neighbor",
            "fc_neigh.bias": "bias",
            "fc_self.weight": "self",
            "fc_self.bias": "bias",
            "fc_pool.weight": "pool",
            "fc_pool.bias": "pool_bias",
            "bias": "bias",
        },
        {"mean": ("mean", None), "gcn": ("gcn", None), "pool": (None, "maxpool")},
    ),
}


@dataclass(frozen=True, eq=False)
class Part:
    """One module, with its weights under sageserve's names."""

    prefix: str
    kind: str  # "convolution", or the name of a step
    weights: dict[str, Floats]
    input_width: int
    output_width: int

    @property
    def family(self) -> str:
        """Modules that differ only in their numbers are used in the order of those."""
        return re.sub(r"\d+", "0", self.prefix)


class Parts(NamedTuple):
    library: str
    convolutions: list[Part]  # first layer first
    others: list[Part]

    def find_aggregators(self) -> dict[str, str]:
        """Map the library's name to sageserve's, for each aggregator that fits the weights."""
        weights = self.convolutions[0].weights
        candidates = {
            name: variants["pool" in weights] for name, variants in _LIBRARIES[self.library].aggregators.items()
        }
        return {
            name: aggregator
            for name, aggregator in candidates.items()
            if aggregator and (self.library != "dgl" or ("self" in weights) != (aggregator == "gcn"))
        }


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except SafetensorError:
        raise InvalidInputError(_CONVERSION_HINT.format(path=str(path))) from None
    except TypeError as error:
        raise InvalidInputError(f"{path} cannot be read ({error}). Save it after model.float().") from None


def parse_parts(state_dict: Mapping[str, np.ndarray], library: str | None = None) -> Parts:
    tensors = {key: np.ascontiguousarray(value.T, np.float32) for key, value in state_dict.items()}
    library, prefixes = _find_convolutions(tensors, library)
    names = _LIBRARIES[library].names
    convolution_tensors: dict[str, dict[str, Floats]] = {prefix: {} for prefix in prefixes}
    other_tensors = defaultdict[str, dict[str, Floats]](dict)
    for key, value in sorted(tensors.items()):
        prefix = next((prefix for prefix in prefixes if key.startswith(prefix) and key[len(prefix) :] in names), None)
        if prefix is None:
            module, _, name = key.rpartition(".")
            other_tensors[module][name] = value
        else:
            name = names[key[len(prefix) :]]
            convolution_tensors[prefix][name] = convolution_tensors[prefix].get(name, 0) + value
    convolutions = [_create_convolution(prefix, weights) for prefix, weights in convolution_tensors.items()]
    if len({part.family for part in convolutions}) > 1:
        raise InvalidInputError(
            f"The order of the layers {', '.join(map(quote, prefixes[:4]))} is not clear. Number them, as in conv1 "
            "and conv2."
        )
    others = [
        _create_part(module, other_tensors[module]) for module in sorted(other_tensors, key=_get_natural_sort_key)
    ]
    return Parts(library, convolutions, others)


def _find_convolutions(tensors: dict[str, Floats], library: str | None) -> tuple[str, list[str]]:
    markers = {name: next(iter(known.names)) for name, known in _LIBRARIES.items() if library in (None, name)}
    for name, marker in markers.items():
        if prefixes := [key.removesuffix(marker) for key in tensors if f".{key}".endswith(f".{marker}")]:
            return name, sorted(prefixes, key=_get_natural_sort_key)
    raise InvalidInputError(f"No key ends in {' or '.join(markers.values())}, as those of a SAGEConv do. Check `from`.")


def _create_convolution(prefix: str, weights: dict[str, Floats]) -> Part:
    input_width = len(weights.get("pool", weights["neighbor"]))
    return Part(prefix, "convolution", weights, input_width, weights["neighbor"].shape[-1])


def _create_part(module: str, tensors: dict[str, Floats]) -> Part:
    tensors.pop("num_batches_tracked", None)
    weight: Any = tensors.get("weight", np.float32(1))
    bias: Any = tensors.get("bias", np.float32(0))
    if tensors.keys() - {"weight", "bias"} == {"running_mean", "running_var"}:
        scale = weight / np.sqrt(tensors["running_var"] + np.float32(_BATCH_NORM_EPSILON))
        shift = bias - scale * tensors["running_mean"]
        return Part(module, "affine", {"scale": scale, "shift": shift}, len(scale), len(scale))
    if tensors.keys() <= {"weight", "bias"} and weight.ndim in (1, 2):
        biases = np.zeros(weight.shape[-1], np.float32) + bias
        if weight.ndim == 2:
            return Part(module, "linear", {"weight": weight, "bias": biases}, *weight.shape)
        return Part(module, "layer_norm", {"scale": weight, "shift": biases}, len(biases), len(biases))
    unknown_key = min(tensors.keys() - {"weight", "bias"} or tensors, default="")
    raise InvalidInputError(
        f"The key {quote(f'{module}.{unknown_key}')} is not part of a SAGEConv, Linear, BatchNorm or LayerNorm, "
        "and a model without it would give other outputs."
    )


def _get_natural_sort_key(prefix: str) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", prefix)]
