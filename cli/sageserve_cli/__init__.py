"""The sageserve command."""
