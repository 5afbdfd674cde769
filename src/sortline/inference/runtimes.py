"""Inference runtimes (ONNX Runtime, OpenVINO, CUDA, TensorRT), and selection of the fastest."""

import base64
import importlib.util
import json
import logging
import platform
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from platformdirs import user_cache_path

from sortline.inference import gpus
from sortline.inference.latency import DetectFunction, measure_min_latencies
from sortline.inference.postprocessing import InferenceFunction, as_batch
from sortline.io.files import compute_sha256, write_bytes
from sortline.system.parallel import get_cpu_count

logger = logging.getLogger(__name__)

ONNX = "onnx"
OPENVINO = "openvino"
INT8 = "int8"
CUDA = "cuda"
TENSORRT = "tensorrt-fp16"
ALL_RUNTIMES = (ONNX, OPENVINO, INT8, CUDA, TENSORRT)
# These keep full precision, and so must give the trained model's own scores.
FULL_PRECISION_RUNTIMES = (ONNX, OPENVINO, CUDA)
# Entries of the file's metadata that hold further networks.
INT8_KEY = "sortline-int8"
CLASSIFIER_KEY = "sortline-grader"
CLASSIFIER_INT8_KEY = "sortline-grader-int8"
# A runtime replaces an earlier one of `ALL_RUNTIMES` only if the ratio of their latencies is below this.
MAX_LATENCY_RATIO = 0.95
MAX_STATIC_SHAPES = 2  # a crop classifier has two: a full batch, and one crop

GPU_PROVIDERS = {CUDA: gpus.CUDA_PROVIDER, TENSORRT: gpus.TENSORRT_PROVIDER}


def list_available_runtimes(names: Collection[str] = ALL_RUNTIMES) -> list[str]:
    """Return those of `names` that start on this machine. A GPU check takes seconds, so pass few names."""
    return [name for name in ALL_RUNTIMES if name in names and _is_runtime_available(name)]


@cache
def _is_runtime_available(runtime: str) -> bool:
    if runtime not in GPU_PROVIDERS:
        return runtime == ONNX or bool(importlib.util.find_spec("openvino"))
    # onnxruntime-gpu lists its providers also without a GPU or its libraries.
    if GPU_PROVIDERS[runtime] not in onnxruntime.get_available_providers():
        if runtime == CUDA and any(distributions(name="onnxruntime-gpu")):
            logger.warning(
                "Warning: onnxruntime was installed over onnxruntime-gpu, so models run on the CPU. "
                "Uninstall both, and install onnxruntime-gpu again."
            )
        return False
    if runtime == TENSORRT:
        return (
            _is_runtime_available(CUDA)
            and bool(importlib.util.find_spec("onnx"))
            and not gpus.get_provider_error(gpus.TENSORRT_PROVIDER)
        )
    provider_error = gpus.get_provider_error(gpus.CUDA_PROVIDER)
    if provider_error:
        logger.warning(
            f"Warning: onnxruntime-gpu cannot use a GPU, so models run on the CPU. Check the NVIDIA driver, "
            f"CUDA and cuDNN. The error was: {provider_error}"
        )
    return not provider_error


