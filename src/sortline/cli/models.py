"""Commands that list and compare detectors."""

from pathlib import Path
from typing import Annotated

import typer

from sortline.cli.output import JsonOption, parse_number_option, print_json, print_table

app = typer.Typer()


@app.command("models")
def list_models(
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Each row of the papers' ablation tables too.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List the detectors and their sizes, beside the published ones."""
    from sortline.models.complexity import measure_model_complexity
    from sortline.models.variants import MODEL_VARIANTS

    rows = []
    for model, variant in MODEL_VARIANTS.items():
        rows.append({"name": model, **measure_model_complexity(model), "switches": variant.switches})
        for name, row in variant.ablation_rows.items() if ablation else ():
            rows.append(
                {
                    "name": f"{model}: {name}",
                    **measure_model_complexity(model, row),
                    "switches": variant.switches | row.switches,
                }
            )
    if as_json:
        print_json(rows)
        return
    columns = ("name", "parameters", "published_parameters", "gflops", "published_gflops", "classes", "side")
    header = ("Name", "Parameters", "Published", "GFLOPs", "Published", "Classes", "Side")
    print_table(header, [[row[column] for column in columns] for row in rows])


@app.command("compare")
def compare_models(
    models: Annotated[list[str] | None, typer.Argument(help="Default: the project's own.")] = None,
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Each row of the model's ablation table.")
    ] = False,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="A row for each value.")] = None,
    seeds: Annotated[int, typer.Option(help="Train each row this many times.", min=1)] = 1,
    folds: Annotated[int, typer.Option(help="Grouped cross-validation in place of the split.", min=1)] = 1,
    photos: Annotated[
        str | None, typer.Option(metavar="10,30,100", help="Train on this many photos, and plot the curve.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For every trial.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")
    ] = None,
    cpus: Annotated[int, typer.Option(help="Cores for each trial on Ray.", min=1)] = 1,
    output: Annotated[
        Path | None, typer.Option(help="For the table and plot. Default: reports/compare.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Train models, ablations, seeds or folds, and put them in one table with intervals."""
    from sortline.orchestration import compare, trials
    from sortline.pipeline import paths

    output = (output or paths.find_project_root() / "reports/compare").resolve()
    planned_trials = trials.plan_trials(
        trials.build_trial_overrides(models or (), ablation, vary or ()),
        settings or (),
        seeds,
        folds,
        sorted({round(count) for count in parse_number_option(photos, "--photos") or ()}),
    )
    rows = compare.compare_trials(planned_trials, ray, cpus, output)
    if as_json:
        print_json(rows)
        return

    def format_with_interval(row: dict, key: str) -> str:
        interval = row[f"{key}_interval"]
        return f"{row[key]:.3f}" + (f" ({interval[0]:.3f}–{interval[1]:.3f})" if interval else "")

    header = (
        "Name",
        "mAP50",
        "mAP50-95",
        "Against the best",
        "Validation mAP50-95",
        "Parameters",
        "GFLOPs",
        "ms",
    )
    other_columns = ("against_best", "val_map50_95", "parameters", "gflops", "latency_ms")
    print_table(
        header,
        [
            (
                row["name"],
                format_with_interval(row, "map50"),
                format_with_interval(row, "map50_95"),
                *(row[key] for key in other_columns),
            )
            for row in rows
        ],
    )
    print(
        f"Choose by the validation column, so that the test stays fair. The table and plot are in {output}."
    )
    if seeds == 1:
        print(
            "With one seed, the intervals leave out how far another seed would move a score; --seeds adds that."
        )
