"""Creation of the outputs that the options of `watch` select."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sortline.errors import SortlineError
from sortline.line.outputs.base import LineOutput, OutputContext
from sortline.line.outputs.capture import CaptureOutput
from sortline.line.outputs.json_lines import JsonLinesOutput
from sortline.line.outputs.lots import LotLogOutput
from sortline.line.outputs.rejects import EjectorConfig
from sortline.line.outputs.video import VideoOutput

DEFAULT_LOG_DIRECTORY = Path("lots")


@dataclass(frozen=True)
class OutputSettings:
    """The options of `watch` with the same names."""

    video: Path | None = None
    modbus: str | None = None
    modbus_unit: int = 1
    modbus_start: int = 0
    ejectors: EjectorConfig = field(default_factory=EjectorConfig)
    mqtt: str | None = None
    lot: str | None = None
    log: Path | None = None
    capture: Path | None = None
    capture_limit: float = 500  # MB
    serve: int | None = None

    @property
    def log_directory(self) -> Path | None:
        return self.log or (None if self.lot is None else DEFAULT_LOG_DIRECTORY)


def open_outputs(settings: OutputSettings, context: OutputContext) -> list[LineOutput]:
    """Start the outputs, and return them in the order in which they receive updates and are closed.

    Modbus is first, because its latency matters most. Standard output is last, so its summary has the final counts.
    """
    outputs: list[LineOutput] = []
    with ExitStack() as cleanup_stack:
        for output in _create_optional_outputs(settings, context):
            outputs.append(output)
            cleanup_stack.callback(output.close)
        stdout = JsonLinesOutput(context)
        if settings.serve is not None:
            with _require_line_extra("--serve"):
                from sortline.line.outputs.page.server import DashboardOutput
            outputs.append(DashboardOutput(settings.serve, [*outputs, stdout], context))
        cleanup_stack.pop_all()
    return [*outputs, stdout]


def _create_optional_outputs(settings: OutputSettings, context: OutputContext) -> Iterator[LineOutput]:
    if settings.modbus is not None:
        with _require_line_extra("--modbus"):
            from sortline.line.outputs.modbus import ModbusOutput
        yield ModbusOutput(
            settings.modbus, settings.modbus_unit, settings.modbus_start, settings.ejectors, context
        )
    elif settings.ejectors != EjectorConfig():
        raise SortlineError("--lanes, --reject-distance and --reject-lead need --modbus HOST:PORT.")
    if settings.mqtt is not None:
        with _require_line_extra("--mqtt"):
            from sortline.line.outputs.mqtt import MqttOutput
        yield MqttOutput(settings.mqtt, context)
    if settings.log_directory:
        yield LotLogOutput(settings.log_directory, settings.lot, context)
    if settings.capture:
        yield CaptureOutput(settings.capture, settings.capture_limit * 1e6, context)
    if settings.video:
        yield VideoOutput(settings.video, context)


@contextmanager
def _require_line_extra(option: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SortlineError(
            f"{option} needs the package '{error.name}'. Install Sortline with its `line` extra: "
            'run `pip install ".[line]"` in its checkout, or `pip install "./edge[line]"` on an edge box.'
        ) from None
