import math
import subprocess
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortline.errors import SortlineError
from sortline.line.outputs import modbus
from sortline.line.outputs.base import OutputContext
from sortline.line.outputs.modbus import ModbusOutput
from sortline.line.outputs.rejects import SLOT_HOLD_SECONDS, EjectorConfig, RejectTable, ScheduledReject
from support.events import join_notices, make_item_event, make_snapshot, make_update
from support.servers import Plc, run_in_own_network, wait_until

DISTANT_EJECTORS = EjectorConfig(lanes=4, distance=600)  # a delay of 60 s at the events' speed


@pytest.mark.parametrize(
    ("ejectors", "position", "velocity", "line", "expected"),
    [
        (EjectorConfig(4, 50), (105, 30), [10, 1], (0, 100), (2, 4.5)),
        (EjectorConfig(4, 50, 0.5), (95, 99.9), [-10, 0], (0, 100), (4, 4.0)),
        (EjectorConfig(4, 50), (10, 48), [0, -4], (1, 50), (1, 12.0)),
        (EjectorConfig(2), (150, 60), [0, 20], (1, 50), (2, 2.0)),  # to the region's end
        (EjectorConfig(), (90, 60), [-30, 0], (0, 100), (1, 3.0)),
        (EjectorConfig(), (90, 60), [0, 0], (0, 100), (1, math.inf)),
        (EjectorConfig(1, 50), (90, 10), [0, 25], None, (1, 2.0)),  # from a line-scan camera's line
    ],
)
def test_compute_lane_and_delay_follows_belt_direction(ejectors, position, velocity, line, expected):
    assert (
        ejectors.compute_lane_and_delay(
            make_item_event(x=position[0], y=position[1], velocity=velocity), make_snapshot(line=line)
        )
        == expected
    )


@given(st.lists(st.tuples(st.floats(0, 0.1), st.lists(st.floats(-0.1, 0.5), max_size=25), st.booleans())))
def test_reject_table_never_writes_expired_reject_and_counts_each_once(steps):
    table = RejectTable()
    rejects = []
    first_confirmed_times = {}
    previous_numbers = set()
    now = 0.0
    for elapsed_seconds, delays, is_confirmed in steps:
        now += elapsed_seconds
        rejects += [ScheduledReject(now + delay, 1, 0) for delay in delays]
        table.pending += rejects[len(rejects) - len(delays) :]
        registers = table.build_registers(now)
        due_times = {reject.sequence_number: reject.due_time for reject in rejects}
        written_delays = {
            sequence_number: delay
            for sequence_number, delay in zip(registers[::4], registers[2::4], strict=True)
            if sequence_number
        }
        for sequence_number, delay in written_delays.items():
            assert now < due_times[sequence_number] == pytest.approx(now + delay / 1000, abs=0.00101)
        for sequence_number in (
            previous_numbers - written_delays.keys()
        ):  # it expired, or the PLC had time to read it
            assert (
                due_times[sequence_number] <= now
                or now >= first_confirmed_times[sequence_number] + SLOT_HOLD_SECONDS
            )
        previous_numbers = set(written_delays)
        if is_confirmed:
            table.confirm_write(now)
            first_confirmed_times = dict.fromkeys(written_delays, now) | first_confirmed_times
    table.update(now + 1)
    assert (table.sent_count, table.lost_count) == (
        len(first_confirmed_times),
        len(rejects) - len(first_confirmed_times),
    )


@pytest.mark.integration
def test_modbus_output_sends_only_unexpired_rejects_after_outage(monkeypatch):
    monkeypatch.setattr(modbus, "NOTICE_INTERVAL_SECONDS", 0)
    context = OutputContext(is_live=True, fps=30)
    with Plc() as plc, closing(ModbusOutput(plc.address, 1, 10, DISTANT_EJECTORS, context)) as output:

        def send_heartbeat():
            output.send(make_update(state="dark"))

        output.send(
            make_update(
                make_item_event(1, "=1+1", reject=True, y=80, time=time.time() - 10), make_item_event(2)
            )
        )
        wait_until(lambda: output.get_counters()["sent"], send_heartbeat)
        sequence_number, lane, delay, class_code = plc.rejects()[1]
        assert (sequence_number, lane, class_code, plc.writes[0].address) == (1, 4, 3, 10)
        assert 0 < delay <= 50_000

        plc.stop()
        wait_until(lambda: "does not answer" in join_notices(context), send_heartbeat)
        output.send(
            make_update(
                make_item_event(3, reject=True, velocity=[6000, 0]),
                make_item_event(4, event="impurity", reject=True, y=0),
            )
        )
        wait_until(lambda: output.get_counters()["lost"], send_heartbeat)
        plc.writes.clear()
        plc.start()
        wait_until(lambda: "too late to be ejected: 1 so far" in join_notices(context), send_heartbeat)
        assert sorted(slot.lane for slot in plc.writes[0].slots) == [1, 4]
        assert plc.rejects()[1].delay_ms < delay
        assert (plc.writes[0].health, plc.writes[0].lost) == (2, 1)
        wait_until(lambda: plc.writes[-1].heartbeat != plc.writes[0].heartbeat, send_heartbeat)
        wait_until(lambda: not context.errors, send_heartbeat)
        output.close()
        wait_until(lambda: plc.writes[-1].health == 0)
    assert output.get_counters() == {"sent": 2, "lost": 1}


def run_link_outage():
    context = OutputContext(is_live=True, fps=30)
    with Plc() as plc, closing(ModbusOutput(plc.address, 1, 0, DISTANT_EJECTORS, context)) as output:
        output.send(make_update(make_item_event(1, reject=True)))
        wait_until(
            lambda: output.get_counters()["sent"] and not context.errors, lambda: output.send(make_update())
        )
        subprocess.check_call(["ip", "link", "set", "lo", "down"])
        output.send(make_update(make_item_event(2, reject=True, velocity=[3000, 0], y=0)))
        wait_until(lambda: output.get_counters()["lost"], lambda: output.send(make_update()))
        subprocess.check_call(["ip", "link", "set", "lo", "up"])
        plc.writes.clear()
        wait_until(lambda: len(plc.writes) > 20, lambda: output.send(make_update()))
    assert 2 not in plc.rejects()


@pytest.mark.integration
def test_modbus_output_discards_unsent_write_when_link_is_down():
    run_in_own_network(run_link_outage)


@pytest.mark.integration
def test_modbus_output_reports_missing_registers():
    context = OutputContext(is_live=True, fps=30)
    with (
        Plc(registers=20) as plc,
        closing(ModbusOutput(plc.address, 1, 0, DISTANT_EJECTORS, context)) as output,
    ):
        wait_until(
            lambda: "holding registers 0 to 67" in join_notices(context), lambda: output.send(make_update())
        )


@pytest.mark.parametrize("address", ["", ":502", "127.0.0.1:port", "127.0.0.1:70000", "tcp://127.0.0.1:502"])
def test_modbus_output_rejects_invalid_address(address):
    with pytest.raises(SortlineError, match="HOST:PORT"):
        ModbusOutput(address, 1, 0, DISTANT_EJECTORS, OutputContext(is_live=True, fps=30))
