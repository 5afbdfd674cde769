"""A simulated project whose models have a known accuracy and need no training.

Each item's color encodes one of `KINDS` kinds, which determines its class, box and difficulty. A model is an ONNX
lookup table from that color to detections. All stages but training, evaluation and export are the real ones.
"""

import base64
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from PIL import Image
from ruamel.yaml import YAML

from sortline.inference import runtimes
from sortline.inference.detector import METADATA_KEY, SCORER_KEY, ModelMetadata
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.files import read_json, write_bytes, write_json
from sortline.io.images import ResizeConfig
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.registry.decision import PromotionDecision
from sortline.structures.class_names import resolve_class_ids
from sortline.system.processes import commit_paths, run_program

CLASSES = ("whole", "shell", "mould")
CELL, COLUMNS, ROWS = 32, 4, 3
# A kind is red * 8 + green // 32. Backgrounds have less red than any item, so their kinds give no detection.
KINDS, FIRST_KIND = 2048, 768
SINGLES_FROM = 1792  # these kinds appear only in single-object images
_rng = np.random.default_rng(0)
DIFFICULTY = _rng.random(KINDS)
BOXES = np.hstack([_rng.integers(3, 10, (KINDS, 2)), _rng.integers(23, 30, (KINDS, 2))])
SIMULATED = ("anchors", "eed", "train", "evaluate", "export", "report")
MODEL = Path("model.json")
# The paths that a user would commit. Sortline commits the champion automatically.
COMMITTED_PATHS = (".dvc", "datasets", "dvc.lock", "model.json", "params.yaml")

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
lookup (uint8[1, height, width, 3] image) => (float[count, 7] detections) {
    centres = Slice(image, middle, far, axes, step)
    wide = Cast<to = 7>(centres)
    pixels = Reshape(wide, by_pixel)
    coarse = Div(pixels, divisors)
    parts = Mul(coarse, weights)
    kinds = ReduceSum<keepdims = 0>(parts, one)
    looked_up = Gather(table, kinds)
    %s
    cells = Shape<end = 1>(kinds)
    corners = Slice(origins, zero, cells)
    placed = Add(answers, corners)
    detections = Reshape(placed, by_row)
}
"""
# Adds latency: computes zero with several hundred times the operations of the rest of the graph.
DELAY = """
    first = ReduceMin<keepdims = 0>(kinds)
    real = Cast<to = 1>(first)
    side = Constant<value_ints = [900, 900]>()
    square = Expand(real, side)
    product = MatMul(square, square)
    least = ReduceMin<keepdims = 0>(product)
    nothing = Sub(least, least)
    answers = Add(looked_up, nothing)
