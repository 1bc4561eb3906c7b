"""The Python client: NumPy in, NumPy out."""

from sageserve.errors import (
    DataLossError,
    DeadlineExceededError,
    GraphMissingError,
    InvalidInputError,
    LimitExceededError,
    ModelError,
    ModelNotFoundError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    PreconditionError,
    RequestIdReusedError,
    SageServeError,
    StoreFullError,
    UnauthenticatedError,
    UnavailableError,
)
from sageserve_client.clients import AsyncClient, Client
from sageserve_client.nodes import Nodes
from sageserve_client.results import Embeddings, Info, LinkScores, Matches, Predictions, Sample, StoredNode, Updated

__all__ = [
    "AsyncClient",
    "Client",
    "DataLossError",
    "DeadlineExceededError",
    "Embeddings",
    "GraphMissingError",
    "Info",
    "InvalidInputError",
    "LimitExceededError",
    "LinkScores",
    "Matches",
    "ModelError",
    "ModelNotFoundError",
    "Nodes",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "PreconditionError",
    "Predictions",
    "RequestIdReusedError",
    "SageServeError",
    "Sample",
    "StoreFullError",
    "StoredNode",
    "UnauthenticatedError",
    "UnavailableError",
    "Updated",
]
