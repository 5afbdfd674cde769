"""Sortline: train an object detector from labeled images, and run it on a sorting line.

The public names are listed in `__all__` and documented in docs/python.md.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # at run time, `__getattr__` imports them on first use
    from sortline.api import Detector, Line, Orderliness, SortlineError, agree, read_labels, write_labels

__all__ = ["Detector", "Line", "Orderliness", "SortlineError", "agree", "read_labels", "write_labels"]

# Disable telemetry. Each library reads its variable on first import, so this must run at import time.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "FIFTYONE_DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_V2_ENABLED": "false",  # that UI calls Amplitude even with analytics off
    "RAY_USAGE_STATS_ENABLED": "0",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}.items():
    os.environ.setdefault(_name, _value)
# By default, idle OpenMP threads busy-wait, which on a shared machine starves the threads that they wait for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# OpenVINO and NNCF have no such variable, but both work when this import fails.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


if not TYPE_CHECKING:  # a type checker would accept any misspelled name

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module("sortline.api"), name)
        raise AttributeError(f"module 'sortline' has no attribute {name!r}")
