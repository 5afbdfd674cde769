"""Commands that run a trained model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sortline.cli.output import JsonOption, format_value, parse_number_option, print_json, print_table
from sortline.cli.sizes import AreaOption, LengthOption, MmPerPxOption, WidthOption, build_size_estimator
from sortline.errors import SortlineError

if TYPE_CHECKING:
    from sortline.inference.detector import OnnxDetector
    from sortline.inference.orderliness import Orderliness

app = typer.Typer()

ModelArgument = Annotated[
    str, typer.Argument(help="An exported .onnx file, or a registry alias such as champion.")
]
ReferenceOption = Annotated[
    str | None, typer.Option(metavar="CLASS", help="Grade orderliness against this class.")
]
DirectionOption = Annotated[float | None, typer.Option(metavar="DEGREES", help="Or against this direction.")]
LimitsOption = Annotated[
    str | None, typer.Option(metavar="15,30", help="Degrees at which Excellent and Good end.")
]
RuleOption = Annotated[str | None, typer.Option(help="axis, or position for the tobacco paper's angle.")]
RuntimeOption = Annotated[
    str | None, typer.Option(help="onnx, openvino, int8, cuda or tensorrt-fp16. Default: the fastest here.")
]


def parse_orderliness_options(
    detector: OnnxDetector,
    reference: str | None,
    direction: float | None,
    limits: str | None,
    rule: str | None,
) -> Orderliness | None:
    """Return the model's orderliness settings overridden by the options, or None if no option was given."""
    from sortline.inference.orderliness import Orderliness

    overrides: dict[str, Any] = {
        "limits": parse_number_option(limits, "--limits"),
        "rule": rule and rule.lower(),
    }
    overrides = {key: value for key, value in overrides.items() if value}
    if reference or direction is not None:
        overrides |= {"reference": reference, "direction": direction}
    if not overrides:
        return None
    orderliness = Orderliness(
        **(vars(detector.metadata.orderliness) if detector.metadata.orderliness else {}) | overrides
    )
    orderliness.get_reference_class_id(detector.classes)
    return orderliness


@app.command("predict")
def predict_images(
    model: ModelArgument,
    inputs: Annotated[list[Path], typer.Argument(help="Photos, or folders or zips of them.")],
    output: Annotated[
        Path, typer.Option(help="OUT.json for a COCO file; a folder for that and drawn photos.")
    ],
    confidence: Annotated[
        float | None,
        typer.Option(
            help="Keep every class that reaches this, in place of the model's thresholds.", min=0, max=1
        ),
    ] = None,
    reference: ReferenceOption = None,
    direction: DirectionOption = None,
    limits: LimitsOption = None,
    rule: RuleOption = None,
    mm_per_px: MmPerPxOption = None,
    length_mm: LengthOption = None,
    width_mm: WidthOption = None,
    area_mm2: AreaOption = None,
    runtime: RuntimeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Detect objects in photos."""
    from sortline.api import resolve_model_path
    from sortline.inference.batch import predict_files
    from sortline.inference.detector import OnnxDetector
    from sortline.inference.runtimes import ONNX
    from sortline.io.source import is_image_file
    from sortline.system.parallel import get_worker_count

    size_estimator = build_size_estimator(mm_per_px, length_mm, width_mm, area_mm2)
    # For a single image, any other runtime's startup time exceeds its speedup.
    is_single_image = len(inputs) == 1 and is_image_file(inputs[0].name)
    detector = OnnxDetector(
        resolve_model_path(model),
        runtime or (ONNX if is_single_image else None),
        1 if is_single_image else get_worker_count(),
    )
    orderliness = (
        parse_orderliness_options(detector, reference, direction, limits, rule)
        or detector.metadata.orderliness
    )
    summary = predict_files(detector, inputs, output, confidence, orderliness, size_estimator)
    if as_json:
        print_json(summary)
    else:
        print(f"Wrote the detections of {summary['photos']} photos to {summary['output']}.")
        print_table(("Class", "Detections"), summary["counts"].items())
        orderliness_grades = summary["orderliness"]
        if orderliness_grades:
            print_table(
                ("Photo", "Degrees", "Orderliness"),
                [(name, *grade.values()) for name, grade in orderliness_grades.items()],
            )
        for message in summary["set_aside"]:
            print(f"Excluded: {format_value(message)}")
    if not summary["photos"]:
        raise SortlineError(
            f"None of the photos in {', '.join(map(str, inputs))} could be read. "
            "Give whole JPEG, PNG, BMP, TIFF, WebP or HEIC files."
        )


@app.command("suggest")
def suggest_frames(
    frames: Annotated[
        Path, typer.Argument(metavar="VIDEO_OR_FOLDER", help="A video of the line, or unlabelled photos.")
    ],
    count: Annotated[int, typer.Option(help="How many frames to pick.", min=0)] = 20,
    output: Annotated[Path | None, typer.Option(help="Default in a project: datasets/to-label/next.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model that labels them. Default: the champion, if there is one.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Pick the frames most worth labelling, and propose a box for each item. No project or model is needed."""
    from sortline.api import Detector
    from sortline.pipeline import paths
    from sortline.pipeline.queues import DEFAULT_QUEUE_DIRECTORY
    from sortline.pipeline.workspace import Workspace
    from sortline.project import unlabeled_images

    try:
        root = paths.find_project_root()
    except SortlineError:
        root = None
    workspace = Workspace.from_project(root) if root else None
    if workspace:
        output = output or workspace / DEFAULT_QUEUE_DIRECTORY
        model = model or ("champion" if unlabeled_images.has_champion(workspace) else None)
    if not output:
        raise SortlineError("Outside a project, give --output DIR, a folder for the frames and their labels.")
    result = unlabeled_images.suggest_images(
        Detector(model) if model else None, frames, count, output, workspace
    )
    if as_json:
        print_json(result)
        return
    if result["drift"] is not None:
        print("Drift:" if result["drift"] else "No drift from the training photos.", *result["drift_reasons"])
    rows = [
        (suggestion["photo"], suggestion["boxes"], suggestion["uncertainty"])
        for suggestion in result["picked"]
    ]
    column_count = 3 if model else 2
    print_table(("Photo", "Boxes", "Uncertainty")[:column_count], [row[:column_count] for row in rows])
    for message in result["set_aside"]:
        print(f"Excluded: {format_value(message)}")
    print(f"{len(rows)} frames are in {output}, with model-labelled boxes.")
    if not workspace:
        print(f"Make a project of them with `sortline init PROJECT --source {output}`.")
    print("Check and approve them in `sortline browse`.")
