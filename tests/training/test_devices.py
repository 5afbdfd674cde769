"""Device selection and precision settings, with a mocked CUDA runtime."""

import pytest
import torch
from lightning_fabric import Fabric

from sortline.errors import SortlineError
from sortline.training import devices
from sortline.training.settings import TrainParams

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120"]


@pytest.fixture
def mock_cuda(monkeypatch):
    def set_gpu(capability, architectures=ARCHITECTURES):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")

    return set_gpu


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((6, 1), ARCHITECTURES, "cpu"),
        ((7, 0), ARCHITECTURES, "cpu"),
        ((7, 5), ARCHITECTURES, "cuda"),
        ((8, 9), ARCHITECTURES, "cuda"),
        ((9, 0), ARCHITECTURES, "cuda"),
        ((12, 1), ARCHITECTURES, "cuda"),
        ((13, 0), ARCHITECTURES, "cpu"),
        ((13, 0), [*ARCHITECTURES, "compute_120"], "cuda"),
        ((6, 1), [*ARCHITECTURES, "compute_120"], "cpu"),
        ((9, 4), ["gfx90a", "gfx942"], "cuda"),
    ],
)
def test_select_device_returns_cuda_only_when_build_supports_gpu(
    mock_cuda, capability, architectures, expected
):
    mock_cuda(capability, architectures)
    assert devices.select_device("auto") == expected


def test_select_device_warns_for_auto_and_raises_for_cuda_when_gpu_is_unsupported(mock_cuda, capsys):
    cause = (
        f"Test GPU has compute capability 6.1 and PyTorch {torch.__version__} "
        "was built for 7.5, 8.0, 9.0, 10.0, 12.0"
    )
    mock_cuda((6, 1))
    assert devices.select_device("cpu") == "cpu"
    assert not capsys.readouterr().err
    devices.select_device("auto")
    assert capsys.readouterr().err == f"Warning: training uses the CPU, because {cause}.\n"
    with pytest.raises(SortlineError) as error:
        devices.select_device("cuda")
    assert cause in str(error.value)


def test_launch_fabric_disables_tf32_on_cuda(monkeypatch):
    monkeypatch.setattr(devices, "select_device", lambda _: "cuda")
    monkeypatch.setattr(devices, "enable_determinism", lambda: None)
    monkeypatch.setattr(devices, "Fabric", lambda **options: Fabric(**options | {"accelerator": "cpu"}))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cudnn.allow_tf32 = True  # the default, which an earlier test may have changed
    devices.launch_fabric(TrainParams(), None)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cudnn.allow_tf32  # raises if it disagrees with `fp32_precision`
