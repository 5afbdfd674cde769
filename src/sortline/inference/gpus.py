"""ONNX Runtime's GPU providers, and whether they work on this machine.

The check runs this module as a subprocess, so it imports nothing from Sortline.
"""

import base64
import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
CUDA_OPTIONS = {
    "use_tf32": 0,  # TF32 is the default, and keeps no more digits than FP16
    "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm for each new input shape
}
PROBE_TIMEOUT_SECONDS = 120
# An ONNX model of one convolution, which sums an `image` of shape (1, 1, 2, 2).
PROBE_MODEL = base64.b64decode(
    "CAg6iwEKHAoFaW1hZ2UKBG9uZXMSBXRvdGFsIgRDb252OgASBXByb2JlKiIIAQgBCAIIAhABIhAAAIA/AACAPwAAgD8AAIA/QgRvbmVz"
    "Wh8KBWltYWdlEhYKFAgBEhAKAggBCgIIAQoCCAIKAggCYh8KBXRvdGFsEhYKFAgBEhAKAggBCgIIAQoCCAEKAggBQgQKABAR"
)


def create_gpu_session(
    model: bytes, options: Any, provider: str, engine_directory: Path | None = None
) -> Any:
    """Create a session. TensorRT caches in `engine_directory`, and leaves unsupported layers to CUDA."""
    _load_libraries()
    providers: list[Any] = [(CUDA_PROVIDER, CUDA_OPTIONS), "CPUExecutionProvider"]
    if provider == TENSORRT_PROVIDER:
        settings: dict[str, Any] = {"trt_fp16_enable": True}
        if engine_directory:
            engine_directory.mkdir(parents=True, exist_ok=True)
            settings |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engine_directory)}
        providers.insert(0, (provider, settings))
    session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    if provider not in session.get_providers():  # it would run on the CPU, under the GPU's name
        raise RuntimeError(f"{provider} cannot load its libraries")
    return session


def get_provider_error(provider: str) -> str | None:
    """Return why `provider` cannot run a convolution, or None if it can.

    It runs in a subprocess: cuDNN loads at the first convolution, and aborts if a part of it is missing.
    """
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", __file__, provider],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
            timeout=PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not start in {PROBE_TIMEOUT_SECONDS} s"
    if not result.returncode:
        return None
    # ONNX Runtime only logs which library is missing.
    reasons = re.findall("with error: (.*)", result.stderr) or result.stderr.strip().splitlines()[-1:]
    return reasons[0] if reasons else f"it crashed with exit code {result.returncode}"


@cache
def _load_libraries() -> None:
    """Preload CUDA and cuDNN, since their pip packages are not on the library search path."""
    with redirect_stdout(io.StringIO()):  # it prints, and stdout is for results
        onnxruntime.preload_dlls()


if __name__ == "__main__":
    create_gpu_session(PROBE_MODEL, None, sys.argv[1]).run(None, {"image": np.ones((1, 1, 2, 2), np.float32)})
