"""Explicit serializers for model.json. A model's id is a hash of their output, so no key may ever change."""
