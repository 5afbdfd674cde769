import json

import cv2
import numpy as np
import onnx

import sortline
from sortline.io.images import decode_image
from sortline.pipeline import paths
from support.helpers import run_command, write_files

IMAGE_PATH = "datasets/photos/first/images/walnuts-0-0000.jpg"


def test_detector_scales_high_bit_depth_by_model_white_level_despite_glints(trained_project, tmp_path):
    model = onnx.load(trained_project / paths.DETECTOR)
    entry = next(entry for entry in model.metadata_props if entry.key == "sortline")
    entry.value = json.dumps(json.loads(entry.value) | {"white_level": 1023})
    onnx.save(model, tmp_path / "deep.onnx")
    image = decode_image((trained_project / IMAGE_PATH).read_bytes()).copy()
    uint16_image = (image * (1023 / 255)).round().astype(np.uint16)
    image[:6, :6] = 255
    uint16_image[:6, :6] = 5000
    detector = sortline.Detector(tmp_path / "deep.onnx", "onnx")
    expected = detector.predict(image)
    assert expected
    assert detector.predict(uint16_image) == expected

    def run_commands(name, frame):
        directory = write_files(
            tmp_path / name, {"0.png": cv2.imencode(".png", frame[..., ::-1])[1].tobytes()}
        )
        options = [tmp_path / "deep.onnx", directory, "--runtime", "onnx"]
        run_command("sortline", "predict", *options, "--output", tmp_path / f"{name}.json")
        run_command("sortline", "watch", *options, "--video", tmp_path / f"{name}.mp4")
        return [(tmp_path / f"{name}.{suffix}").read_bytes() for suffix in ("json", "mp4")]

    assert run_commands("deep", uint16_image) == run_commands("plain", image)
