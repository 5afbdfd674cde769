"""The model that `mlflow.pyfunc.load_model` runs. MLflow stores this file, so no pickle is needed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd

from sortline.inference.detector import OnnxDetector

OUTPUT_COLUMNS = ["image", "name", "score", "left", "top", "right", "bottom", "angle", "uncertain", "reject"]


class DetectorModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self._detector = OnnxDetector(Path(context.artifacts["detector"]))

    # MLflow enforces no schema for this type hint. Its schemas cannot express a variable image size.
    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> pd.DataFrame:
        """Return one row per detection, with `OUTPUT_COLUMNS`.

        `model_input` is an RGB array of shape (height, width, 3) or an image path, or a batch, list or
        DataFrame column of them.
        """
        if isinstance(model_input, pd.DataFrame):
            model_input = model_input.iloc[:, 0].tolist()
        is_batch = isinstance(model_input, list) or (
            isinstance(model_input, np.ndarray) and model_input.ndim == 4
        )
        rows = [
            {
                "image": index,
                **asdict(detection),
                **dict(zip(OUTPUT_COLUMNS[3:7], detection.xyxy, strict=True)),
            }
            for index, image in enumerate(model_input if is_batch else [model_input])
            for detection in self._detector.predict(image)
        ]
        return pd.DataFrame(rows, columns=OUTPUT_COLUMNS)


mlflow.models.set_model(DetectorModel())
