"""Networking helpers for the Modbus and MQTT outputs."""

import socket
import struct
from urllib.parse import SplitResult, urlsplit

from sortline.errors import SortlineError

RETRY_DELAY_SECONDS = 0.25


def split_address(url: str, error_message: str) -> SplitResult:
    """Parse `url`, and raise `SortlineError(error_message)` if its host is missing or its host or port is invalid.

    `error_message` must not include `url`, which may contain a password.
    """
    try:
        url_parts = urlsplit(url)
        if url_parts.hostname and url_parts.hostname.encode("idna") and url_parts.port != 0:
            return url_parts
    except ValueError:
        pass
    raise SortlineError(error_message)


def discard_unsent_on_close(connection: socket.socket) -> None:
    """Set SO_LINGER to 0. Otherwise TCP retransmits for minutes, and delivers a stale reject after an outage."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
