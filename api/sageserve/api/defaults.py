"""The default store and model directory. This module imports nothing, so that help is shown quickly."""

DEFAULT_STORE = "sageserve-data/graph.sqlite"
DEFAULT_MODELS = "sageserve-data/models"