def create_session(model: bytes, runtime: str = ONNX, concurrency: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = max(1, get_cpu_count() // concurrency)
    # Threads that spin take the cores from decoding, tracking and other programs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if runtime in GPU_PROVIDERS:
        return gpus.create_gpu_session(
            model, options, GPU_PROVIDERS[runtime], _get_cache_directory() / compute_sha256(model)
        )
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def wrap_session(session: Any) -> InferenceFunction:
    return lambda image: session.run(None, {"image": as_batch(image)})[0]


def load_split_model(model: bytes, runtime: str, concurrency: int = 1) -> InferenceFunction:
    """Load the learned layers on `runtime`, and box decoding and NMS on the CPU, in full precision."""
    from sortline.inference.graph_split import split_after_layers

    layers_graph, postprocessing_graph = split_after_layers(model)
    layers = create_session(layers_graph, runtime, concurrency)
    postprocessing = create_session(postprocessing_graph, ONNX, concurrency)
    names = [value.name for value in postprocessing.get_inputs()]

    def run_inference(image: np.ndarray) -> np.ndarray:
        values = layers.run(names, {"image": as_batch(image)})
        return postprocessing.run(None, dict(zip(names, values, strict=True)))[0]

    return run_inference


@contextmanager
def suppress_gpu_errors(runtime: str) -> Iterator[None]:
    """Log and suppress the errors of a GPU `runtime`, so that the caller can fall back to the CPU.

    A GPU that initializes may still lack the memory or an operator for one model.
    """
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        if runtime not in GPU_PROVIDERS:
            raise
        logger.warning(
            f"Warning: the runtime '{runtime}' cannot run this model, and is not used. The error was: {error}"
        )


@cache
def get_openvino_core() -> Any:
    import openvino

    return openvino.Core()


# Two threads that make OpenVINO's first inference at once can deadlock on the GIL and a C++ static's guard.
_first_inference_lock = threading.Lock()


class OpenVinoNetwork:
    """Compiles a static model for the first input shapes, a line's only ones. Others use a dynamic model."""

    def __init__(self, graph: Any, concurrency: int = 1) -> None:
        self._graph = graph
        self._lock = threading.Lock()
        self._thread_state = threading.local()
        self._compile_config = {
            "NUM_STREAMS": concurrency,
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "INFERENCE_PRECISION_HINT": "f32",  # some CPUs would get bf16, which moves boxes
            "ENABLE_CPU_PINNING": False,
        }
        self._static_models: dict[tuple[int, ...], Any] = {}

    def __call__(self, image: np.ndarray) -> np.ndarray:
        batch = as_batch(image)
        with self._lock:
            if batch.shape not in self._static_models and len(self._static_models) < MAX_STATIC_SHAPES:
                graph = self._graph.clone()
                graph.reshape(list(batch.shape))
                self._static_models[batch.shape] = get_openvino_core().compile_model(
                    graph, "CPU", self._compile_config
                )
            compiled = self._static_models.get(batch.shape) or self._dynamic_model
        requests: dict[Any, Any] = vars(self._thread_state)
        if compiled not in requests:
            with _first_inference_lock:
                requests[compiled] = compiled.create_infer_request()
                return requests[compiled].infer(batch, share_inputs=True)[0]
        return requests[compiled].infer(batch, share_inputs=True)[0]

    @cached_property
    def _dynamic_model(self) -> Any:
        return get_openvino_core().compile_model(self._graph, "CPU", self._compile_config)


def pack_graph(xml: bytes, weights: bytes) -> str:
    """Encode OpenVINO's two files as text for the ONNX metadata, so that a model ships as one file."""
    return " ".join(base64.b64encode(part).decode() for part in (xml, weights))


def unpack_graph(packed: str) -> Any:
    return get_openvino_core().read_model(*map(base64.b64decode, packed.split(" ")))


def load_network(
    runtime: str, model: bytes, int8: str | None = None, concurrency: int = 1
) -> InferenceFunction:
    """Load a network as a function from a uint8 input to its first output.

    Args:
        runtime: Name of the runtime, such as `ONNX` or `INT8`.
        model: The serialized ONNX graph.
        int8: The quantized graph, from `pack_graph`. Without it, the `INT8` runtime uses float32.
        concurrency: Number of threads that will call the function at once.
    """
    if runtime == INT8 and int8:
        return OpenVinoNetwork(unpack_graph(int8), concurrency)
    if runtime in (OPENVINO, INT8):
        return OpenVinoNetwork(get_openvino_core().read_model(model), concurrency)
    if runtime == TENSORRT:
        return load_split_model(model, runtime, concurrency)
    return wrap_session(create_session(model, runtime, concurrency))


def select_fastest_runtime(
    names: Sequence[str],
    load_runtime: Callable[[str], DetectFunction],
    image: np.ndarray,
    model: bytes,
    concurrency: int,
) -> str:
    """Return the fastest of the runtimes `names` on `image`. `load_runtime` starts one by name.

    The result is cached per model, machine and input size, so later runs give identical detections.
    """
    if len(names) == 1:
        return names[0]
    cache_key = [
        compute_sha256(model),
        names,
        image.shape,
        platform.node(),
        get_cpu_count(),
        concurrency,
        onnxruntime.__version__,
    ]
    cache_file = _get_cache_directory() / f"{compute_sha256(json.dumps(cache_key).encode())}.txt"
    cached = ""
    with suppress(OSError):
        cached = cache_file.read_text("utf-8")
    if cached in names:
        with suppress_gpu_errors(cached):
            if cached in GPU_PROVIDERS:
                load_runtime(cached)(image)
            return cached
    detect_functions = {}
    for name in names:
        if name != cached:
            with suppress_gpu_errors(name):
                detect = load_runtime(name)
                detect(image)  # a GPU may fail only at its first frame
                detect_functions[name] = detect
    seconds = dict(
        zip(detect_functions, measure_min_latencies(list(detect_functions.values()), image), strict=True)
    )
    fastest = names[0]
    for name in seconds:
        if seconds[name] < MAX_LATENCY_RATIO * seconds[fastest]:
            fastest = name
    if len(seconds) == len(names):  # a GPU that failed is retried at the next start
        with suppress(OSError):  # the home directory may be read-only
            write_bytes(cache_file, fastest.encode())
    return fastest


def _get_cache_directory() -> Path:
    return user_cache_path("sortline", appauthor=False)
