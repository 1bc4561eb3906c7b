"""Adds the `sageserve` namespace, with the stubs, to the client's wheel and source archive."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeStubs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        in_source_archive = Path(self.root, "sageserve")
        in_repository = Path(self.root).parent / "protos" / "sageserve"
        stubs = in_source_archive if in_source_archive.is_dir() else in_repository
        build_data["force_include"][str(stubs)] = "sageserve"
