from contextlib import closing

import psutil
import pytest

from sortline.errors import SortlineError
from sortline.line.outputs import mqtt
from sortline.line.outputs.base import OutputContext
from sortline.line.outputs.mqtt import MqttOutput
from support.events import join_notices, make_item_event, make_update
from support.servers import Broker, wait_until


@pytest.fixture
def context(monkeypatch):
    """An output context with a long staleness timeout, so that a loaded test machine drops no event."""
    monkeypatch.setattr(mqtt, "STALE_SECONDS", 600)
    return OutputContext(is_live=True, fps=30)


@pytest.mark.integration
def test_mqtt_output_counts_and_drops_events_during_outage(tmp_path, context):
    with Broker(tmp_path) as broker:
        with closing(MqttOutput(f"{broker.url}/plant/line%201", context)) as output:
            first_event = make_item_event(1, "黑斑", reject=True)
            output.send(make_update(first_event))
            wait_until(lambda: output.get_counters()["sent"] and broker.events("item"))
            broker.stop()
            wait_until(lambda: context.errors)
            output.send(make_update(make_item_event(2, reject=True), make_item_event(3)))
            wait_until(lambda: output.get_counters()["lost"] == 2)
            broker.start()
            wait_until(lambda: not context.errors)
            output.send(make_update(make_item_event(4), state="blurred"))
            wait_until(lambda: "blurred" in broker.statuses())
        wait_until(lambda: broker.statuses()[-1] == "offline" and broker.events("item")[-1]["id"] == 4)
    assert broker.events("item")[0] == first_event
    assert {event["id"] for event in broker.events("item")} == {1, 4}
    assert {topic for topic, _ in broker.messages} == {"plant/line 1/item", "plant/line 1/status"}
    assert output.get_counters() == {"sent": 2, "lost": 2}
    assert "2 events were lost" in join_notices(context)


@pytest.mark.integration
def test_mqtt_output_reconnects_when_broker_hangs(tmp_path, context):
    with Broker(tmp_path) as broker, closing(MqttOutput(broker.url, context)) as output:
        psutil.Process(broker.process.pid).suspend()
        try:
            output.send(make_update(make_item_event(1)))
            wait_until(lambda: output.get_counters()["lost"] and "does not answer" in join_notices(context))
        finally:
            psutil.Process(broker.process.pid).resume()
        wait_until(lambda: not context.errors)


@pytest.mark.integration
def test_mqtt_output_drops_stale_item_event(tmp_path, context, monkeypatch):
    monkeypatch.setattr(mqtt, "STALE_SECONDS", -1)
    with Broker(tmp_path) as broker, closing(MqttOutput(broker.url, context)) as output:
        output.send(make_update(make_item_event(1, reject=True), {"event": "notice", "message": "after it"}))
        wait_until(lambda: broker.events("notice"))
    assert (broker.events("item"), output.get_counters()) == ([], {"sent": 1, "lost": 1})


@pytest.mark.integration
def test_mqtt_output_reads_password_from_environment(tmp_path, context, monkeypatch):
    with Broker(tmp_path, login=("line", "right horse")) as broker:
        url = broker.url.replace("//", "//line@")
        monkeypatch.setenv(mqtt.PASSWORD_VARIABLE, "wrong horse")
        with closing(MqttOutput(url, context)):
            wait_until(lambda: mqtt.PASSWORD_VARIABLE in join_notices(context))
        monkeypatch.setenv(mqtt.PASSWORD_VARIABLE, "right horse")
        with closing(MqttOutput(url, context)) as output:
            output.send(make_update(make_item_event()))
            wait_until(lambda: broker.events("item"))
    assert "horse" not in join_notices(context)


@pytest.mark.parametrize(
    "url",
    [
        "mqtt://me:horse@127.0.0.1",
        "mqtt://me:horse/@127.0.0.1",
        "127.0.0.1",
        "http://127.0.0.1",
        "mqtt://127.0.0.1/#",
    ],
)
def test_broker_config_rejects_invalid_url_without_revealing_password(url):
    with pytest.raises(SortlineError, match="--mqtt") as error_info:
        mqtt.BrokerConfig.from_url(url)
    assert "horse" not in str(error_info.value)
