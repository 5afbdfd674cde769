"""Commands that process video from a sorting line."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from sortline.cli import line_outputs
from sortline.cli.detect import (
    DirectionOption,
    LimitsOption,
    ModelArgument,
    ReferenceOption,
    RuleOption,
    RuntimeOption,
    parse_orderliness_options,
)
from sortline.cli.output import JsonOption, parse_number_option, print_json, print_table
from sortline.cli.sizes import AreaOption, LengthOption, MmPerPxOption, WidthOption, build_size_estimator
from sortline.errors import SortlineError

logger = logging.getLogger(__name__)

app = typer.Typer()

RegionOption = Annotated[
    str | None, typer.Option(metavar="L,T,R,B", help="The belt, in pixels: a box, or a polygon's x,y,x,y,...")
]
WithoutOption = Annotated[
    list[str] | None, typer.Option(metavar="STEP", help="Switch off a step of finding impurities.")
]


@app.command("watch")
def watch_line(
    model: ModelArgument,
    source: Annotated[
        str,
        typer.Argument(
            help="A video, a folder of frames, a USB camera's number, a stream's URL or genicam://SERIAL."
        ),
    ],
    region: RegionOption = None,
    line: Annotated[
        float, typer.Option(help="Where items are counted: 0 is the belt's start, 1 its end.")
    ] = 0.5,
    line_scan: Annotated[
        bool, typer.Option("--line-scan", help="Each frame starts where the last one ends.")
    ] = False,
    every_frame: Annotated[
        bool, typer.Option("--every-frame", help="Detect also where the belt has hardly moved.")
    ] = False,
    reject_uncertain: Annotated[
        bool, typer.Option(help="Reject uncertain items, as all are while the picture is unhealthy.")
    ] = False,
    decisive: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS", help="One confident detection of this class decides an item."),
    ] = None,
    impurities: Annotated[bool, typer.Option(help="Look for foreign objects.")] = True,
    fitted: Annotated[Path | None, typer.Option(help="Settings from `sortline fit-impurities`.")] = None,
    without: WithoutOption = None,
    reference: ReferenceOption = None,
    direction: DirectionOption = None,
    limits: LimitsOption = None,
    rule: RuleOption = None,
    mm_per_px: MmPerPxOption = None,
    length_mm: LengthOption = None,
    width_mm: WidthOption = None,
    area_mm2: AreaOption = None,
    runtime: RuntimeOption = None,
    video: Annotated[Path | None, typer.Option(help="Write an annotated .mp4 or .avi.")] = None,
    modbus: line_outputs.ModbusOption = None,
    modbus_unit: line_outputs.ModbusUnitOption = 1,
    modbus_start: line_outputs.ModbusStartOption = 0,
    lanes: line_outputs.LanesOption = 1,
    reject_distance: line_outputs.RejectDistanceOption = None,
    reject_lead: line_outputs.RejectLeadOption = 0,
    mqtt: line_outputs.MqttOption = None,
    lot: line_outputs.LotOption = None,
    log: line_outputs.LogOption = None,
    serve: line_outputs.ServeOption = None,
    capture: line_outputs.CaptureOption = None,
    capture_limit: line_outputs.CaptureLimitOption = 500,
    fps: Annotated[
        float | None, typer.Option(help="Default: the video's own, or 30 for a folder.", min=0.001)
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="For a USB camera. Default: that of the training photos."),
    ] = None,
    cti: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The driver of a GenICam camera, from its maker."),
    ] = None,
    reconnect: Annotated[
        float, typer.Option(help="Seconds to wait for a lost source; inf never gives up.", min=0)
    ] = 30,
    _: Annotated[bool, typer.Option("--json", help="The output is JSON lines with or without this.")] = False,
) -> None:
    """Count items, flag impurities and grade orderliness, as JSON lines."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # set before importing NumPy: idle threads busy-wait
    from sortline.api import resolve_model_path
    from sortline.inference.detector import OnnxDetector
    from sortline.line.belt import AreaScanProcessor
    from sortline.line.frames import open_frame_source
    from sortline.line.impurities.settings import ImpuritySettings
    from sortline.line.inspection import InspectionRules
    from sortline.line.line_scan import LineScanProcessor
    from sortline.line.live_feed import AT_ONCE
    from sortline.line.outputs.base import OutputContext
    from sortline.line.outputs.factory import OutputSettings
    from sortline.line.outputs.rejects import EjectorConfig
    from sortline.line.sources.live import LiveFrameSource
    from sortline.line.watchdog import Watchdog
    from sortline.line.watching import WatchLoop
    from sortline.system.parallel import get_worker_count

    if line_scan and modbus and reject_distance is None:
        raise SortlineError(
            "With --line-scan, --modbus needs --reject-distance: the pixels from the camera's line to the ejectors."
        )
    impurity_settings = ImpuritySettings.load(fitted) if fitted else ImpuritySettings()
    impurity_settings = replace(impurity_settings, without=(*impurity_settings.without, *(without or ())))
    model_path = resolve_model_path(model)
    size_estimator = build_size_estimator(mm_per_px, length_mm, width_mm, area_mm2)
    camera_size = _parse_frame_size(size) if size else None
    frame_source = open_frame_source(source, fps, reconnect, cti or ())
    concurrency = AT_ONCE if frame_source.is_live else get_worker_count()
    detector = OnnxDetector(model_path, runtime, concurrency)
    orderliness = parse_orderliness_options(detector, reference, direction, limits, rule)
    rules = InspectionRules(decisive or (), reject_uncertain, orderliness, size_estimator)
    processor = (
        LineScanProcessor(detector, parse_number_option(region, "--region"), rules)
        if line_scan
        else AreaScanProcessor(
            detector,
            parse_number_option(region, "--region"),
            line,
            impurity_settings if impurities else None,
            rules,
            every_frame,
        )
    )
    frame_source.white_level = detector.metadata.white_level
    watchdog = None
    if isinstance(frame_source, LiveFrameSource):
        image_quality = detector.metadata.image_quality
        frame_source.requested_size = camera_size or (
            (image_quality.size[0], image_quality.size[1]) if image_quality else None
        )
        watchdog = Watchdog(processor, frame_source, model_path, runtime)
    context = OutputContext(frame_source.is_live, frame_source.fps)
    output_settings = OutputSettings(
        video=video,
        modbus=modbus,
        modbus_unit=modbus_unit,
        modbus_start=modbus_start,
        ejectors=EjectorConfig(lanes, reject_distance, reject_lead),
        mqtt=mqtt,
        lot=lot,
        log=log,
        serve=serve,
        capture=capture,
        capture_limit=capture_limit,
    )
    outputs = line_outputs.start_outputs(output_settings, source, context)
    WatchLoop(processor, frame_source, outputs, context, watchdog, concurrency).run()


