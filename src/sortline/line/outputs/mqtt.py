"""MQTT output. An event that cannot be published immediately is counted as lost, and never delivered late."""

import json
import os
import queue
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from paho.mqtt.client import Client, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from sortline.errors import SortlineError
from sortline.line.events import LineEvent
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.network import RETRY_DELAY_SECONDS, discard_unsent_on_close, split_address
from sortline.line.outputs.worker import CLOSE_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS

PASSWORD_VARIABLE = "SORTLINE_MQTT_PASSWORD"
USER_VARIABLE = "SORTLINE_MQTT_USER"
DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
DEFAULT_TOPIC = "sortline"
OFFLINE_STATUS = "offline"
MAX_PENDING_EVENTS = 10_000
STALE_SECONDS = 0.25
RESPONSE_TIMEOUT_SECONDS = 2.0
KEEPALIVE_SECONDS = 5
QOS_AT_LEAST_ONCE = 1  # the broker acknowledges each message


@dataclass(frozen=True)
class BrokerConfig:
    host: str
    port: int
    topic: str
    uses_tls: bool
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def from_url(cls, url: str) -> BrokerConfig:
        error_message = (
            "Give --mqtt a URL such as mqtt://HOST, or mqtts://USER@HOST:PORT/TOPIC with no + or # in it."
        )
        url_parts = split_address(url, error_message)
        if url_parts.password is not None:
            raise SortlineError(
                f"Other users can read a command line. Take the password out of --mqtt, and set {PASSWORD_VARIABLE}."
            )
        topic = unquote(url_parts.path).strip("/") or DEFAULT_TOPIC
        if url_parts.scheme not in DEFAULT_PORTS or url_parts.query or {"+", "#"} & {*topic, *url}:
            raise SortlineError(error_message)
        user = unquote(url_parts.username or "") or os.environ.get(USER_VARIABLE)
        port = url_parts.port or DEFAULT_PORTS[url_parts.scheme]
        return cls(
            str(url_parts.hostname),
            port,
            topic,
            url_parts.scheme == "mqtts",
            user,
            os.environ.get(PASSWORD_VARIABLE),
        )


class MqttOutput:
    name = "mqtt"

    def __init__(self, url: str, context: OutputContext) -> None:
        self._broker = BrokerConfig.from_url(url)
        self._display_name = f"The MQTT broker at {self._broker.host}:{self._broker.port}"
        self._client_id = f"sortline{uuid.uuid4().hex[:12]}"
        self._context = context
        self._pending_events: queue.Queue[tuple[float, LineEvent]] = queue.Queue(MAX_PENDING_EVENTS)
        self._unconfirmed: deque[tuple[float, MQTTMessageInfo]] = deque()
        self._event_count = 0
        self._sent_count = 0
        self._status = OFFLINE_STATUS
        self._is_closing = False
        self._connect_attempted = threading.Event()
        self._thread = threading.Thread(target=self._run_publish_loop, daemon=True)
        self._thread.start()
        self._connect_attempted.wait(2 * RESPONSE_TIMEOUT_SECONDS)  # else the first events are lost

    def send(self, update: OutputUpdate) -> None:
        self._status = update.state
        for event in update.events:
            with suppress(queue.Full):
                self._pending_events.put_nowait((time.monotonic(), event))
            self._event_count += 1

    def get_counters(self) -> dict[str, int]:
        in_flight_count = 0 if self._is_closing else self._pending_events.unfinished_tasks
        return {
            "sent": self._sent_count,
            "lost": max(self._event_count - in_flight_count - self._sent_count, 0),
        }

    def close(self) -> None:
        self._is_closing = True
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _run_publish_loop(self) -> None:
        while not self._is_closing:
            try:
                with self._open_connection() as client:
                    lost_count = self.get_counters()["lost"]
                    self._context.clear_error(
                        self.name, f"{self._display_name} answers again. {lost_count} events were lost."
                    )
                    self._connect_attempted.set()
                    self._publish_until_closed(client)
            except OSError as error:
                reason = str(error.strerror or error).rstrip(".")
                self._context.report_error(self.name, f"{self._display_name} cannot be used: {reason}.")
                self._connect_attempted.set()
                time.sleep(RETRY_DELAY_SECONDS)
                self._discard_pending_events()

    @contextmanager
    def _open_connection(self) -> Iterator[Client]:
        """Connect with a new client, because a client that reconnects resends its old messages."""
        broker = self._broker
        client = Client(CallbackAPIVersion.VERSION2, self._client_id, reconnect_on_failure=False)
        client.username_pw_set(broker.user, broker.password)
        client.max_inflight_messages_set(0)
        client.will_set(f"{broker.topic}/status", OFFLINE_STATUS, QOS_AT_LEAST_ONCE, retain=True)
        client.connect_timeout = RESPONSE_TIMEOUT_SECONDS
        if broker.uses_tls:
            client.tls_set()
        reason_codes: queue.SimpleQueue[ReasonCode] = queue.SimpleQueue()
        client.on_connect = lambda _client, _data, _flags, reason, _properties: reason_codes.put(reason)
        client.connect(broker.host, broker.port, KEEPALIVE_SECONDS)
        connection = client.socket()
        assert isinstance(connection, socket.socket)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        discard_unsent_on_close(connection)
        client.loop_start()
        try:
            reason_code = reason_codes.get(timeout=RESPONSE_TIMEOUT_SECONDS)
            if reason_code.is_failure:
                raise ConnectionError(
                    f"it answers '{reason_code}'. Check the user's name and {PASSWORD_VARIABLE}"
                )
            yield client
        except queue.Empty:
            raise TimeoutError("it does not answer") from None
        finally:
            # Close without a DISCONNECT packet, so that the broker publishes the last will.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            client.loop_stop()

    def _publish_until_closed(self, client: Client) -> None:
        status = None
        while not self._is_closing or self._pending_events.unfinished_tasks:
            if status != self._status:
                status = self._status
                client.publish(f"{self._broker.topic}/status", status, QOS_AT_LEAST_ONCE, retain=True)
            with suppress(queue.Empty):
                self._publish_event(client, *self._pending_events.get(timeout=POLL_INTERVAL_SECONDS))
            while self._unconfirmed and _is_confirmed(self._unconfirmed[0][1]):
                self._unconfirmed.popleft()
                self._sent_count += 1
                self._pending_events.task_done()
            if not client.is_connected():
                raise ConnectionError("the connection was lost")
            if self._unconfirmed and time.monotonic() - self._unconfirmed[0][0] > RESPONSE_TIMEOUT_SECONDS:
                raise TimeoutError("it does not answer")

    def _publish_event(self, client: Client, enqueue_time: float, event: LineEvent) -> None:
        if event["event"] in ("item", "impurity") and time.monotonic() - enqueue_time > STALE_SECONDS:
            self._pending_events.task_done()
            return
        topic = f"{self._broker.topic}/{event['event']}"
        self._unconfirmed.append((enqueue_time, client.publish(topic, json.dumps(event), QOS_AT_LEAST_ONCE)))

    def _discard_pending_events(self) -> None:
        discarded_events = [self._pending_events.get() for _ in range(self._pending_events.qsize())]
        for _ in range(len(discarded_events) + len(self._unconfirmed)):
            self._pending_events.task_done()
        self._unconfirmed.clear()


def _is_confirmed(message: MQTTMessageInfo) -> bool:
    return not message.rc and message.is_published()
