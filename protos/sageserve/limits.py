"""Limits on the size of a request."""

from dataclasses import dataclass

from sageserve.errors import LimitExceededError

# Leaves eighteen orders of magnitude for scaling and weights before float32 overflows.
MAX_FEATURE_MAGNITUDE = 1e20


@dataclass(frozen=True)
class Limits:
    """Each field is the `serve` option of the same name, and GetInfo reports it."""

    max_message_bytes: int = 64 * 2**20
    max_nodes: int = 10_000
    max_neighbors: int = 100_000
    max_id_bytes: int = 512
    max_update_items: int = 200_000
    max_sampled_nodes: int = 10_000_000

    def enforce(self, name: str, amount: int, subject: str) -> None:
        """Raise if `amount` exceeds the limit `name`. `subject` starts the message, and has a {} for the amount."""
        if amount > (limit := getattr(self, name)):
            raise LimitExceededError(f"{subject.replace('{}', f'{amount:,}')}; the limit is {limit:,} (`{name}`).")
