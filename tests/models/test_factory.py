import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from ultralytics.nn.tasks import DetectionModel

from sortline.augment.transforms import build_transforms
from sortline.errors import SortlineError
from sortline.export.onnx_export import embed_metadata, export_detector_to_onnx
from sortline.inference.detector import ModelMetadata, OnnxDetector
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.images import ResizeConfig
from sortline.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from sortline.models.complexity import measure_model_complexity
from sortline.models.factory import MODEL_BUILDERS, create_model
from sortline.models.network import ModelSpec
from sortline.models.postprocessing import DetectorWithPostprocessing
from sortline.models.ultralytics_weights import copy_matching_weights, load_pretrained_weights
from sortline.models.variants import MODEL_VARIANTS
from sortline.pipeline.params import load_params
from sortline.project.init import init_project
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan
from sortline.training.collate import collate_samples
from sortline.training.optim import create_optimizer
from sortline.training.settings import TrainParams
from support.helpers import make_box_row

PLAN = TrainingPlan(128, 128, [8, 16, 32], [[20 + 5 * index, 24 + 4 * index] for index in range(9)], 0.9, 100)
TOLERANCE = {
    "wt-yolom": 0.03,
    "yolov4-mobilenetv3": 0.03,
    "molinet": 0.05,
    "lmd-yolo": 0.05,
    "tobacco-yolo": 0.1,
}


def make_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8)


def test_model_builders_cover_all_variants():
    assert list(MODEL_BUILDERS) == list(MODEL_VARIANTS)


