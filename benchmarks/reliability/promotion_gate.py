"""Whether the gate promotes the better models and only those, over simulated nightly runs.

Each run adds a batch and a model. DVC's files, MLflow and the gate are real; the images and models are those of
tests/support/simulation.py. A model's true quality is its mAP50 on 500 correctly labelled, held-out images.
"""

import random
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

import sortline
from benchmarks.support import harness
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.versions import import_model
from sortline.registry.performance import create_evaluators

# The smallest difference in true mAP50 at which one model is clearly better than another.
MIN_CLEAR_GAIN = 0.05
BAD_BATCH_RATE = 0.1
# No model is clearly better than a champion above this accuracy, so a weak model is imported to replace it.
MAX_CHAMPION_ACCURACY = 0.85


def add_arguments(parser: ArgumentParser) -> None:
    harness.add_common_arguments(parser, data=False)
    parser.add_argument("--nights", type=int, default=40)
    parser.add_argument("--photos", type=int, default=200, help="in the first run; each later one adds 10")
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(args: Namespace) -> None:
    simulation = harness.import_test_support("simulation")
    work_directory, rng = harness.create_work_directory(args.work), random.Random(args.seed)
    source, project = work_directory / "source", work_directory / "project"
    simulation.write_frames(work_directory / "truth", 500, seed=10**9)
    holdout_set = sortline.read_labels(work_directory / "truth").dataset

    def compute_true_map50(model_path: Path) -> float:
        return create_evaluators(project / model_path)["onnx"].evaluate_dataset(holdout_set).score.map50

    simulation.write_frames(source / "first", args.photos, seed=1000 * args.seed)
    simulation.make_project(project, source, "evaluate.resamples=1000")
    champion = simulation.SimulatedModel(0.1)
    simulation.run_simulated_pipeline(project, champion)
    champion_map50 = compute_true_map50(paths.CHAMPION)

    offered: Counter[str] = Counter()
    promoted: Counter[str] = Counter()
    for run_index in range(1, args.nights + 1):
        if champion.right > MAX_CHAMPION_ACCURACY:
            champion = simulation.SimulatedModel(0.1, seed=run_index)
            (work_directory / "weak.onnx").write_bytes(champion.file())
            import_model(Workspace.from_project(project), work_directory / "weak.onnx")
            champion_map50 = compute_true_map50(paths.CHAMPION)
        seed, is_bad = 1000 * args.seed + run_index, rng.random() < BAD_BATCH_RATE
        # A bad batch has two classes swapped. It stays in the source, and that run's model learns the swap.
        classes = [simulation.CLASSES[index] for index in ((1, 0, 2) if is_bad else (0, 1, 2))]
        simulation.write_frames(source / f"night-{run_index}", 10, seed, classes)
        accuracy = min(max(champion.right + rng.uniform(-0.2, 0.2), 0.02), 1)
        candidate = simulation.SimulatedModel(accuracy, seed, swapped=is_bad)
        outcome = simulation.run_simulated_pipeline(project, candidate).outcome
        gain = compute_true_map50(paths.DETECTOR) - champion_map50
        category = (
            "close" if abs(gain) < MIN_CLEAR_GAIN else "clearly better" if gain > 0 else "clearly worse"
        )
        offered[category] += 1
        promoted[category] += outcome == "promoted"
        harness.print_metrics(night=run_index, bad_batch=is_bad, true_gain=gain, outcome=outcome)
        if outcome == "promoted":
            promoted["at all worse"] += gain < 0
            champion, champion_map50 = candidate, champion_map50 + gain
    harness.print_metrics(offered=offered, promoted=promoted, final_map50=champion_map50)
