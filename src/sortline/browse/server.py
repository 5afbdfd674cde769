"""FiftyOne's ASGI app, wrapped so that an edit is acknowledged only after it is saved to the project."""

import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from fiftyone.server.app import app as fiftyone_app
from fiftyone.server.events import set_port
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sortline.system.asgi import serve_in_thread
from sortline.system.servers import LOOPBACK_HOST

# Paths of the requests that edit labels, execute operators or set tags.
WRITE_PATH_PREFIXES = ("/dataset/", "/operators/execute")
TAG_PATH = "/tag"


def create_autosave_app(
    start_page: str, save: Callable[[], str], after_tagging: Callable[[], None]
) -> ASGIApp:
    """Call `save` before each write response. It returns an error message, empty on success."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == "/":
            await RedirectResponse(start_page)(scope, receive, send)
            return
        is_write_request = scope.get("method") != "GET" and (
            path.startswith(WRITE_PATH_PREFIXES) or path == TAG_PATH
        )
        error_message = ""

        async def send_after_save(message: Message) -> None:
            nonlocal error_message
            if message["type"] == "http.response.start":
                if path == TAG_PATH:
                    await run_in_threadpool(after_tagging)
                error_message = await run_in_threadpool(save)
                if error_message:
                    await JSONResponse({"detail": error_message}, 500)(scope, receive, send)
            if not error_message:
                await send(message)

        await fiftyone_app(scope, receive, send_after_save if is_write_request else send)

    return handle_request


def serve_app(handle_request: ASGIApp, port: int) -> AbstractContextManager[threading.Thread]:
    set_port(port)
    return serve_in_thread(handle_request, socket.create_server((LOOPBACK_HOST, port)))