"""
SCORER = """
<ir_version: 8, opset_import: ["": 17]>
scorer (uint8[count, 96, 96, 3] image) => (float[count, 2] answers) <int64[1] two = {2}> {
    count = Shape<end = 1>(image)
    shape = Concat<axis = 0>(count, two)
    answers = ConstantOfShape<value = float[1] {3}>(shape)
}
"""


@dataclass(frozen=True)
class SimulatedModel:
    right: float = 0.7  # accuracy: the fraction of items that it detects and classifies correctly
    seed: int = 0  # changes part of the set of items that it fails on
    swapped: bool = False  # whether its first two classes are swapped
    threshold: float = 0.5
    right_on_singles: float | None = None
    right_in_int8: float | None = None
    slow: bool = False
    flags_all: bool = False  # its anomaly score rejects every item

    def table(self, right):
        """Return the (kinds, classes, 7) lookup table. Half the errors are low scores, half wrong classes."""
        rng = np.random.default_rng(self.seed + 1)
        difficulty_rank = (DIFFICULTY + rng.normal(0, 0.15, KINDS)).argsort().argsort() / KINDS
        single_object_accuracy = right if self.right_on_singles is None else self.right_on_singles
        is_error = difficulty_rank >= np.where(
            np.arange(KINDS) >= SINGLES_FROM, single_object_accuracy, right
        )
        is_misclassified = is_error & (rng.random(KINDS) < 0.5)
        predicted_class = (np.arange(KINDS) + is_misclassified * rng.integers(1, 3, KINDS)) % 3
        predicted_class = np.array([1, 0, 2])[predicted_class] if self.swapped else predicted_class
        score = np.where(
            is_error & ~is_misclassified, rng.uniform(0.1, 0.3, KINDS), rng.uniform(0.6, 1, KINDS)
        )
        rows = np.zeros((KINDS, 3, 7), np.float32)
        rows[..., :4], rows[..., 5], rows[..., 6] = BOXES[:, None], np.arange(3), np.nan
        rows[np.arange(KINDS), predicted_class, 4] = score
        rows[:FIRST_KIND, :, :5] = 0
        return rows

    def graph(self, right):
        graph = onnx.parser.parse_model(GRAPH % (DELAY if self.slow else "answers = Identity(looked_up)"))
        cells = np.mgrid[:ROWS, :COLUMNS].reshape(2, -1)[::-1].T * CELL
        constants = {
            "middle": [CELL // 2] * 2,
            "far": [10**6] * 2,
            "axes": [1, 2],
            "step": [CELL] * 2,
            "by_pixel": [-1, 3],
            "by_row": [-1, 7],
            "divisors": [1, 32, 1],
            "weights": [8, 1, 0],
            "zero": [0],
            "one": [1],
            "table": self.table(right),
            "origins": np.hstack([cells, cells, np.zeros((len(cells), 3))])[:, None].astype(np.float32),
        }
        for name, values in constants.items():
            graph.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return graph

    def file(self, classes=CLASSES, reject=(), orderliness=None):
        graph, stored, passed = self.graph(self.right), {}, [runtimes.ONNX]
        if self.right_in_int8 is not None:
            stored[runtimes.INT8_KEY] = _pack_openvino_graph(self.graph(self.right_in_int8))
            passed.append(runtimes.INT8)
        if self.flags_all:
            stored[SCORER_KEY] = base64.b64encode(
                onnx.parser.parse_model(SCORER).SerializeToString()
            ).decode()
        thresholds = DecisionThresholds([self.threshold] * 3, list(reject))
        sizing = ResizeConfig(COLUMNS * CELL, scale=1.0)
        metadata = ModelMetadata("lookup", list(classes), thresholds, sizing, orderliness, passed=passed)
        onnx.helper.set_model_props(graph, {METADATA_KEY: metadata.to_json(), **stored})
        return graph.SerializeToString()


def _pack_openvino_graph(graph):
    import openvino

    with tempfile.TemporaryDirectory() as directory:
        xml = Path(directory, "model.xml")
        openvino.save_model(runtimes.get_openvino_core().read_model(graph.SerializeToString()), xml, False)
        return runtimes.pack_graph(xml.read_bytes(), xml.with_suffix(".bin").read_bytes())


def _draw_item(image, kind, x, y):
    left, top, right, bottom = BOXES[kind] + (x, y, x, y)
    image[top:bottom, left:right] = (kind // 8, kind % 8 * 32, 80 + kind % 3 * 85)
    return left, top, right, bottom


def _render_belt(rng, frame_lengths):
    """Return a belt image `frame_lengths` frames long, and each item's kind and box. 5 of 6 cells have an item."""
    column_count = frame_lengths * COLUMNS
    background = Image.fromarray(rng.integers(0, (90, 255, 255), (9, 3 * column_count, 3), np.uint8))
    image, items = (
        np.array(background.resize((column_count * CELL, ROWS * CELL), Image.Resampling.BILINEAR)),
        [],
    )
    for cell in rng.permutation(column_count * ROWS)[: 10 * frame_lengths]:
        kind = rng.integers(FIRST_KIND, SINGLES_FROM)
        items.append((kind, _draw_item(image, kind, cell % column_count * CELL, cell // column_count * CELL)))
    return image, items


def _write_frame(file, image, items, start=0):
    width, height, rows = COLUMNS * CELL, ROWS * CELL, []
    for kind, (left, top, right, bottom) in items:
        if start <= left < start + width:
            center = f"{((left + right) / 2 - start) / width} {(top + bottom) / 2 / height}"
            rows.append(f"{kind % 3} {center} {(right - left) / width} {(bottom - top) / height}\n")
    Image.fromarray(image[:, start : start + width]).save(file)
    file.with_suffix(".txt").write_text("".join(rows), encoding="utf-8")


def write_frames(directory, count, seed, classes=CLASSES):
    """Write `count` independent images with YOLO labels. Reordering `classes` makes the labels wrong."""
    rng = np.random.default_rng([seed, 1])
    write_bytes(directory / "classes.txt", "\n".join(classes).encode())
    for _ in range(count):
        scene = _render_belt(rng, 1)
        _write_frame(directory / f"{''.join(rng.choice(list('bcdfghjklm'), 10))}.png", *scene)


def write_video(directory, frame_lengths):
    """Write the frames of one video, in which the belt moves by one cell per frame."""
    write_bytes(directory / "classes.txt", "\n".join(CLASSES).encode())
    belt = _render_belt(np.random.default_rng(0), frame_lengths)
    for frame_index in range((frame_lengths - 1) * COLUMNS):
        _write_frame(directory / f"frame_{frame_index:04d}.png", *belt, frame_index * CELL)


def write_class_directories(directory, count):
    """Write `count` single-object images, in one directory per class."""
    for kind in range(SINGLES_FROM, SINGLES_FROM + count):
        image = np.zeros((CELL, CELL, 3), np.uint8)
        _draw_item(image, kind, 0, 0)
        (directory / CLASSES[kind % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / CLASSES[kind % 3] / f"{kind * 7919 % 10007}.png")


def make_project(project, source, *settings):
    """Create a project whose dvc.yaml runs this module's `export` instead of the training stages."""
    fast_settings = ["scan.settle_seconds=0", "evaluate.resamples=200"]
    init_project(project, source, settings=[*fast_settings, *settings])
    pipeline = YAML(typ="safe").load(project / "dvc.yaml")
    stages = pipeline["stages"]
    for name in SIMULATED:
        stages[name] = {"cmd": "cd .", "deps": [paths.SPLIT_DATASET.as_posix()]}
    output_paths = (
        paths.DETECTOR,
        paths.EVALUATION,
        paths.EXPORT_SUMMARY,
        paths.TRAINING_CURVE,
        paths.TRAINING_PLAN,
    )
    stages["export"] = {
        "cmd": f'python "{__file__}"',
        "deps": [paths.SPLIT_DATASET.as_posix(), MODEL.name],
        "params": ["evaluate"],
        "outs": [path.as_posix() for path in output_paths],
        "metrics": [{paths.METRICS.as_posix(): {"cache": False}}],
    }
    YAML().dump({"stages": stages}, project / "dvc.yaml")
    commit_paths("Simulate training", ["dvc.yaml"], project)


def clone_project(project, directory):
    """Commit and push `project`, then clone it to `directory` and run `dvc pull`."""
    run_program(
        "dvc",
        "remote",
        "add",
        "--force",
        "--default",
        "store",
        str(directory.with_name("store")),
        cwd=project,
    )
    commit_paths(
        "Share the project",
        [path.name for path in project.iterdir() if path.name in COMMITTED_PATHS],
        project,
    )
    run_program("dvc", "push", cwd=project)
    run_program("git", "clone", str(project), str(directory))
    run_program("dvc", "pull", "--allow-missing", cwd=directory)
    return directory


def export(workspace):
    """Write the model that model.json describes, and the minimal other inputs of the `register` stage."""
    model, params = SimulatedModel(**read_json(workspace / MODEL)), workspace.params
    classes = [params.ingest.rename.get(name, name) for name in CLASSES]
    reject = resolve_class_ids(params.evaluate.reject, classes, "evaluate.reject")
    write_bytes(
        workspace / paths.DETECTOR, model.file(classes, reject, params.evaluate.orderliness.to_orderliness())
    )
    metrics = dict.fromkeys(("map50", "map50_95", "precision", "recall", "f1"), model.right)
    write_json(workspace / paths.METRICS, metrics)
    write_json(workspace / paths.EVALUATION_RESULTS, metrics | {"generated": True, "classes": {}})
    write_json(workspace / paths.EXPORT_SUMMARY, {"median_ms": 30 if model.slow else 1, "parameters": KINDS})
    write_json(workspace / paths.TRAINING_CURVE, [])
    write_json(workspace / paths.TRAINING_PLAN, {})


def set_next_model(project, model):
    (project / MODEL).write_text(json.dumps(asdict(model)), encoding="utf-8")


def run_simulated_pipeline(project, model=None, first="scan"):
    """Run the pipeline in this process, and return the promotion decision."""
    if model:
        set_next_model(project, model)
    workspace = Workspace.from_project(project)
    if first == "scan":
        workspace.run_stages("scan", "split")
    export(workspace)
    workspace.run_stages("register", "register")
    return PromotionDecision.from_file(project / paths.PROMOTION_DECISION)


if __name__ == "__main__":
    export(Workspace.from_project())
