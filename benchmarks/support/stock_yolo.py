"""Stock Ultralytics YOLO, trained by its own trainer at its best settings, and evaluated with Sortline's mAP."""

import sortline.models  # noqa: F401 (keeps Ultralytics offline and away from the user's own settings)

# isort: split
import shutil
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ultralytics
from ultralytics.utils.nms import non_max_suppression

from sortline.data.writing import format_yolo_labels
from sortline.evaluation.average_precision import compute_average_precision
from sortline.inference.items import MIN_SCORE
from sortline.inference.latency import DetectFunction
from sortline.inference.postprocessing import predict_dataset, run_proposal_network
from sortline.io import images
from sortline.io.files import read_json, write_bytes, write_json
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.memory import configure_allocator

BATCH_SIZE = 16
EXPORT_OPTIONS: dict[str, dict[str, Any]] = {
    "onnx": {"format": "onnx", "simplify": False},
    "openvino": {"format": "openvino"},
    "int8": {"format": "openvino", "quantize": 8},
}


def copy_dataset(dataset: Dataset, directory: Path) -> Path:
    """Copy `dataset` and return its data.yaml. Ultralytics writes caches into it and rewrites corrupt images."""
    for index, record in enumerate(dataset):
        boxes = replace(record, objects=Detections.from_arrays(record.objects.xyxy, record.objects.class_id))
        name, suffix = f"{record.split}/{index}", Path(record.path).suffix
        write_bytes(directory / f"images/{name}{suffix}", dataset.source.read_bytes(record.path))
        write_bytes(directory / f"labels/{name}.txt", format_yolo_labels(boxes).encode())
    splits = {split: f"images/{split}" for split in ("train", "val", "test")}
    write_json(directory / "data.yaml", {"path": str(directory), **splits, "names": dataset.classes})
    return directory / "data.yaml"


def evaluate_network(network: Any, dataset: Dataset, image_size: int) -> dict[str, float]:
    """Compute mAP with multi-label NMS, as Ultralytics' own validation does."""

    @torch.inference_mode()
    def run_network(image: np.ndarray) -> np.ndarray:
        outputs = network(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
        rows = non_max_suppression(outputs, MIN_SCORE, 0.7, multi_label=True, max_time_img=60)[0].numpy()
        return np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan)

    config = images.ResizeConfig(image_size)
    detections = predict_dataset(dataset, lambda image: run_proposal_network(run_network, image, config))
    result = compute_average_precision(dataset.list_detections(), detections, len(dataset.classes))
    return {"map50": round(result.map50, 4), "map50_95": round(result.map50_95, 4)}


def train_model(
    weights: str, dataset: Dataset, image_size: int, epochs: int, directory: Path
) -> dict[str, Any]:
    """Train from `weights`, and save the epoch with the best validation mAP50-95 in `directory` as best.pt.

    The returned curve's `seconds` is CPU time per thread, excluding validation and saving.
    """
    configure_allocator()
    thread_count = torch.get_num_threads()
    curve: list[dict[str, float]] = []
    data_path = copy_dataset(dataset, directory / "data")
    model = ultralytics.YOLO(weights)
    elapsed_seconds = 0.0
    start_time = time.process_time()

    def stop_timer(_trainer: Any) -> None:
        nonlocal elapsed_seconds
        elapsed_seconds += (time.process_time() - start_time) / thread_count

    def validate_epoch(trainer: Any) -> None:
        nonlocal start_time
        metrics = evaluate_network(trainer.ema.ema.float().eval(), dataset.select_split("val"), image_size)
        if all(metrics["map50_95"] > previous["map50_95"] for previous in curve):
            shutil.copy(trainer.last, directory / "best.pt")
        curve.append({"seconds": round(elapsed_seconds, 1), **metrics})
        print(weights, len(curve), curve[-1], flush=True)
        start_time = time.process_time()

    # By default, Ultralytics leaves one core idle, and logs to any installed MLflow or DVC.
    model.add_callback("on_train_start", lambda _trainer: torch.set_num_threads(thread_count))
    ultralytics.settings.update(mlflow=False, dvc=False, raytune=False, sync=False)
    model.add_callback("on_train_epoch_end", stop_timer)
    model.add_callback("on_model_save", validate_epoch)
    model.train(
        data=str(data_path),
        epochs=epochs,
        imgsz=image_size,
        batch=BATCH_SIZE,
        nbs=BATCH_SIZE,
        cache="ram",
        device="cpu",
        deterministic=False,
        val=False,
        plots=False,
        project=str(directory),
        exist_ok=True,
    )
    best_network = ultralytics.YOLO(directory / "best.pt").model.eval()
    return {"curve": curve, "test": evaluate_network(best_network, dataset.select_split("test"), image_size)}


def export_models(directory: Path, frame: np.ndarray, image_size: int) -> dict[str, DetectFunction]:
    """Export `directory`'s best.pt to each CPU format at `frame`'s aspect ratio. Return each one's `predict`."""
    configure_allocator()
    shape = images.preprocess_image(frame, images.ResizeConfig(image_size))[0].shape[:2]
    detect_functions: dict[str, DetectFunction] = {}
    is_nms_free = hasattr(ultralytics.YOLO(directory / "best.pt").model.model[-1], "one2one_cv2")
    for (name, options), nms in product(EXPORT_OPTIONS.items(), [None, False][: 1 + is_nms_free]):
        weights_path = directory / f"{name}-{nms}/best.pt"
        cache_path = weights_path.with_name("path.json")
        if not cache_path.exists():
            write_bytes(weights_path, (directory / "best.pt").read_bytes())
            calibration = {"data": str(directory / "data/data.yaml")} if "quantize" in options else {}
            export_path = ultralytics.YOLO(weights_path).export(
                imgsz=shape, nms=nms, **options, **calibration
            )
            write_json(cache_path, str(export_path))
        model = ultralytics.YOLO(read_json(cache_path), task="detect")
        detect_functions[name + ", no NMS" * (nms is False)] = partial(
            model.predict, imgsz=shape, verbose=False
        )
    return detect_functions


def measure_tracking_fps(model_path: Path, video_path: Path, **track_options: str) -> float:
    """Return the frames per second of Ultralytics' `track`, excluding 50 warm-up frames."""
    configure_allocator()
    model = ultralytics.YOLO(model_path, task="detect")
    times = [
        time.perf_counter() for _ in model.track(video_path, stream=True, verbose=False, **track_options)
    ][50:]
    return (len(times) - 1) / (times[-1] - times[0])
