import socket
import sys
import urllib.request
from contextlib import closing
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from sortline.errors import SortlineError
from sortline.line.outputs.base import OutputContext
from sortline.line.outputs.factory import OutputSettings, open_outputs
from support.events import make_item_event, make_update
from support.servers import wait_until

pytestmark = pytest.mark.integration

CLASSES = ["<img src=x onerror=alert(1)>", '"} 1\n\\', "黑斑", "W" * 200]
LOT = "</b><script>alert(2)</script>" + "M" * 200


class LineOutputs:
    def __init__(self, directory):
        self.context = OutputContext(is_live=True, fps=30)
        settings = OutputSettings(lot=LOT, log=directory / "log", capture=directory / "kept", serve=0)
        self.outputs = open_outputs(settings, self.context)[:-1]
        self.url = self.outputs[-1].url

    def send(self, *events, state="ok"):
        for output in self.outputs:
            output.send(make_update(*events, state=state, classes=CLASSES))

    def close(self):
        while self.outputs:
            self.outputs.pop().close()


@pytest.fixture
def line(tmp_path):
    with closing(LineOutputs(tmp_path)) as line:
        line.send(
            make_item_event(1, CLASSES[0], reject=True),
            make_item_event(2, CLASSES[1]),
            make_item_event(3, CLASSES[3], reject=True, reasons=["too short"], length_mm=12.34, width_mm=8, area_mm2=70, truncated=False),
        )  # fmt: skip
        yield line


def test_live_page_escapes_names_and_displays_updates(line, browser, tmp_path):
    with browser.new_page(viewport={"width": 1280, "height": 720}) as page:
        page_errors = []
        page.on("dialog", page_errors.append)
        page.on("pageerror", page_errors.append)
        page.goto(line.url)

        def wait_for_text(selector, expected_texts, state="ok"):
            wait_until(
                lambda: page.locator(selector).all_text_contents() == expected_texts,
                lambda: line.send(state=state),
            )

        wait_for_text("#state", ["Running"])
        wait_for_text("#lot-name", [LOT])
        wait_for_text("#classes bdi", CLASSES)
        wait_for_text("#classes .count", ["1", "1", "0", "1"])
        wait_for_text("#rejects b", ["too short", "defect"])
        wait_for_text("#rejects bdi", [CLASSES[3], CLASSES[0]])
        wait_for_text("#rejects .size", ["12.3 × 8.0 mm", ""])
        wait_until(
            lambda: page.evaluate("[...document.images].map(image => image.naturalWidth)") == [200, 128, 128]
        )
        for width in (1920, 800, 360):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.click("#capture")
        wait_until(lambda: list(tmp_path.glob("kept/*-button.jpg")), line.send)

        line.context.report_error("modbus", "The PLC at <i> does not answer.")
        wait_for_text("#faults li", ["The PLC at <i> does not answer."])
        line.send({"event": "health", "state": "dark", "message": "Check the <lamp>."}, state="dark")
        wait_for_text("header :is(#state, #message)", ["Too dark", "Check the <lamp>."], state="dark")
        expect(page.locator("#state")).to_have_text("Stalled", timeout=120_000)
        line.close()
        wait_for_text("#state", ["No connection"])
    assert not page_errors


def test_metrics_endpoint_returns_prometheus_counters(line):
    line.send(state="frozen")
    with urllib.request.urlopen(f"{line.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert [values["sortline_items_total", name] for name in CLASSES] == [1, 1, 0, 1]
    assert values["sortline_rejected_items_total", CLASSES[0]] == 1
    assert values["sortline_reject_reasons_total", "too short"] == 1
    assert (values[("sortline_frames_total",)], values["sortline_health", "ok"]) == (2, 0)
    assert values["sortline_output_up", "log"] == 1


@pytest.mark.parametrize(
    ("path", "options", "status_code"),
    [("/capture", {"method": "POST"}, 403), ("/state", {"headers": {"Host": "elsewhere.invalid"}}, 400)],
)
def test_live_page_rejects_cross_site_request(line, path, options, status_code):
    with pytest.raises(HTTPError) as error_info:
        urllib.request.urlopen(urllib.request.Request(line.url + path, **options))
    assert error_info.value.code == status_code


def test_open_outputs_reports_port_in_use_and_missing_extra(monkeypatch):
    context = OutputContext(is_live=True, fps=30)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SortlineError, match="Give --serve another"):
            open_outputs(OutputSettings(serve=port), context)
        monkeypatch.setitem(sys.modules, "sortline.line.outputs.mqtt", None)
        with pytest.raises(SortlineError, match="`line` extra"):
            open_outputs(OutputSettings(mqtt=f"mqtt://127.0.0.1:{port}"), context)
