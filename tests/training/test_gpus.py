"""GPU training, tested with a simulated device."""

import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from lightning_fabric import Fabric
from torch.nn.utils import clip_grad
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_flatten, tree_map

from sortline.augment.crop_samples import CropSample
from sortline.evaluation.average_precision import AveragePrecisionResult
from sortline.models.factory import create_crop_classifier, create_model
from sortline.models.network import ModelSpec
from sortline.models.postprocessing import add_postprocessing
from sortline.models.recipe import TrainingRecipe
from sortline.models.variants import MODEL_VARIANTS
from sortline.structures.plan import CropClassifierPlan, TrainingPlan
from sortline.training import devices, trainer
from sortline.training.collate import collate_crop_samples, collate_samples
from sortline.training.resume import ResumeFile
from sortline.training.settings import TrainParams
from support.helpers import make_box_row

PLAN = TrainingPlan(128, 128, [8, 16, 32], [[20 + 5 * index, 24 + 4 * index] for index in range(9)], 0.9, 100)
IMAGE = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
GPU = torch.device("cpu", 1)  # PyTorch treats it as distinct from "cpu"
aten = torch.ops.aten


class GpuTensor(torch.Tensor):
    """A tensor that reports another device, and stores its data on the CPU."""

    @torch.inference_mode(False)  # so that it may be a view of a weight
    def __new__(cls, cpu_tensor):
        tensor = cls._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            cpu_tensor.stride(),
            cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=GPU,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside SimulatedGpu")


class SimulatedGpu(TorchDispatchMode):
    """Rejects operands on mixed devices, as every GPU does, and float64, as Apple's MPS does."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
        uses_gpu = any(isinstance(tensor, GpuTensor) for tensor in tensors)
        ends_on_gpu = kwargs["device"] == GPU if kwargs.get("device") else uses_gpu
        if not uses_gpu and not ends_on_gpu:
            return operator(*args, **kwargs)
        self.operators.add(str(operator))
        if operator.overloadpacket not in (aten.to, aten._to_copy, aten.copy_):
            assert all(isinstance(tensor, GpuTensor) or not tensor.ndim for tensor in tensors), operator
        cpu_args, cpu_kwargs = tree_map(self._to_cpu, (args, kwargs))
        result = operator(*cpu_args, **cpu_kwargs)
        if not ends_on_gpu:
            return result
        if operator.overloadpacket is aten.to:
            return self._to_gpu(result)
        return return_and_correct_aliasing(operator, args, kwargs, tree_map(self._to_gpu, result))

    @staticmethod
    def _to_cpu(value):
        return (
            value.cpu_tensor
            if isinstance(value, GpuTensor)
            else "cpu"
            if isinstance(value, torch.device)
            else value
        )

    @staticmethod
    def _to_gpu(value):
        if not isinstance(value, torch.Tensor):
            return value
        assert value.dtype != torch.float64
        return GpuTensor(value)


class GpuFabric:
    """The subset of Fabric that training on one device uses."""

    device = GPU
    global_rank = local_rank = 0
    world_size = 1
    setup = staticmethod(lambda network, optimizer: (network, optimizer))
    to_device = staticmethod(lambda batch: tree_map(lambda tensor: tensor.to(GPU), batch))
    backward = staticmethod(torch.Tensor.backward)
    broadcast = staticmethod(lambda value: value)


@pytest.fixture
def gpu(monkeypatch):
    tensor = torch.tensor  # it creates its tensor outside of any dispatch mode
    monkeypatch.setattr(
        torch, "tensor", lambda *args, device="cpu", **kwargs: tensor(*args, **kwargs).to(device)
    )
    monkeypatch.setattr(clip_grad, "_device_has_foreach_support", lambda _: False)  # as on Apple's GPUs
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    yield SimulatedGpu()
    torch.__future__.set_overwrite_module_params_on_conversion(False)


@cache
def list_operators_missing_on_mps():
    """Return the operators for which PyTorch lists a kernel on some devices, but none on Apple's MPS."""
    listing = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry["func"].split("(")[0]: entry for entry in yaml.load(listing.read_bytes(), yaml.CSafeLoader)
    }
    missing = set()
    for name, entry in entries.items():
        delegate = entries.get(entry.get("structured_delegate"), {})
        devices = " ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())])
        if devices and "MPS" not in devices and "Composite" not in devices:
            missing.add(f"aten.{name}" if "." in name else f"aten.{name}.default")
    assert "aten.mkldnn_linear.default" in missing
    return missing


def make_job(network, batch, get_inference_function, steps=1):
    def validate(model_ema):
        assert len(get_inference_function(model_ema.eval())(IMAGE).shape) == 2
        return AveragePrecisionResult(np.full((10, 101, 2), 0.5), [])

    return trainer.TrainingJob(
        "test", network, TrainingRecipe(), trainer.TrainingDuration(steps), lambda *_: batch, validate
    )


@pytest.mark.parametrize("model", MODEL_VARIANTS)
@pytest.mark.integration
def test_fit_trains_and_validates_every_model_on_gpu(model, gpu):
    spec = ModelSpec(model, ["a", "b"], replace(PLAN, oriented=[0]))
    network = create_model(spec)
    batch = collate_samples([(IMAGE, make_box_row([0], angle=[30])), (IMAGE, make_box_row([]))])
    job = make_job(network, batch, lambda model_ema: add_postprocessing(model_ema, spec).run_inference)
    with gpu:
        trained, state = trainer.fit(replace(job, recipe=network.recipe), TrainParams(), GpuFabric(), None)
    assert np.isfinite(list(state.curve[0].values())).all()
    assert {type(tensor) for tensor in trained.state_dict().values()} == {torch.Tensor}
    assert "aten.convolution_backward.default" in gpu.operators
    assert not gpu.operators & list_operators_missing_on_mps()


@pytest.mark.integration
def test_fit_trains_and_resumes_crop_classifier_on_gpu(gpu, tmp_path, monkeypatch):
    batch = collate_crop_samples([CropSample(IMAGE, 1, np.zeros(4), True)] * 2)
    resume = ResumeFile(tmp_path / "resume.safetensors", "")

    def train_classifier(stop_at=None):
        torch.manual_seed(0)
        job = make_job(
            create_crop_classifier(CropClassifierPlan(64, "plain"), 2),
            batch,
            lambda model_ema: model_ema.run_inference,
            steps=3,
        )
        job = replace(job, load_batch=lambda state, _: sys.exit() if state.step == stop_at else batch)
        with gpu:
            resume_file = resume if stop_at else None
            return trainer.fit(job, TrainParams(optimizer="muon"), GpuFabric(), resume_file)[0]

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(SystemExit):
        train_classifier(stop_at=2)
    resumed = train_classifier(stop_at=1)  # not reached, since it resumes at step 2
    assert all(
        map(
            torch.equal, resumed.state_dict().values(), train_classifier().state_dict().values(), strict=False
        )
    )
    assert not gpu.operators & list_operators_missing_on_mps()


def test_launch_fabric_uses_float32_and_deterministic_kernels_on_cuda(monkeypatch):
    monkeypatch.setattr(devices, "select_device", lambda _: "cuda")
    monkeypatch.setattr(devices, "Fabric", lambda **options: Fabric(**options | {"accelerator": "cpu"}))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    try:
        fabric = devices.launch_fabric(TrainParams(), None)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert fabric.setup(torch.nn.Identity())(torch.tensor(301.0)).item() == 301  # bfloat16 gives 300