@pytest.mark.integration
@pytest.mark.parametrize("model", TOLERANCE)
def test_model_complexity_matches_published_values(model):
    complexity = measure_model_complexity(model)
    assert complexity["parameters"] == pytest.approx(complexity["published_parameters"], rel=TOLERANCE[model])
    assert complexity["gflops"] == pytest.approx(complexity["published_gflops"], rel=0.15)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "switches"),
    [
        (model, row.switches)
        for model, variant in MODEL_VARIANTS.items()
        for row in variant.ablation_rows.values()
    ],
)
def test_ablation_model_has_gradient_for_every_parameter(model, switches):
    torch.manual_seed(0)
    network = create_model(ModelSpec(model, ["a", "b"], PLAN, switches))
    sum(
        network(
            *collate_samples([(make_noise_image(64, 64, seed), make_box_row([1])) for seed in (0, 1)])
        ).values()
    ).backward()
    assert [
        name for name, weight in network.named_parameters() if weight.requires_grad and weight.grad is None
    ] == []


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "backbone"), [*((model, "mobilenet") for model in MODEL_VARIANTS), ("sortnet", "plain")]
)
def test_model_trains_saves_and_matches_on_both_runtimes(model, backbone, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then uses its no-op stub
    import openvino

    torch.manual_seed(0)
    spec = ModelSpec(model, ["a", "b"], replace(PLAN, oriented=[0, 1], backbone=backbone))
    network = create_model(spec)
    optimizer = create_optimizer(network, network.recipe, TrainParams(learning_rate=0.001))
    full, empty = (
        collate_samples([(make_noise_image(64, 128, seed), objects) for seed in (0, 1)])
        for objects in (make_box_row([0, 1], angle=[30, 120]), Detections.from_arrays())
    )
    for layer in network.modules():
        layer.momentum = 0.8  # so that the batch norm statistics converge in a few steps
    losses = []
    for batch in (empty, *[full] * 5):
        optimizer.zero_grad()
        losses.append(sum(network(*batch).values()))
        losses[-1].backward()
        optimizer.step()
    assert torch.stack(losses).isfinite().all()
    assert min(losses[2:]) < losses[1]

    save_checkpoint(tmp_path, Checkpoint(spec, network))
    detector = load_checkpoint(tmp_path).detector_with_postprocessing
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(
        embed_metadata(
            export_detector_to_onnx(detector, 17),
            ModelMetadata(model, spec.classes, DecisionThresholds([0.5] * 2), ResizeConfig(128)),
            {},
        )
    )
    image = make_noise_image(96, 160)  # not the size that the export traced
    expected = detector.run_inference(image)
    compiled = openvino.Core().compile_model(model_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for rows in (
        OnnxDetector(model_path).get_networks(image).proposal_network(image),
        compiled(image[None])[0],
    ):
        assert rows[:5, 4] == pytest.approx(expected[:5, 4], rel=0.01)
        # The order of equal scores is undefined, so NMS may suppress different boxes.
        differences = np.abs(np.nan_to_num(rows) - np.nan_to_num(expected[:5, None])).max(axis=2).min(axis=1)
        assert differences.min() < 0.1


@pytest.mark.parametrize("model", ["yolo11n", "yolo26n", "yolov10n"])
def test_yolo_model_matches_ultralytics(model):
    torch.manual_seed(0)
    reference = DetectionModel(f"{model}.yaml", nc=2, verbose=False)
    network = create_model(ModelSpec(model, ["a", "b"], PLAN))
    images = torch.from_numpy(np.stack([make_noise_image(64, 96, seed) for seed in range(4)]))
    for layer in reference.modules():
        layer.momentum = 1
    reference(images.permute(0, 3, 1, 2) / 255)
    counts = [sum(parameter.numel() for parameter in module.parameters()) for module in (reference, network)]
    assert counts == [copy_matching_weights(network, reference.state_dict())] * 2
    head = reference.eval().model[-1]
    head.end2end = model != "yolo11n"
    with torch.no_grad():
        head_outputs = reference(images.permute(0, 3, 1, 2) / 255)[1]
        head.xyxy = True
        expected = head._inference(head_outputs.get("one2one", head_outputs)).transpose(1, 2)
        torch.testing.assert_close(torch.cat(network.eval()(images), dim=2), expected, atol=0.02, rtol=1e-3)


def test_load_pretrained_weights_copies_matching_layers(tmp_path):
    reference = DetectionModel("yolo11n.yaml", nc=80, verbose=False)
    model_path = tmp_path / "best.pt"
    torch.save({"model": reference, "train_args": {"task": "detect"}}, model_path)
    network = create_model(ModelSpec("molinet", ["a"], PLAN))
    assert 1.7e6 < load_pretrained_weights(network, model_path) < 2e6
    assert torch.equal(network.body.model[8].cv1.conv.weight, reference.model[8].cv1.conv.weight)
    with pytest.raises(SortlineError, match="No layer"):
        load_pretrained_weights(create_model(ModelSpec("sortnet", ["a"], PLAN)), model_path)


def test_train_params_rejects_invalid_switch():
    with pytest.raises(ValueError, match="Did you mean 'kmeans'"):
        TrainParams(model="wt-yolom", switches={"kmean": False})
    with pytest.raises(ValueError, match="one of none, eca"):
        TrainParams(model="wt-yolom", switches={"attention": True})


@pytest.mark.parametrize("model", MODEL_VARIANTS)
def test_init_project_writes_preset_to_params_yaml(model, tmp_path):
    init_project(tmp_path, preset=model)
    params = load_params(tmp_path / "params.yaml").model_dump()
    assert params["train"]["model"] == model
    assert {
        key: params[key.split(".")[0]][key.split(".")[1]] for key in MODEL_VARIANTS[model].preset
    } == MODEL_VARIANTS[model].preset
    assert build_transforms(params["train"]["augment"])
    assert params["ingest"]["source"] == MODEL_VARIANTS[model].demo_overrides.get(
        "ingest.source", "datasets/demo"
    )


class StubNetwork(torch.nn.Linear):
    """Outputs the same box four times, with descending scores and different axes."""

    def forward(self, _):
        double_angles = 2 * torch.deg2rad(torch.tensor([[29.0, 135, 31, 138]]))
        boxes, scores = torch.tensor([[[0.0, 0, 50, 50]] * 4]), torch.tensor([[[0.9], [0.8], [0.7], [0.6]]])
        return boxes, scores, torch.stack([double_angles.cos(), double_angles.sin()], dim=2)


def test_nms_keeps_crossing_objects_and_suppresses_duplicates():
    rows = DetectorWithPostprocessing(StubNetwork(1, 1), 10, 0.6, [True]).run_inference(
        make_noise_image(64, 64)
    )
    assert rows[:, 6] == pytest.approx([29, 135], abs=0.01)
    assert (
        len(
            DecisionThresholds([0.5]).apply(
                Detections.from_arrays(rows[:, :4], rows[:, 5], rows[:, 4], rows[:, 6])
            )
        )
        == 2
    )
