"""Model variants by name, with each paper's architecture flags, ablation rows, published sizes and presets.

The module holds only data, so that params.yaml is validated without importing torch.
"""

from dataclasses import dataclass, field
from typing import Any

type ArchitectureFlags = dict[str, bool | str]

ATTENTION_NAMES = ("none", "eca", "se", "cbam", "ca")


@dataclass(frozen=True)
class AblationRow:
    """A row of a paper's ablation table."""

    switches: ArchitectureFlags
    parameter_count: float | None = None
    gflops: float | None = None


@dataclass(frozen=True)
class ModelVariant:
    switches: ArchitectureFlags = field(default_factory=dict)  # as in the paper's final model
    is_two_stage: bool = False  # the auto-tuner selects its backbone and adds a crop classifier
    # Complexity is measured at the paper's class count and input size.
    num_classes: int = 80
    image_size: int = 640
    published_row: AblationRow | None = None
    ablation_rows: dict[str, AblationRow] = field(default_factory=dict)
    preset: dict[str, Any] = field(default_factory=dict)
    demo_overrides: dict[str, Any] = field(default_factory=dict)  # added to `preset` if there is no source


def _build_ablation_rows(
    flag_names: tuple[str, ...], *rows: tuple[tuple[str, ...], float | None, float | None]
) -> dict[str, AblationRow]:
    """Build rows by name from (enabled flags, parameter count, GFLOPs) tuples."""
    return {
        " + ".join(enabled) or "base": AblationRow(
            {name: name in enabled for name in flag_names}, parameters, gflops
        )
        for enabled, parameters, gflops in rows
    }


def _build_preset(image_size: int, augment: dict[str, Any], **train: Any) -> dict[str, Any]:
    """Build params.yaml overrides that train as the papers do: on full images, without copy-paste augmentation."""
    disabled_transforms = {
        name: {"p": 0}
        for name in (
            "VerticalFlip",
            "RandomRotate90",
            "RandomBrightnessContrast",
            "ColorJitter",
            "MotionBlur",
        )
    }
    settings = {
        f"train.{key}": value for key, value in (train | {"augment": disabled_transforms | augment}).items()
    }
    return {"anchors.long_side": image_size, "anchors.crop": image_size, "eed.mode": "none", **settings}


_COLOR_JITTER = {"ColorJitter": {"brightness": 0.4, "contrast": 0, "saturation": 0.7, "hue": 0.015, "p": 1}}
_SGD_SETTINGS = {
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "momentum": 0.937,
    "weight_decay": 0.0005,
    "mosaic": 0.9,
}
_STOCK_YOLO_PRESET = _build_preset(640, _COLOR_JITTER, **_SGD_SETTINGS, epochs=100, batch=16)
_WALNUT_PRESET = _build_preset(
    416, {}, optimizer="adam", learning_rate=0.001, weight_decay=0, schedule="step", epochs=100, batch=16
)
_WALNUT_BASELINE_ROW = AblationRow({}, 11_325_194, 7.2)
# The walnut paper gives these rows' file sizes in MB, at four bytes per parameter.
_WALNUT_ABLATION_ROWS = _build_ablation_rows(
    ("siou", "kmeans", "sppf"),
    ((), _WALNUT_BASELINE_ROW.parameter_count, _WALNUT_BASELINE_ROW.gflops),
    *((on, 43.2 * 2**18, None) for on in (("siou",), ("kmeans",), ("siou", "kmeans"))),
    *(((*on, "sppf"), 33.5 * 2**18, None) for on in ((), ("siou",), ("kmeans",), ("siou", "kmeans"))),
)

