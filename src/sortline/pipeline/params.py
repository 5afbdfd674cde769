"""Schema, loading and validation of params.yaml. The file at a project's root documents each setting."""

from pathlib import Path
from typing import Any, get_args

from pydantic import (
    Field,
    ValidationError,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from sortline.augment.settings import EedParams
from sortline.config import ParamsSection
from sortline.data.settings import IngestParams, QcParams, ScanParams, SplitParams
from sortline.errors import SortlineError, format_choice_hint
from sortline.evaluation.settings import EvaluateParams
from sortline.export.settings import ExportParams
from sortline.io.files import check_format_version, decode_text
from sortline.models.variants import MODEL_VARIANTS
from sortline.registry.settings import RegisterParams, RetrainParams
from sortline.training.settings import AnchorsParams, TrainParams

PROJECT_FORMAT = 2


class Params(ParamsSection):
    format: int = Field(PROJECT_FORMAT, exclude=True)
    scan: ScanParams = ScanParams()
    ingest: IngestParams = IngestParams()
    qc: QcParams = QcParams()
    split: SplitParams = SplitParams()
    eed: EedParams = EedParams()
    anchors: AnchorsParams = AnchorsParams()
    train: TrainParams = TrainParams()
    evaluate: EvaluateParams = EvaluateParams()
    export: ExportParams = ExportParams()
    registry: RegisterParams = Field(RegisterParams(), alias="register")  # `register` would shadow a method
    retrain: RetrainParams = RetrainParams()

    @model_validator(mode="after")
    def _validate_anchor_count(self) -> Params:
        switches = MODEL_VARIANTS[self.train.model].switches | self.train.switches
        if switches.get("kmeans") and self.anchors.count % 3:
            raise ValueError(
                f"anchors.count must be a multiple of 3 for {self.train.model}, got {self.anchors.count}"
            )
        return self


def read_yaml_document(path: Path) -> Any:
    """Parse `path` in ruamel's round-trip mode, which preserves comments and line numbers."""
    try:
        return YAML().load(decode_text(path.read_bytes(), str(path))) or {}
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        line = f", line {mark.line + 1}" if mark else ""
        raise SortlineError(f"{path}{line}: this is not valid YAML ({problem}). Correct it.") from None


def load_params(path: Path) -> Params:
    return validate_params(read_yaml_document(path), str(path))


def validate_params(document: Any, source_name: str) -> Params:
    """Validate a parsed YAML `document`. `source_name`, a path or a flag, prefixes the error messages."""
    if isinstance(document, dict):
        check_format_version(document.get("format") or PROJECT_FORMAT, PROJECT_FORMAT, source_name)
    try:
        return Params.model_validate(document)
    except ValidationError as error:
        raise SortlineError(
            "\n".join(
                _format_validation_error(error_details, document, source_name)
                for error_details in error.errors()[:5]
            )
        ) from None


def apply_override(document: Any, assignment: str) -> None:
    """Apply `assignment`, of the form `section.key=value` with a YAML value, to `document` in place."""
    key_path, separator, value_text = assignment.partition("=")
    *parents, key = key_path.strip().split(".")
    if not separator or not parents:
        raise SortlineError(f"'{assignment}' is not a setting. Write it like train.minutes=5.")
    try:
        value = YAML().load(value_text)
    except YAMLError:
        value = value_text
    for parent in parents:
        if not isinstance(document.get(parent), dict):
            document[parent] = {}
        document = document[parent]
    document[key] = value


def _format_validation_error(error_details: Any, document: Any, source_name: str) -> str:
    section: Any = Params
    keys = []
    line = None
    annotation = None
    choices: list[str] = []
    for key in error_details["loc"]:
        if isinstance(section, type) and issubclass(section, ParamsSection):
            field_types = {
                field.alias or attribute: field.annotation
                for attribute, field in section.model_fields.items()
            }
            choices = list(field_types)
            annotation = field_types.get(key)
            section = annotation
        elif not (isinstance(document, dict) and key in document):
            break
        keys.append(str(key))
        positions = getattr(getattr(document, "lc", None), "data", None) or {}
        line = positions[key][0] + 1 if key in positions else line
        document = document.get(key) if isinstance(document, dict) else None
    location = f"{source_name}, line {line}" if line and not source_name.startswith("--") else source_name
    setting = ".".join(keys) or "the file"
    if error_details["type"] in ("extra_forbidden", "invalid_key"):
        return f"{location}: {setting} is not a setting. {format_choice_hint(keys[-1], choices)}"
    if error_details["type"] == "literal_error":
        hint = format_choice_hint(str(error_details["input"]), get_args(annotation))
        return f"{location}: {setting} cannot be '{error_details['input']}'. {hint}"
    if error_details["type"] == "model_type":
        return f"{location}: {setting} must hold `key: value` lines, with a plain space after each colon."
    reason = error_details["msg"].removeprefix("Value error, ").replace("Input", "it")
    value = "" if isinstance(error_details["input"], dict) else f" cannot be {error_details['input']!r}"
    return f"{location}: {setting}{value}: {reason}{'' if reason[-1] in '.?' else '.'}"
