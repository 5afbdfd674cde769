"""Modbus TCP output: writes rejects, health and a heartbeat to a PLC. docs/outputs.md has the register map."""

import asyncio
import logging
import threading
import time
from typing import get_args

from pymodbus.client import AsyncModbusTcpClient
from pymodbus.exceptions import ModbusException
from pymodbus.pdu import PDUexception

from sortline.errors import SortlineError
from sortline.line.events import HealthState, ImpurityEvent, ItemEvent
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.network import RETRY_DELAY_SECONDS, discard_unsent_on_close, split_address
from sortline.line.outputs.rejects import (
    MAX_REGISTER_VALUE,
    REGISTERS_PER_SLOT,
    SLOT_COUNT,
    SLOT_HOLD_SECONDS,
    EjectorConfig,
    RejectTable,
    ScheduledReject,
)
from sortline.line.outputs.worker import CLOSE_TIMEOUT_SECONDS
from sortline.line.view import FrameSnapshot

DEFAULT_PORT = 502
HEADER_REGISTER_COUNT = 4
REGISTER_COUNT = HEADER_REGISTER_COUNT + SLOT_COUNT * REGISTERS_PER_SLOT
STOPPED_CODE = 0  # so that zero-initialized registers never indicate a healthy line
HEALTH_CODES = {state: code for code, state in enumerate(get_args(HealthState), 1)}
HEARTBEAT_SECONDS = 0.1
RESPONSE_TIMEOUT_SECONDS = 0.5
NOTICE_INTERVAL_SECONDS = 5


class ModbusOutput:
    name = "modbus"

    def __init__(
        self, address: str, unit: int, start_register: int, ejectors: EjectorConfig, context: OutputContext
    ) -> None:
        error_message = "Give --modbus the PLC's address as HOST or HOST:PORT."
        url_parts = split_address(f"//{address}", error_message)
        if url_parts.path or url_parts.username:
            raise SortlineError(error_message)
        if start_register + REGISTER_COUNT > MAX_REGISTER_VALUE + 1:
            raise SortlineError(
                f"--modbus-start must leave room for {REGISTER_COUNT} registers, so it must be at most "
                f"{MAX_REGISTER_VALUE + 1 - REGISTER_COUNT}, got {start_register}."
            )
        logging.getLogger("pymodbus.logging").disabled = True  # notices report each error once
        self._address = address
        self._host = str(url_parts.hostname)
        self._port = url_parts.port or DEFAULT_PORT
        self._unit = unit
        self._start_register = start_register
        self._ejectors = ejectors
        self._context = context
        self._table = RejectTable()
        self._health_code = STOPPED_CODE
        self._start_time = time.perf_counter()
        self._next_heartbeat_time = 0.0
        self._next_notice_time = 0.0
        self._reported_lost_count = 0
        self._is_closing = False
        self._wake_event = threading.Event()
        self._client: AsyncModbusTcpClient | None = None
        self._thread = threading.Thread(target=self._run_write_loop, daemon=True)
        self._thread.start()

    def send(self, update: OutputUpdate) -> None:
        """Queue the rejects of `update`. Updates trigger the writes, so the heartbeat stops if the loop hangs."""
        now = time.perf_counter()
        health_code = HEALTH_CODES[update.state]
        is_urgent = health_code != self._health_code
        self._health_code = health_code
        for event in update.events:
            if (event["event"] == "item" or event["event"] == "impurity") and event["reject"] and update.view:
                self._table.pending.append(self._build_reject(event, update.view, now))
                is_urgent = True
        if is_urgent or now >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + HEARTBEAT_SECONDS
            self._wake_event.set()

    def get_counters(self) -> dict[str, int]:
        return {
            "sent": self._table.sent_count,
            "lost": self._table.lost_count + self._is_closing * self._table.unconfirmed_count,
        }

    def close(self) -> None:
        self._health_code = STOPPED_CODE
        self._is_closing = True
        self._wake_event.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _build_reject(
        self, event: ItemEvent | ImpurityEvent, snapshot: FrameSnapshot, now: float
    ) -> ScheduledReject:
        lane, delay_seconds = self._ejectors.compute_lane_and_delay(event, snapshot)
        age_seconds = time.time() - event["time"] if self._context.is_live else 0
        class_name = event.get("class")
        return ScheduledReject(
            now - age_seconds + delay_seconds,
            lane,
            snapshot.classes.index(class_name) + 1 if class_name in snapshot.classes else 0,
        )

    def _run_write_loop(self) -> None:
        with asyncio.Runner() as runner:
            while True:
                self._wake_event.wait(SLOT_HOLD_SECONDS if self._table.pending else None)
                self._wake_event.clear()
                is_last_write = self._is_closing
                error_message = runner.run(self._write_registers())
                if error_message:
                    self._context.report_error(self.name, f"The PLC at {self._address} {error_message}")
                    self._table.update(time.perf_counter())
                    self._next_notice_time = 0
                else:
                    self._report_losses()
                if error_message or (is_last_write and not self._table.pending):
                    runner.run(self._disconnect())
                    if is_last_write:
                        return
                    time.sleep(RETRY_DELAY_SECONDS)

    async def _write_registers(self) -> str:
        """Write the header and the reject table. Return an error message, or "" on success."""
        no_response_message = (
            "does not answer, so nothing is ejected. Check the PLC, its address and --modbus-unit."
        )
        if not (self._client and self._client.connected):
            # No retries: they would resend stale delays.
            self._client = AsyncModbusTcpClient(
                self._host, port=self._port, timeout=RESPONSE_TIMEOUT_SECONDS, retries=0, reconnect_delay=0
            )
            if not (await self._client.connect() and self._client.ctx.transport):
                return no_response_message
            discard_unsent_on_close(self._client.ctx.transport.get_extra_info("socket"))
        now = time.perf_counter()
        slot_registers = self._table.build_registers(now)
        header = [
            round(1000 * (now - self._start_time)),
            self._health_code,
            self._table.last_sequence_number,
            self._table.lost_count,
        ]
        registers = [value % (MAX_REGISTER_VALUE + 1) for value in header] + slot_registers
        try:
            response = await self._client.write_registers(
                self._start_register, registers, device_id=self._unit
            )
        except ModbusException, OSError:
            return no_response_message
        if isinstance(response, PDUexception):
            return (
                f"refuses the write with exception code {response.exception_code}, so nothing is ejected. "
                f"Unit {self._unit} needs holding registers {self._start_register} to "
                f"{self._start_register + REGISTER_COUNT - 1}; see --modbus-unit and --modbus-start."
            )
        self._table.confirm_write(time.perf_counter())
        return ""

    async def _disconnect(self) -> None:
        if self._client:
            self._client.close()
        await asyncio.sleep(0)  # the event loop closes the socket in its next iteration

    def _report_losses(self) -> None:
        """Report lost rejects as an error, which clears after `NOTICE_INTERVAL_SECONDS` without a loss."""
        if time.perf_counter() < self._next_notice_time:
            return
        if self._table.lost_count == self._reported_lost_count:
            self._context.clear_error(self.name, f"The PLC at {self._address} gets its rejects again.")
            return
        self._reported_lost_count = self._table.lost_count
        self._next_notice_time = time.perf_counter() + NOTICE_INTERVAL_SECONDS
        self._context.report_error(
            self.name,
            f"Rejects came too late to be ejected: {self._table.lost_count} so far. Unless the PLC was away, "
            "check --reject-distance and --reject-lead, or count earlier with --line.",
        )
