"""The anomaly score, from full images through the exported model.

`corn` excludes foreign bodies from training, and `coffee` trains on good beans only; `peers` evaluates anomalib's
models on the same beans. `eggs` pastes objects into a real video, and needs the --work of `accuracy no-labels DATA
eggs`. `belt` is the impurity module's ablation on generated video.
"""

import math
import time
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import sortline
from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.pasted_video import PastedVideo
from benchmarks.support.projects import create_corn_project, load_split_dataset, train_project
from sortline.data.synthetic import herbs
from sortline.data.synthetic.belt import BeltVideo
from sortline.evaluation.anomalies import compute_auroc
from sortline.io import images
from sortline.io.csv_files import write_csv
from sortline.io.files import write_bytes
from sortline.line.belt import AreaScanProcessor
from sortline.line.impurities.fitting import ImpurityCounts, sum_impurity_counts
from sortline.line.impurities.settings import IMPURITY_STEPS, ImpuritySettings
from sortline.ops.boxes import small_box_iou
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.structures.detections import Detections
from sortline.system.memory import configure_allocator

FOREIGN_BODY_CLASS = "cuerpos_extranos"


def evaluate_corn(args: Namespace) -> None:
    dataset = load_split_dataset(args.data, "corn")
    foreign_id = dataset.classes.index(FOREIGN_BODY_CLASS)
    project = args.work / "no-foreign-bodies"
    create_corn_project(
        project, args.data, lambda record: foreign_id not in record.objects.class_id, args.set
    )
    detector = sortline.Detector(train_project(project))
    records = dataset.select_split(args.split).photos
    if args.split == "val":
        records += [
            record for record in dataset.select_split("train") if foreign_id in record.objects.class_id
        ]
    scores_by_image = []
    for record in records:
        detections = detector.detect(dataset.load_image(record))
        # Each label takes the highest score of the boxes that cover half of it, or that it half covers.
        overlaps = small_box_iou(record.objects.xyxy, detections.xyxy) > 0.5
        scores_by_image.append((overlaps * detections.anomaly_score).max(axis=1, initial=0))
    scores = np.concatenate(scores_by_image)
    is_foreign = Detections.merge([record.objects for record in records]).class_id == foreign_id
    bodies, kernels = scores[is_foreign], scores[~is_foreign]
    auroc = compute_auroc(kernels, bodies)
    print_metrics(bodies=len(bodies), boxed=int((bodies > 0).sum()), kernels=len(kernels), auroc=auroc)
    default_rate = Workspace.from_project(project).params.evaluate.max_flagged
    for rate in (default_rate, 0.03, 0.04, 0.05):
        threshold = math.log(rate, default_rate)  # the score that `evaluate.max_flagged=rate` would map to 1
        print_metrics(
            max_flagged=rate,
            bodies=int((bodies > threshold).sum()),
            kernels=float((kernels > threshold).mean()),
        )


def list_beans(data_directory: Path, split: str, class_name: str) -> list[Path]:
    return sorted((data_directory / "coffee" / split / class_name).iterdir())


def score_beans(
    args: Namespace, model: str, score_image: Callable[[np.ndarray], float]
) -> dict[str, np.ndarray]:
    """Print AUROC and the CPU time for a decoded image, and return the scores by class name."""
    images_by_class = {
        name: [images.decode_image(path.read_bytes()) for path in list_beans(args.data, args.split, name)]
        for name in ("good", "bad")
    }
    score_image(images_by_class["good"][0])  # warm-up
    start_time = time.process_time()
    scores = {name: np.array(list(map(score_image, beans))) for name, beans in images_by_class.items()}
    milliseconds = 1000 * (time.process_time() - start_time) / sum(map(len, scores.values()))
    print_metrics(model=model, auroc=compute_auroc(scores["good"], scores["bad"]), ms=milliseconds)
    return scores


