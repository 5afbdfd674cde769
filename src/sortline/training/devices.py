"""Device selection, thread count, numerical precision and distributed (DDP) setup for training."""

import logging
import os
import re
import socket
import uuid
import warnings
from pathlib import Path

import psutil
import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy

from sortline.errors import SortlineError
from sortline.models import IS_THREAD_COUNT_USER_SET
from sortline.system.memory import configure_allocator
from sortline.system.parallel import get_cpu_count
from sortline.training.settings import TrainParams

logger = logging.getLogger(__name__)

MAX_WORKER_COUNT = 4
WORKER_MEMORY_BYTES = 3 << 30  # each worker has its own image cache and imports torch


def set_thread_count() -> None:
    """Set PyTorch's thread count so that one core stays free for `watch` and other programs.

    Its threads synchronize, so all slow down when one has no core. The count ignores the current load, since
    the trained weights depend on it.
    """
    if not IS_THREAD_COUNT_USER_SET:
        torch.set_num_threads(
            max(1, min(psutil.cpu_count(logical=False) or get_cpu_count(), get_cpu_count() - 1))
        )


def find_cuda_incompatibility() -> str | None:
    """Return why this PyTorch build cannot run on GPU 0, which `torch.cuda.is_available` does not check.

    It launches no kernel, so DDP processes do not each allocate a CUDA context on that GPU.
    """
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # as in ROCm builds
        return None
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about the same cause, over many lines
        major, minor = torch.cuda.get_device_capability(0)
    targets = [
        (kind, (int(target_major), int(target_minor))) for kind, target_major, target_minor in architectures
    ]
    # A binary (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    if any(
        target <= (major, minor) and (kind == "compute" or target[0] == major) for kind, target in targets
    ):
        return None
    supported = ", ".join("{}.{}".format(*target) for target in sorted({target for _, target in targets}))
    return (
        f"{torch.cuda.get_device_name(0)} has compute capability {major}.{minor} "
        f"and PyTorch {torch.__version__} was built for {supported}"
    )


def select_device(requested_device: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if requested_device in ("auto", "cuda") and available["cuda"] and (cause := find_cuda_incompatibility()):
        if requested_device == "cuda":
            raise SortlineError(
                f"train.device is cuda, but {cause}; install a PyTorch build for this GPU, or set it to cpu."
            )
        logger.warning(f"Warning: training uses the CPU, because {cause}.")
        return "cpu"
    if requested_device == "auto":
        return next(name for name, is_available in available.items() if is_available)
    if not available[requested_device]:
        raise SortlineError(
            f"train.device is {requested_device}, but PyTorch finds no such GPU here. Set it to auto."
        )
    return requested_device


def enable_determinism() -> None:
    """Select deterministic GPU kernels, since the fastest ones sum in a varying order.

    PyTorch warns for the few layers that have none.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=True)


def disable_tf32() -> None:
    """Disable TF32, with which cuDNN by default rounds a convolution's inputs to 10 mantissa bits.

    Matrix products default to float32.
    """
    # If the legacy flag disagrees with `fp32_precision`, reading it raises, and `torch.export` reads it.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]


def compute_worker_count(fabric: Fabric, device_count: int) -> int:
    """Return the data loading `num_workers` per device: 0 on the CPU, whose cores training needs."""
    if fabric.device.type == "cpu":
        return 0
    max_total_workers = min(
        get_cpu_count() - device_count, psutil.virtual_memory().available // WORKER_MEMORY_BYTES
    )
    return max(0, min(MAX_WORKER_COUNT, max_total_workers // device_count))


class SingleNodeDDPStrategy(DDPStrategy):
    """DDP with a file for rendezvous. PyTorch's default would listen on every network interface."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self._rendezvous_file = os.environ.setdefault(
            "SORTLINE_DDP_FILE", str(directory.resolve() / f"ddp-{uuid.uuid4().hex}")
        )
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))  # the loopback interface

    def setup_environment(self) -> None:
        backend = "nccl" if self.root_device.type == "cuda" else "gloo"
        store = torch.distributed.FileStore(self._rendezvous_file, self.num_processes)
        torch.distributed.init_process_group(
            backend, store=store, rank=self.local_rank, world_size=self.num_processes
        )
        super().setup_environment()


def launch_fabric(params: TrainParams, rendezvous_directory: Path | None) -> Fabric:
    """Configure the device and launch Fabric, which reruns this command for each additional device.

    Single-node DDP keeps its rendezvous file in `rendezvous_directory`.
    """
    configure_allocator()
    set_thread_count()
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    device = select_device(params.device)
    available = {"cuda": torch.cuda.device_count(), "mps": 1}.get(device, params.devices)
    if params.devices > available:
        raise SortlineError(f"train.devices is {params.devices}, but this machine has {available}. Lower it.")
    if device == "cuda":
        enable_determinism()
        disable_tf32()
    strategy = (
        "ddp"
        if params.nodes > 1
        else SingleNodeDDPStrategy(rendezvous_directory)
        if rendezvous_directory and params.devices > 1
        else "auto"
    )
    fabric = Fabric(
        accelerator=device,
        strategy=strategy,
        devices=params.devices,
        num_nodes=params.nodes,
        # Mixed precision would round the target boxes, and the positions that some layers sample at.
        precision="32-true",
    )
    fabric.launch()
    return fabric
