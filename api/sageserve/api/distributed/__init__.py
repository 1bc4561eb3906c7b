"""Training and exporting on a Ray cluster. Only a call with `ray` imports the modules that import Ray."""

from importlib.util import find_spec

from sageserve.errors import InvalidInputError, PreconditionError, quote


def check_ray_options(address: str | None, worker_count: int | None) -> None:
    if worker_count is not None and not address:
        raise InvalidInputError("`workers` needs `ray`, the address of a Ray cluster.")
    if worker_count is not None and worker_count < 1:
        raise InvalidInputError(f"`workers` is {worker_count}; expected 1 or more.")
    if address and "://" in address:
        raise InvalidInputError(
            f"`ray` is {quote(address)}; expected auto, or the HOST:PORT of the cluster's head. Run this on a node of "
            "the cluster, as `ray job submit` does."
        )
    if address and not find_spec("ray"):
        raise PreconditionError('`ray` needs Ray. In the project\'s directory: pip install ".[ray]"')
