"""Serve an ASGI app on loopback in a background thread, so that the main thread receives Ctrl-C."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hypercorn.asyncio import serve
from hypercorn.config import Config
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp

STOP_TIMEOUT_SECONDS = 10


@contextmanager
def serve_in_thread(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve `app`, taking ownership of `listener`. The caller binds it, so a port in use fails immediately."""
    # Prevent DNS rebinding: a web page could reach the app through a host name that resolves to loopback.
    guarded_app = TrustedHostMiddleware(app, [listener.getsockname()[0], "localhost"])
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.loglevel = "WARNING"
    config.graceful_timeout = 1  # an open browser tab never closes its connection
    logging.getLogger("asyncio").disabled = True  # it logs each client disconnect as an error
    stop_event = threading.Event()

    async def wait_for_stop() -> None:
        while not stop_event.is_set():
            await asyncio.sleep(0.1)

    server_coroutine = serve(guarded_app, config, shutdown_trigger=wait_for_stop)  # type: ignore[arg-type]
    thread = threading.Thread(target=asyncio.run, args=(server_coroutine,), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stop_event.set()
        thread.join(STOP_TIMEOUT_SECONDS)