MODEL_VARIANTS = {
    "sortnet": ModelVariant(is_two_stage=True, num_classes=5),
    "molinet": ModelVariant(
        {"dsconv": True, "mobile_attn": True, "light_attn": True},
        num_classes=5,
        published_row=AblationRow({}, 2.0e6, 5.1),
        ablation_rows=_build_ablation_rows(
            ("dsconv", "mobile_attn", "light_attn"),
            ((), 2.6e6, 6.4),
            (("dsconv",), 2.0e6, 5.0),
            (("dsconv", "light_attn"), None, None),
            (("dsconv", "mobile_attn"), None, None),
            (("dsconv", "mobile_attn", "light_attn"), 2.0e6, 5.1),
        ),
        preset=_build_preset(
            640,
            _COLOR_JITTER
            | {
                "Affine": {
                    "rotate": [-20, 20],
                    "scale": [0.5, 1.5],
                    "keep_ratio": True,
                    "translate_percent": [-0.1, 0.1],
                    "p": 1,
                }
            },
            **_SGD_SETTINGS,
            epochs=100,
            batch=16,
        ),
        demo_overrides={"ingest.source": "datasets/demo-herbs"},
    ),
    "wt-yolom": ModelVariant(
        {"siou": True, "kmeans": True, "sppf": True, "attention": "eca"},
        num_classes=5,
        image_size=416,
        published_row=AblationRow({}, 7_274_079, 6.3),
        ablation_rows={
            name: AblationRow(row.switches | {"attention": "none"}, row.parameter_count, row.gflops)
            for name, row in _WALNUT_ABLATION_ROWS.items()
        }
        | {
            f"all + {kind}": AblationRow({"attention": kind}, parameters, 6.3)
            for kind, parameters in (
                ("eca", 7_274_079),
                ("se", 8_807_962),
                ("cbam", 8_800_360),
                ("ca", 7_577_313),
            )
        },
        preset=_WALNUT_PRESET | {"eed.mode": "paper"},
    ),
    "tobacco-yolo": ModelVariant(
        {"mfid": True, "tcf": True, "dynamic_head": True},
        num_classes=2,
        published_row=AblationRow({}, 1.8e6, 5.1),
        ablation_rows=_build_ablation_rows(
            ("mfid", "tcf", "dynamic_head"),
            *((on, None, None) for on in ((), ("mfid",), ("tcf",), ("dynamic_head",), ("mfid", "tcf"))),
            (("mfid", "tcf", "dynamic_head"), 1.8e6, 5.1),
        ),
        preset=_build_preset(
            1600,
            {
                "RandomBrightnessContrast": {"brightness_limit": 0, "contrast_limit": 0.2, "p": 1},
                "Rotate": {"limit": 15, "p": 1},
            },
            **_SGD_SETTINGS | {"momentum": 0.912, "weight_decay": 0.0004},
            schedule="cosine",
            epochs=100,
            batch=4,
            seed=42,
        ),
        demo_overrides={
            "ingest.source": "datasets/demo-strands",
            "evaluate.orderliness.reference": "steel support",
        },
    ),
    "lmd-yolo": ModelVariant(
        {"dysample": True, "msda": True, "lska": True},
        num_classes=4,
        published_row=AblationRow({}, 2.68e6, 7.4),
        ablation_rows=_build_ablation_rows(
            ("dysample", "msda", "lska"),
            ((), 2.3e6, 6.5),
            (("dysample",), 2.3e6, 6.5),
            (("lska",), 2.52e6, 7.0),
            (("msda",), 2.45e6, 6.8),
            (("dysample", "msda"), 2.46e6, 6.9),
            (("dysample", "msda", "lska"), 2.68e6, 7.4),
        ),
        preset=_build_preset(640, _COLOR_JITTER, **_SGD_SETTINGS, schedule="cosine", epochs=300, batch=6),
        demo_overrides={"ingest.source": "datasets/demo-cocoons"},
    ),
    "yolo11n": ModelVariant(preset=_STOCK_YOLO_PRESET),
    "yolo26n": ModelVariant(preset=_STOCK_YOLO_PRESET),
    "yolov10n": ModelVariant(preset=_STOCK_YOLO_PRESET),
    "yolov4-mobilenetv3": ModelVariant(
        {"siou": False, "kmeans": False, "sppf": False, "attention": "none"},
        num_classes=5,
        image_size=416,
        published_row=_WALNUT_BASELINE_ROW,
        preset=_WALNUT_PRESET,
    ),
}
