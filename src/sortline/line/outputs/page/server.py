"""HTTP server of the live page. Images are annotated and encoded only on request."""

import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from sortline.errors import SortlineError
from sortline.io import images
from sortline.line.outputs.base import LineOutput, OutputContext, OutputUpdate
from sortline.line.outputs.capture import CaptureOutput
from sortline.line.outputs.lots import LotLogOutput
from sortline.line.outputs.page.metrics import LineCollector
from sortline.line.outputs.page.state import DashboardRates, DashboardState, RejectCard
from sortline.line.overlay import annotate_frame
from sortline.system.asgi import serve_in_thread
from sortline.visualization import get_class_color

logger = logging.getLogger(__name__)

MAX_IMAGE_SIZE_PX = 1280
JPEG_QUALITY = 75
NO_CACHE_HEADERS = {"Cache-Control": "no-store"}
# CSRF protection: a cross-origin page cannot add a custom header to its request.
CSRF_HEADER = "X-Sortline"


class DashboardClassRow(TypedDict):
    name: str
    colour: str | None  # box color; None for a class that the current model lacks
    items: int


class DashboardResponse(TypedDict):
    state: str
    message: str
    faults: list[str]  # active errors of the other outputs
    lot: str | None
    items: int  # in the lot; in this run if there is no lot log
    rejected: int
    impurities: int
    classes: list[DashboardClassRow]
    rates: DashboardRates
    rejects: list[RejectCard]
    outputs: dict[str, dict[str, int]]


class DashboardOutput:
    name = "page"

    def __init__(self, port: int, other_outputs: Sequence[LineOutput], context: OutputContext) -> None:
        self._other_outputs = other_outputs
        self._lot_log = next((output for output in other_outputs if isinstance(output, LotLogOutput)), None)
        self._capture = next((output for output in other_outputs if isinstance(output, CaptureOutput)), None)
        self._context = context
        self._dashboard = DashboardState()
        self._registry = CollectorRegistry()
        self._registry.register(LineCollector(self._dashboard, other_outputs, context))
        ProcessCollector(registry=self._registry)
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            raise SortlineError(
                f"The live page cannot use port {port}: it is in use or not allowed. Give --serve another."
            ) from None
        self.url = "http://{}:{}".format(*listener.getsockname())
        routes = [
            Route("/state", self._serve_state),
            Route("/picture.jpg", self._serve_frame),
            Route("/rejects/{number:int}.jpg", self._serve_thumbnail),
            Route("/capture", self._handle_capture_request, methods=["POST"]),
            Route("/metrics", self._serve_metrics),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
        ]
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(serve_in_thread(Starlette(routes=routes), listener))
        logger.info(f"The live page is at {self.url}")

    def send(self, update: OutputUpdate) -> None:
        self._dashboard.update(update)

    def get_counters(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._exit_stack.close()

    async def _serve_state(self, _: Request) -> Response:
        dashboard = self._dashboard
        lot, totals = self._lot_log.get_current_lot() if self._lot_log else (None, dashboard.totals)
        overall_counts = totals.sum_classes()
        classes = dashboard.view.classes if dashboard.view else ()
        colors = {name: "rgb({},{},{})".format(*get_class_color(index)) for index, name in enumerate(classes)}
        counts = dict.fromkeys(classes, 0) | {
            name: class_counts.items for name, class_counts in totals.list_class_counts()
        }
        state = DashboardResponse(
            state=dashboard.status,
            message=dashboard.message,
            faults=list(self._context.errors.values()),
            lot=lot,
            items=overall_counts.items,
            rejected=overall_counts.rejected,
            impurities=totals.impurities,
            classes=[
                DashboardClassRow(name=name, colour=colors.get(name), items=counts[name]) for name in counts
            ],
            rates=dashboard.compute_rates(),
            rejects=[reject.card for reject in dashboard.rejects.copy()],
            outputs={output.name: output.get_counters() for output in self._other_outputs},
        )
        return JSONResponse(state, headers=NO_CACHE_HEADERS)

    async def _serve_frame(self, _: Request) -> Response:
        snapshot = self._dashboard.view
        if not snapshot:
            return Response(status_code=204)
        image = annotate_frame(snapshot)
        if max(image.shape) > MAX_IMAGE_SIZE_PX:
            image = images.resize_to_long_side(image, MAX_IMAGE_SIZE_PX)[0]
        return _create_jpeg_response(images.encode_jpeg(image, JPEG_QUALITY))

    async def _serve_thumbnail(self, request: Request) -> Response:
        for reject in self._dashboard.rejects.copy():
            if reject.card["number"] == request.path_params["number"]:
                return _create_jpeg_response(images.encode_jpeg(reject.thumbnail))
        return Response(status_code=204)  # evicted by newer rejects

    async def _handle_capture_request(self, request: Request) -> Response:
        if CSRF_HEADER not in request.headers:
            return Response(f"Add the header {CSRF_HEADER} to the request.", 403)
        if not self._capture:
            return Response("Start `watch` with --capture DIR.", 409)
        self._capture.request_capture()
        return Response(status_code=202)

    async def _serve_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


def _create_jpeg_response(jpeg_bytes: bytes) -> Response:
    return Response(jpeg_bytes, headers=NO_CACHE_HEADERS, media_type="image/jpeg")
