"""Output options of `watch`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sortline.errors import SortlineError

if TYPE_CHECKING:
    from sortline.line.outputs.base import LineOutput, OutputContext
    from sortline.line.outputs.factory import OutputSettings

logger = logging.getLogger(__name__)

ModbusOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Write rejects, health and a heartbeat to this PLC.")
]
ModbusUnitOption = Annotated[int, typer.Option(help="The PLC's unit number.", min=0, max=255)]
ModbusStartOption = Annotated[int, typer.Option(help="The first holding register, counted from 0.", min=0)]
LanesOption = Annotated[
    int, typer.Option(help="How many ejectors there are across the region.", min=1, max=65535)
]
RejectDistanceOption = Annotated[
    float | None,
    typer.Option(metavar="PIXELS", help="From the counting line to the ejectors. Default: the region's end."),
]
RejectLeadOption = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="Fire this much earlier, for the camera's and the valve's delay."),
]
MqttOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Publish the events to mqtt://[USER@]HOST[:PORT][/TOPIC].")
]
LotOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The lot in the log. Default: each day is one.")
]
LogOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep totals for each lot and hour. With --lot: lots/.")
]
ServeOption = Annotated[
    int | None, typer.Option(metavar="PORT", help="A live page and /metrics, on loopback.", min=0, max=65535)
]
CaptureOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the frames worth labelling.")]
CaptureLimitOption = Annotated[
    float, typer.Option(metavar="MB", help="The most disk space that they take.", min=0)
]


def start_outputs(settings: OutputSettings, source: str, context: OutputContext) -> list[LineOutput]:
    from sortline.line.outputs.factory import open_outputs

    for output in filter(None, (settings.video, settings.log_directory, settings.capture)):
        if output.resolve().is_relative_to(Path(source).resolve()):
            raise SortlineError(f"Writing to {output} would change the source {source}. Write elsewhere.")
    if settings.capture:
        _register_capture_queue(settings.capture)
    return open_outputs(settings, context)


def _register_capture_queue(directory: Path) -> None:
    """Register `directory` as a labeling queue. Only warn if no project can be loaded, as on an edge device."""
    try:
        from sortline.pipeline.queues import add_capture_queue
        from sortline.pipeline.workspace import Workspace

        workspace = Workspace.from_project()
    except (ModuleNotFoundError, SortlineError) as error:
        cause = error if isinstance(error, SortlineError) else "An edge install has no `browse`."
        logger.warning(
            f"{directory} joins no queue of `browse`; give it to `sortline suggest` later. The cause: {cause}"
        )
    else:
        add_capture_queue(workspace, directory)
