"""Builds the edge install from the whole product's pyproject.toml, so that nothing is written twice."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[1]


class EdgeMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        whole = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
        requirements = {Requirement(text).name: text for text in whole["dependencies"]}
        metadata.update({key: whole[key] for key in metadata["dynamic"]})
        # pip keeps an installed package if the new one has the same version.
        metadata["version"] += "+edge"
        metadata["dependencies"] = [requirements[name] for name in self.config["dependencies"]]
        metadata["optional-dependencies"] = {
            extra: whole["optional-dependencies"][extra] for extra in self.config["extras"]
        }


class EdgeFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Every file of the whole product, which therefore still works after this is installed over it."""
        files = WheelBuilder(str(CHECKOUT)).recurse_included_files()
        build_data["force_include"] = {file.path: file.distribution_path for file in files}
        build_data["extra_metadata"] = {str(CHECKOUT / "LICENSE"): "LICENSE"}
