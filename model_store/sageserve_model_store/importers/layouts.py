"""The orders in which a state dict's parts could be run, given their shapes and the numbers in their names."""

from collections.abc import Iterator
from typing import NamedTuple

from sageserve_model_store.importers.state_dicts import Part

Unused = tuple[Part, ...]


class Block(NamedTuple):
    """A linear layer or a convolution, with the norm that goes with it."""

    part: Part
    norm: Part | None


class Hop(NamedTuple):
    block: Block
    skip: Part | None  # a linear layer on the hop's input, which is added to the convolution
    after: tuple[Block, ...]


class Layout(NamedTuple):
    input_norm: Part | None
    encoder: tuple[Block, ...]
    hops: tuple[Hop, ...]
    jumping_knowledge: str  # "none", "cat" or "max"
    tail: tuple[Block, ...]

    @property
    def output_width(self) -> int:
        return self.tail[-1].part.output_width if self.tail else _get_joined_width(self.hops, self.jumping_knowledge)

    @property
    def penalty(self) -> int:
        """The number of extra roles that families take. The numbered modules of one family usually share a role."""
        blocks = {
            "encoder": self.encoder,
            "convolutions": [hop.block for hop in self.hops],
            "between": [block for hop in self.hops for block in hop.after],
            "tail": self.tail,
        }
        roles = {
            (part.family, role)
            for role, role_blocks in blocks.items()
            for block in role_blocks
            for part in block
            if part
        }
        roles |= {(hop.skip.family, "skip") for hop in self.hops if hop.skip}
        roles |= {(self.input_norm.family, "input")} if self.input_norm else set()
        return len(roles) - len({family for family, _ in roles})


def iter_layouts(convolutions: list[Part], others: list[Part], feature_width: int) -> Iterator[Layout]:
    """Yield every layout that uses each part once, with the simpler ones first."""
    for input_norm, unused in reversed(list(_iter_norms(feature_width, tuple(others)))):
        for encoder, width, remaining in _iter_linear_chains(feature_width, unused):
            for hops, rest in _iter_hops(convolutions, width, remaining):
                for jumping in _list_jumping_modes(hops):
                    for tail, _, leftover in _iter_linear_chains(_get_joined_width(hops, jumping), rest):
                        if not leftover:
                            yield Layout(input_norm, encoder, hops, jumping, tail)


def get_hop_width(hop: Hop) -> int:
    return (hop.after[-1] if hop.after else hop.block).part.output_width


def _list_jumping_modes(hops: tuple[Hop, ...]) -> list[str]:
    if len(hops) == 1:
        return ["none"]
    return ["none", "cat", "max"] if len(set(map(get_hop_width, hops))) == 1 else ["none", "cat"]


def _get_joined_width(hops: tuple[Hop, ...], jumping: str) -> int:
    return sum(map(get_hop_width, hops)) if jumping == "cat" else get_hop_width(hops[-1])


def _iter_hops(convolutions: list[Part], width: int, unused: Unused) -> Iterator[tuple[tuple[Hop, ...], Unused]]:
    if not convolutions:
        yield (), unused
        return
    first, *later = convolutions
    if first.input_width != width:
        return
    skips = [
        pair for pair in _iter_next_parts(width, unused, linear=True) if pair[0].output_width == first.output_width
    ]
    for skip, without_skip in [(None, unused), *skips]:
        for norm, without_norm in _iter_norms(first.output_width, without_skip):
            for after, next_width, remaining in _iter_linear_chains(first.output_width, without_norm):
                if after and not later:
                    break  # what follows the last convolution is the tail
                for hops, rest in _iter_hops(later, next_width, remaining):
                    yield (Hop(Block(first, norm), skip, after), *hops), rest


def _iter_linear_chains(width: int, unused: Unused) -> Iterator[tuple[tuple[Block, ...], int, Unused]]:
    """Yield each sequence of linear layers, with its output width. The empty sequence comes first."""
    yield (), width, unused
    for linear, without_linear in _iter_next_parts(width, unused, linear=True):
        for norm, remaining in _iter_norms(linear.output_width, without_linear):
            for blocks, last_width, rest in _iter_linear_chains(linear.output_width, remaining):
                yield (Block(linear, norm), *blocks), last_width, rest


def _iter_norms(width: int, unused: Unused) -> Iterator[tuple[Part | None, Unused]]:
    yield from _iter_next_parts(width, unused, linear=False)
    yield None, unused


def _iter_next_parts(width: int, unused: Unused, linear: bool) -> Iterator[tuple[Part, Unused]]:
    """Yield the first unused part of each family, if its input width is `width`."""
    first_parts = {part.family: part for part in reversed(unused) if (part.kind == "linear") == linear}
    for part in reversed(first_parts.values()):
        if part.input_width == width:
            yield part, tuple(other for other in unused if other is not part)
