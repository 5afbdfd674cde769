"""Commands that create and run a project."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sortline.cli.output import JsonOption, print_json

app = typer.Typer()


@app.command("init")
def create_project(
    folder: Path,
    source: Annotated[
        Path | None, typer.Option(help="Your labelled photos. Without it, demo photos are used.")
    ] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Keep a copy in the project, tracked by DVC.")] = False,
    preset: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model with its paper's own training settings.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of params.yaml.")
    ] = None,
) -> None:
    """Make a new git and DVC project."""
    from sortline.project.init import init_project

    init_project(folder, source, copy, settings or (), preset)
    print(f"The project is ready. Go to {folder} and run `dvc repro`.")


@app.command("upgrade")
def upgrade_project_files(
    prefer: Annotated[
        Literal["mine", "new"] | None, typer.Option(help="The side that wins where your edits conflict.")
    ] = None,
) -> None:
    """Bring this project's files to this release. Your settings and edits are kept."""
    from sortline.pipeline import paths
    from sortline.project.upgrade import apply_upgrade

    result = apply_upgrade(paths.find_project_root(), prefer)
    if not result.files:
        print("The project is up to date.")
        return
    print(f"Upgraded {', '.join(result.files)}.")
    for change in result.changes:
        print(f"In params.yaml, {change}.")
    if result.is_committed:
        print("The changes are committed.")
    else:
        print(
            f"Commit these files and {paths.TEMPLATE_RECORD}. A scheduled run uses only committed settings."
        )


@app.command("demo")
def generate_demo(
    folder: Path,
    scene: Annotated[
        str, typer.Option(help="walnuts, strands, cocoons, herbs, or belt for a video.")
    ] = "walnuts",
    photos: Annotated[int, typer.Option(min=1, max=100_000)] = 120,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Render labelled demo photos."""
    from sortline.data.synthetic.writing import write_demo_dataset

    write_demo_dataset(folder, scene, photos, seed)
    print(f"Wrote {photos} generated photos and their labels to {folder}.")


@app.command("retrain")
def retrain_model(
    cron: Annotated[
        str | None, typer.Option(help="Serve the flow on this schedule, such as '0 2 * * *'.")
    ] = None,
    port: Annotated[int, typer.Option(help="Of the local Prefect server, with --cron.")] = 4200,
    as_json: JsonOption = False,
) -> None:
    """Run the retraining flow once, or serve it on a schedule."""
    from sortline.project import scheduling

    if cron:
        scheduling.serve_flow(cron, port)
        return
    summary = scheduling.run_flow_once()
    if as_json:
        print_json(summary)
    else:
        print(summary["headline"], *summary["warnings"], *summary["reasons"], *summary["drift"], sep="\n")


@app.command("browse")
def browse_dataset(
    port: int = 5151,
    app: Annotated[
        bool, typer.Option(help="--no-app only brings the FiftyOne dataset and the tags up to date.")
    ] = True,
) -> None:
    """Open FiftyOne on the errors."""
    from sortline.browse.session import browse_project

    browse_project(port, app)


@app.command("stage", hidden=True)
def execute_stage(name: str) -> None:
    """Run one stage. DVC calls this."""
    from sortline.project.stage_runner import run_stage

    run_stage(name)