def evaluate_coffee(args: Namespace) -> None:
    """The project's validation and test images are the good beans of the dataset's `val` split."""
    project = args.work / f"coffee-{args.defects}"
    if not project.exists():
        bad_paths, val_paths = list_beans(args.data, "train", "bad"), list_beans(args.data, "val", "good")
        rows = [(path, "train") for path in list_beans(args.data, "train", "good")]
        rows += [(path, "val" if index < 80 else "test") for index, path in enumerate(val_paths)]
        rows += [
            (bad_paths[index * len(bad_paths) // args.defects], "train") for index in range(args.defects)
        ]
        source = project.with_name(f"{project.name}-photos")
        for path, _ in rows:
            write_bytes(source / path.parent.name / path.name, path.read_bytes())
        split_path = source.with_suffix(".csv")
        split_rows = [(f"{path.parent.name}/{path.name}", split) for path, split in rows]
        write_csv(split_path, ("image", "split"), split_rows)
        reject = ["evaluate.reject=bad"] if args.defects else []
        init_project(project, source, settings=[f"split.file={split_path}", *reject, *args.set])
    detector = sortline.Detector(train_project(project))

    def score_image(image: np.ndarray) -> float:
        """Return the score of the detection nearest the center, or 0 without one, since that bean would pass."""
        detections = detector.detect(image)
        distances = np.abs(detections.xyxy[:, :2] + detections.xyxy[:, 2:] - image.shape[1::-1]).sum(axis=1)
        return float(detections.anomaly_score[distances.argmin()]) if len(detections) else 0

    scores = score_beans(args, "sortline", score_image)
    print_metrics(**{f"{name}_flagged": float((values > 1).mean()) for name, values in scores.items()})
    print_metrics(without_a_box=sum(int((values == 0).sum()) for values in scores.values()))


def evaluate_anomalib(args: Namespace) -> None:
    """The image sizes and PatchCore's coreset are smaller than anomalib's defaults, which makes them faster."""
    import torch
    from anomalib.models.image.anomaly_dino.torch_model import AnomalyDINOModel
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel
    from torchvision.transforms.v2.functional import normalize

    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    def evaluate_model(name: str, model: torch.nn.Module, image_size: int, fit: Callable[[], None]) -> None:
        def run_model(image: np.ndarray) -> Any:
            batch = torch.from_numpy(images.resize_image(image, image_size, image_size)).permute(2, 0, 1)[
                None
            ]
            return model(normalize(batch / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

        model.eval().training = True  # it collects features, with its backbone frozen
        for path in list_beans(args.data, "train", "good"):
            run_model(images.decode_image(path.read_bytes()))
        fit()
        configure_allocator()  # only after `fit`: with it, coreset selection fragments the heap
        model.eval()
        score_beans(args, name, lambda image: float(run_model(image).pred_score))

    patchcore = PatchcoreModel(["layer2", "layer3"])

    def fit_coreset() -> None:
        patchcore.embedding_store = [
            rows[torch.randperm(len(rows))[:40]] for rows in patchcore.embedding_store
        ]
        patchcore.subsample_embedding(0.25)

    evaluate_model("PatchCore", patchcore, 160, fit_coreset)
    dino = AnomalyDINOModel()
    evaluate_model("AnomalyDINO", dino, 168, dino.fit)


def evaluate_eggs(args: Namespace) -> None:
    """A pasted object is reported by an `impurity` event, or by an `item` event with `reject`."""
    detector = sortline.Detector(args.work / "eggs/project" / paths.DETECTOR)

    def collect_events(frames: Iterable[np.ndarray]) -> list[dict]:
        line = sortline.Line(detector)
        return [event for index, frame in enumerate(frames) for event in line.step(frame, index / 30)]

    def count_event_types(events: Iterable[dict]) -> Counter[str]:
        return Counter(
            "rejected item" if event["event"] == "item" and event["reject"] else event["event"]
            for event in events
        )

    for seed in args.seeds:
        video = PastedVideo(args.data, detector, 20, seed)
        events = collect_events(video.render_frames())
        outcomes = []
        for pasted in video.objects:
            matched = [event for event in events if "xyxy" in event and video.contains_event(pasted, event)]
            events = [event for event in events if event not in matched]
            outcomes.append("+".join(count_event_types(matched).elements()) or f"missed ({pasted.source})")
        print_metrics(seed=seed, objects=Counter(outcomes), other_events=count_event_types(events))
    print_metrics(clean=count_event_types(collect_events(video.original_frames)))


def evaluate_belt(args: Namespace) -> None:
    """Each impurity of the generated belt should give one event, whose position is within its box."""
    project = args.work / "herbs"
    if not project.exists():
        init_project(project, settings=["ingest.source=datasets/demo-herbs", *args.set])
    detector = sortline.Detector(train_project(project))
    ablations = {"default": ()} | {f"without {step}": (step,) for step in IMPURITY_STEPS}
    counts_by_ablation = defaultdict(list)
    for seed in range(3000, 3012):
        video = BeltVideo(150, seed)
        frames = [video.render_frame(index)[0] for index in range(len(video))]
        proposals = [detector.get_networks(frame).predict_proposals(frame) for frame in frames]
        for name, disabled_steps in ablations.items():
            processor = AreaScanProcessor(detector, impurities=ImpuritySettings(without=disabled_steps))
            events = [
                event
                for index, frame in enumerate(frames)
                for event in processor.step_with(frame, proposals[index], index / 30, index)
                if event["event"] == "impurity"
            ]
            counts_by_ablation[name].append(match_impurity_events(video, events))
    for name, counts in counts_by_ablation.items():
        total = sum_impurity_counts(counts)
        print_metrics(settings=name, **total.compute_metrics(), **total._asdict())


def match_impurity_events(video: BeltVideo, events: list[dict]) -> ImpurityCounts:
    boxes = video.detections.xyxy[video.detections.class_id == len(herbs.CLASSES)]
    is_matched = np.zeros(len(boxes), bool)
    for event in events:
        point = np.array([event["x"] + video.frame_offsets[event["frame"]], event["y"]])
        contains_point = (boxes[:, :2] <= point).all(axis=1) & (point <= boxes[:, 2:]).all(axis=1)
        is_matched[np.flatnonzero(~is_matched & contains_point)[:1]] = True
    return ImpurityCounts.from_matches(is_matched, boxes, len(events) - int(is_matched.sum()))


TRIALS = {
    "corn": evaluate_corn,
    "coffee": evaluate_coffee,
    "peers": evaluate_anomalib,
    "eggs": evaluate_eggs,
    "belt": evaluate_belt,
}


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, settings=True)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument(
        "--split", default="test", help="to evaluate; corn's `val` adds train's foreign bodies"
    )
    parser.add_argument("--defects", type=int, default=0, help="labelled bad beans for `coffee`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="of the pasted objects")


def run_benchmark(args: Namespace) -> None:
    args.work = create_work_directory(args.work)
    TRIALS[args.trial](args)
