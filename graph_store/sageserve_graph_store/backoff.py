"""Exponential backoff for an optimization that costs extra work when it fails."""

_MAX_SKIPPED_ATTEMPTS = 63


class AttemptBackoff:
    """After 1, 2, 3, 4... consecutive failures, it skips 0, 1, 3, 7... attempts. A race only shifts those counts."""

    def __init__(self) -> None:
        self._remaining_skips = self._next_skips = 0

    def should_attempt(self) -> bool:
        self._remaining_skips -= 1
        return self._remaining_skips < 0

    def record_attempt(self, has_succeeded: bool) -> None:
        self._remaining_skips = 0 if has_succeeded else self._next_skips
        self._next_skips = 0 if has_succeeded else min(2 * self._next_skips + 1, _MAX_SKIPPED_ATTEMPTS)