def _parse_frame_size(user_value: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,4})\s*[xX×,]\s*([1-9]\d{0,4})", user_value.strip())
    if not match:
        raise SortlineError(f"--size must be a width and a height, such as 1280x720, got '{user_value}'.")
    return int(match[1]), int(match[2])


@app.command("fit-impurities")
def fit_impurities(
    model: ModelArgument,
    clip: Annotated[
        Path, typer.Argument(help="A folder of consecutive frames, with impurities boxed in some.")
    ],
    output: Path = Path("impurities.json"),
    region: RegionOption = None,
    without: WithoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit the impurity module's weights and thresholds to a short labelled clip."""
    from sortline.api import Detector, read_labels
    from sortline.data.writing import require_outside_source
    from sortline.line.impurities.fitting import detect_clip, fit_settings, iter_labeled_frames, score_clip
    from sortline.line.impurities.settings import ImpuritySettings

    detector = Detector(model)
    initial_settings = ImpuritySettings(without=tuple(without or ()))
    load_result = read_labels(clip)
    require_outside_source(output, load_result.dataset.source)
    for issue in load_result.findings:
        if issue.action.endswith("set aside"):
            logger.info(f"Excluded: {issue}")
    frames, belt_region = detect_clip(
        detector,
        iter_labeled_frames(load_result.dataset, detector.classes),
        parse_number_option(region, "--region"),
    )
    impurity_settings, fitted_counts = fit_settings(frames, belt_region, initial_settings)
    impurity_settings.save(output)
    metrics = {
        "default": score_clip(frames, belt_region, initial_settings).compute_metrics(),
        "fitted": fitted_counts.compute_metrics(),
    }
    if as_json:
        print_json(metrics | {"output": str(output)})
        return
    header = ("Settings", "F1", "Precision", "Recall", "Recall under 30 px")
    print_table(header, [(name, *row.values()) for name, row in metrics.items()])
    print(
        f"These are scores on the clip itself; other video will score lower. Use `watch --fitted {output}`."
    )
