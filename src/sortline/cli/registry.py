"""Commands for the model registry."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sortline.cli.output import JsonOption, print_json, print_table

if TYPE_CHECKING:
    from sortline.pipeline.workspace import Workspace

app = typer.Typer(help="The registered models, and which one is on the line.", no_args_is_help=True)

VersionArgument = Annotated[str, typer.Argument(help="A version's number or alias.")]


def _load_workspace() -> Workspace:
    from sortline.pipeline.workspace import Workspace

    return Workspace.from_project()


def _print_champion(version: int, as_json: bool) -> None:
    if as_json:
        print_json({"champion": version})
    else:
        print(f"Version {version} is the champion, in models/champion.onnx.")


@app.command("list")
def print_versions(as_json: JsonOption = False) -> None:
    """List the versions."""
    from sortline.project.versions import list_versions

    versions = list_versions(_load_workspace())
    if as_json:
        print_json([version.to_json() for version in versions])
        return
    rows = [
        (
            version.version,
            ", ".join(version.aliases),
            f"{datetime.fromtimestamp(version.created_at):%Y-%m-%d %H:%M}",
            version.to_json().get("map50"),
            version.to_json().get("map50_95"),
            version.status,
        )
        for version in versions
    ]
    print_table(("Version", "Aliases", "Made", "mAP50", "mAP50-95", "Verdict"), rows)


@app.command("promote")
def promote_version(version: VersionArgument, as_json: JsonOption = False) -> None:
    """Put a version on the line, whatever the gate said."""
    from sortline.project import versions

    _print_champion(versions.promote_version(_load_workspace(), version), as_json)


@app.command("rollback")
def rollback_champion(as_json: JsonOption = False) -> None:
    """Return to the champion before this one."""
    from sortline.project import versions

    _print_champion(versions.rollback_champion(_load_workspace()), as_json)


@app.command("import")
def import_model(
    file: Annotated[
        Path, typer.Argument(help="An Ultralytics .pt file that you trust, or a Sortline .onnx file.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Make the model that you run today the champion to beat."""
    from sortline.project import versions

    _print_champion(versions.import_model(_load_workspace(), file), as_json)


@app.command("rebuild")
def rebuild_version(
    version: VersionArgument,
    output: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    as_json: JsonOption = False,
) -> None:
    """Train a version again from its recorded photos, labels and settings."""
    from sortline.project import versions

    is_identical = versions.rebuild_version(_load_workspace(), version, output)
    if as_json:
        print_json({"output": str(output), "identical": is_identical})
    elif is_identical:
        print(f"{output} is the registered file, byte for byte.")
    else:
        print(
            f"{output} differs from the registered file. That is usual on another machine, or with train.minutes."
        )


@app.command("ui")
def serve_mlflow_ui(port: int = 5000) -> None:
    """Serve MLflow's pages for this project, on loopback and without telemetry."""
    from sortline.project.mlflow_ui import run_mlflow_server

    run_mlflow_server(_load_workspace(), port)


@app.command("clean")
def clean_checkpoints() -> None:
    """Delete the checkpoints of earlier runs. Registered models and photos stay."""
    from sortline.pipeline import paths
    from sortline.project import versions

    print(f"Freed {versions.clean_model_cache(paths.find_project_root()) / 1e6:.1f} MB.")
