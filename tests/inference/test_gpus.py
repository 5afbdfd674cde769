"""The GPU runtimes, tested with a mocked GPU."""

import base64
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

import sortline
from sortline.errors import SortlineError
from sortline.inference import gpus, runtimes
from sortline.inference.graph_split import split_after_layers
from sortline.io import images
from sortline.io.files import read_json
from sortline.pipeline import paths
from support.helpers import run_stages, write_files

IMAGE_PATH = "datasets/photos/first/images/walnuts-0-0000.jpg"
# A stub of onnxruntime-gpu for the subprocess that probes the GPU.
ONNXRUNTIME_GPU = """
import os, sys
preload_dlls = lambda: print("Loaded")
class InferenceSession:
    def __init__(self, model, options, providers, **_):
        assert b"Conv" in model and providers[0][1]["use_tf32"] == 0
    get_providers = lambda self: ["{provider}"]
    run = lambda self, *_: {run}
"""


@pytest.fixture
def mock_cuda_provider(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [gpus.CUDA_PROVIDER])
    monkeypatch.setattr(runtimes, "_is_runtime_available", cache(runtimes._is_runtime_available.__wrapped__))


@pytest.mark.parametrize(
    ("provider", "run", "warning"),
    [
        (gpus.CUDA_PROVIDER, "None", None),
        ("CPUExecutionProvider", "None", "cannot load its libraries"),
        (
            gpus.CUDA_PROVIDER,
            "print('No libcudnn_graph', file=sys.stderr) or os._exit(6)",
            "No libcudnn_graph",
        ),
    ],
)
@pytest.mark.integration
def test_cuda_is_available_only_when_probe_convolution_runs(
    mock_cuda_provider, tmp_path, monkeypatch, capsys, provider, run, warning
):
    (tmp_path / "onnxruntime.py").write_text(
        ONNXRUNTIME_GPU.format(provider=provider, run=run), encoding="utf-8"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert ("cuda" in runtimes.list_available_runtimes()) == (not warning)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert warning in captured.err if warning else not captured.err


def test_list_available_runtimes_warns_when_cpu_build_overwrote_gpu_build(
    mock_cuda_provider, tmp_path, monkeypatch, capsys
):
    write_files(tmp_path, {"onnxruntime_gpu-1.dist-info/METADATA": "Name: onnxruntime-gpu"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnxruntime, "get_available_providers", list)
    assert "cuda" not in runtimes.list_available_runtimes()
    assert "installed over onnxruntime-gpu" in capsys.readouterr().err


def test_probe_model_computes_convolution():
    total = runtimes.create_session(gpus.PROBE_MODEL).run(None, {"image": np.ones((1, 1, 2, 2), np.float32)})
    assert total[0].item() == 4


def test_select_fastest_runtime_falls_back_to_cpu_when_gpu_fails(mock_cuda_provider, monkeypatch, capsys):
    def select_runtime(working):
        def load_runtime(name):
            if name not in working:
                raise RuntimeError("out of memory")
            return lambda _: name

        return runtimes.select_fastest_runtime(["onnx", "cuda"], load_runtime, np.zeros(1), b"", 1)

    monkeypatch.setattr(
        runtimes,
        "measure_min_latencies",
        lambda runs, image: [{"onnx": 2, "cuda": 1}[run(image)] for run in runs],
    )
    assert [
        select_runtime(working) for working in (["onnx"], ["onnx", "cuda"], ["onnx"], ["onnx", "cuda"])
    ] == [
        "onnx",
        "cuda",
    ] * 2
    assert capsys.readouterr().err.count("out of memory") == 2


def test_detector_allows_cuda_unless_validation_failed(project, mock_cuda_provider, monkeypatch):
    load_network = runtimes.load_network
    monkeypatch.setattr(gpus, "get_provider_error", lambda _: None)
    assert "cuda" in sortline.Detector(project / paths.DETECTOR).usable_runtimes

    def load_with_wrong_cuda_output(runtime, *rest, **options):
        run = load_network("onnx", *rest, **options)
        return (lambda image: run(255 - image)) if runtime == "cuda" else run

    monkeypatch.setattr(runtimes, "load_network", load_with_wrong_cuda_output)
    run_stages(project, "export", "export")
    assert not read_json(project / paths.EXPORT_SUMMARY)["runtimes"]["cuda"]["passed"]
    assert "cuda" not in sortline.Detector(project / paths.DETECTOR).usable_runtimes
    with pytest.raises(SortlineError, match="did not pass validation"):
        sortline.Detector(project / paths.DETECTOR, "cuda")


def test_detector_falls_back_to_cpu_when_gpu_fails_between_frames(
    trained_project, mock_cuda_provider, monkeypatch, capsys
):
    load_network = runtimes.load_network
    errors = []

    def load_with_failing_cuda(runtime, *rest, **options):
        run = load_network("onnx", *rest, **options)
        return (lambda image: 1 / 0 if errors else run(image)) if runtime == "cuda" else run

    monkeypatch.setattr(gpus, "get_provider_error", lambda _: None)
    monkeypatch.setattr(runtimes, "load_network", load_with_failing_cuda)
    detector = sortline.Detector(trained_project / paths.DETECTOR, "cuda")
    before = detector.predict(trained_project / IMAGE_PATH)
    assert (len(before) > 0, detector.runtime) == (True, "cuda")
    errors.append("out of memory")
    assert [detector.predict(trained_project / IMAGE_PATH) for _ in range(2)] == [before] * 2
    assert detector.runtime == "onnx"
    assert capsys.readouterr().err.count("the runtime 'cuda' cannot run") == 1


def test_split_after_layers_keeps_box_decoding_and_nms_out_of_fp16(trained_project):
    proposal_onnx = (trained_project / paths.DETECTOR).read_bytes()
    metadata_map = runtimes.create_session(proposal_onnx).get_modelmeta().custom_metadata_map
    image = images.preprocess_image(
        images.decode_image((trained_project / IMAGE_PATH).read_bytes()), images.ResizeConfig(320)
    )[0]
    for model, model_input in (
        (proposal_onnx, image),
        (base64.b64decode(metadata_map[runtimes.CLASSIFIER_KEY]), image[:32, :32].copy()),
    ):
        expected = runtimes.load_network("onnx", model)(model_input)
        assert len(expected)
        np.testing.assert_allclose(runtimes.load_split_model(model, "onnx")(model_input), expected, atol=1e-3)
    layers, postprocessing = (
        {node.op_type for node in onnx.load_from_string(part).graph.node}
        for part in split_after_layers(proposal_onnx)
    )
    assert "Conv" in layers - postprocessing
    assert {"NonMaxSuppression", "Range", "Log"} <= postprocessing - layers
