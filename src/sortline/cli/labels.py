"""Commands that validate, convert, compare and sample labeled datasets."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sortline.cli.output import JsonOption, format_value, print_json, print_table
from sortline.io.serialization import to_stored_dict

app = typer.Typer()

MAX_EXAMPLE_COUNT = 5
SixthColumn = StrEnum("SixthColumn", ["auto", "degrees", "radians", "confidence", "id"])
OutputFormat = StrEnum("OutputFormat", ["coco", "yolo", "voc"])
SourceArgument = Annotated[Path, typer.Argument(help="A folder or zip of photos and labels, in any format.")]
SixthColumnOption = Annotated[
    SixthColumn, typer.Option(help="What the sixth column of YOLO rows holds.", case_sensitive=False)
]
KeepEmptyOption = Annotated[
    bool,
    typer.Option("--keep-empty", help="Photos with no objects are finished, even if they seem to show some."),
]


@app.command("check")
def check_labels(
    path: SourceArgument,
    sixth_column: SixthColumnOption = SixthColumn.auto,
    keep_empty: KeepEmptyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Read a labelled folder; print what was found, fixed and excluded."""
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import validate_directory
    from sortline.data.qc.summary import summarize_dataset

    load_result = validate_directory(path, LoadOptions(sixth_column), keep_empty, require_images=True)
    summary = summarize_dataset(load_result.dataset, load_result.findings)
    if as_json:
        print_json(
            {
                **summary,
                "formats": load_result.formats,
                "findings": list(map(to_stored_dict, load_result.findings)),
            }
        )
        return
    sentences = [
        f"{summary['photos']} usable photos with {summary['objects']} objects ({', '.join(load_result.formats)})."
    ]
    if summary["photos_without_objects"]:
        sentences.append(
            f"{summary['photos_without_objects']} of the photos have no objects, and train as background."
        )
    if summary["generated"]:
        sentences.append("The photos are generated.")
    print(*sentences)
    print_table(("Class", "Objects"), summary["classes"].items())
    for row in summary["tally"]:
        print(f"{row['outcome']}: {row['count']} × {row['kind']}")
        examples = [
            issue
            for issue in load_result.findings
            if (issue.action, issue.kind) == (row["action"], row["kind"])
        ]
        print(*(f"  {format_value(example)}" for example in examples[:MAX_EXAMPLE_COUNT]), sep="\n")
        if len(examples) > MAX_EXAMPLE_COUNT:
            print(f"  and {len(examples) - MAX_EXAMPLE_COUNT} more, which --json lists")
    for warning in summary["warnings"]:
        print(f"Warning: {format_value(warning)}")


@app.command("convert")
def convert_labels(
    path: SourceArgument,
    to: Annotated[OutputFormat, typer.Option(case_sensitive=False)],
    output: Annotated[Path, typer.Option(help="A folder, or for COCO a .json file.")],
    sixth_column: SixthColumnOption = SixthColumn.auto,
    keep_empty: KeepEmptyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the labels as Sortline understood them."""
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import validate_directory
    from sortline.data.qc.summary import summarize_dataset
    from sortline.data.writing import write_labels

    load_result = validate_directory(path, LoadOptions(sixth_column), keep_empty)
    summary = summarize_dataset(load_result.dataset, load_result.findings)
    conversion_losses = write_labels(load_result.dataset, to, output)
    if as_json:
        print_json({**summary, "losses": conversion_losses})
        return
    print(
        f"Wrote {summary['objects']} objects of {summary['photos']} photos to {output}.",
        *map(format_value, conversion_losses),
    )
    for row in (row for row in summary["tally"] if row["action"] != "note"):
        print(f"{row['outcome']}: {row['count']} × {row['kind']}, such as {format_value(row['example'])}")


@app.command("agree")
def report_agreement(
    labellings: Annotated[
        list[Path],
        typer.Argument(help="Two or more labellings of the same photos, or one export with two annotators."),
    ],
    output: Annotated[
        Path | None, typer.Option(help="A folder for the review queue and its pictures.")
    ] = None,
    directed: Annotated[bool, typer.Option("--directed", help="An object's head and tail differ.")] = False,
    degrees: Annotated[float, typer.Option(help="Angles further apart go in the review queue.", min=0)] = 5,
    sixth_column: SixthColumnOption = SixthColumn.auto,
    as_json: JsonOption = False,
) -> None:
    """Measure how far labellings agree, and list the objects to reconcile."""
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import compute_directory_agreement

    result = compute_directory_agreement(labellings, LoadOptions(sixth_column), directed, degrees, output)
    if as_json:
        print_json(result)
        return
    display_names = {
        "photos": "Photos in both",
        "matched": "Objects that both found",
        "only_first": "Only the first found",
        "only_second": "Only the second found",
        "iou_mean": "Mean box IoU",
        "class_disagreements": "In different classes",
        "kappa": "Kappa",
        "angle_mean": "Mean angle difference, degrees",
        "angle_std": "Its standard deviation",
        "angle_disagreements": f"Over {degrees:g}° apart",
    }
    for pair in result["pairs"]:
        print(f"{pair['first']} against {pair['second']}")
        print_table(("Figure", "Value"), [(name, pair.get(key)) for key, name in display_names.items()])
    for message in result["set_aside"]:
        print(f"Excluded: {format_value(message)}")
    output_hint = f"see {output}" if output else "--output writes them with pictures"
    print(f"{len(result['worklist'])} objects to reconcile; {output_hint}.")


@app.command("sample")
def sample_images(
    path: SourceArgument,
    output: Annotated[
        Path, typer.Option(help="The folder for the second labeller. Use the same one as batches arrive.")
    ],
    sixth_column: SixthColumnOption = SixthColumn.auto,
) -> None:
    """Draw a fifth of the photos for a second labeller, keeping earlier picks."""
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import validate_directory
    from sortline.data.qc.sampling import write_annotation_sample
    from sortline.data.writing import require_outside_source

    dataset = validate_directory(path, LoadOptions(sixth_column), require_images=True).dataset
    require_outside_source(output, dataset.source)
    print(
        f"{write_annotation_sample(dataset, output / '.sample.csv', output)} photos are ready to label in {output}."
    )
