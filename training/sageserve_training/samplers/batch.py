"""The input and the output of a sampler."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from sageserve_kernels.arrays import Flags, Floats, Ints

NO_INDICES = np.empty(0, np.int32)


class Seeds(NamedTuple):
    """The nodes that one step embeds, and the targets of its loss."""

    nodes: Ints
    targets: Any
    split: int  # the nodes of later splits are not sampled
    # Only the point-in-time sampler reads the remaining fields.
    times: Ints | None = None  # None sees the edges of all times
    hidden_edges: Flags | None = None  # replaces the mask that `split` implies
    anonymous_nodes: np.ndarray = NO_INDICES  # their id tokens are always dropped
    sees_own_links: bool = True


class KindInputs(NamedTuple):
    """The encoder's inputs, for the nodes of one kind."""

    numbers: Any  # (nodes, input_width), scaled
    token_owners: Any = NO_INDICES  # rows of `numbers`
    token_indices: Any = NO_INDICES  # into the batch's `token_rows`
    token_weights: Any = np.empty(0, np.float32)


class KindRuns(NamedTuple):
    """One layer's samples, for the nodes of one kind. Indices refer to the rows of the level below."""

    own: Any  # (nodes,): each node's own index
    runs: Any  # (members,): each member's run, in ascending order
    members: Any  # (members,): each member's index
    summaries: Any  # (nodes, summary_width)
    multipliers: Any = np.empty(0, np.float32)  # (members,), as in `Runs`, if the kind has a weighted side


class Batch(NamedTuple):
    """The arrays of one step. The rows of each level are grouped by kind."""

    token_rows: Any  # the distinct rows of the token table that the batch reads
    inputs: tuple[KindInputs, ...]
    # If the model `averages_inputs`, the mean of each row's first-layer sample, which replaces that layer's runs.
    input_means: Any
    layers: tuple[tuple[KindRuns, ...], ...]
    seeds: Any  # indices into the top level


class Sampler(Protocol):
    caches_validation_batches: bool

    def create_batch(self, seeds: Seeds, rng: np.random.Generator | None = None) -> Batch:
        """Without `rng`, nothing is dropped, and the samples are those that the server draws."""


def create_dropout_masks(rng: np.random.Generator, shape: int | tuple[int, int], rate: float) -> Floats:
    """Return a pool of masks. Drawing from it costs far less than a random number for every value."""
    return np.asarray((rng.random(shape) >= rate) / (1 - rate), np.float32)
