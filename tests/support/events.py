"""Synthetic events and frame snapshots, the inputs of the outputs of `watch`."""

import math
import time

import numpy as np

from sortline.line.outputs.base import OutputUpdate
from sortline.line.view import FrameSnapshot, ItemSnapshot
from sortline.structures.region import Region
from support.helpers import SPECIAL_CLASS_NAMES, make_image

WIDTH, HEIGHT = 200, 100
BOX = [20.0, 10.0, 60.0, 40.0]


def make_item_event(number=1, name=SPECIAL_CLASS_NAMES[0], **fields):
    """Return the event of an item on the counting line that moves right at 10 px/s."""
    return {
        "event": "item",
        "frame": number,
        "time": time.time(),
        "id": number,
        "x": 100.0,
        "y": 25.0,
        "xyxy": BOX,
        "velocity": [10.0, 0.0],
        "class": name,
        "uncertain": False,
        "anomaly_score": None,
        "reject": False,
        "reasons": ["class"] if fields.get("reject") else [],
    } | fields


def make_snapshot(number=0, seconds=0.0, classes=SPECIAL_CLASS_NAMES, line=(0, 100.0), detected=True):
    return FrameSnapshot(
        frame_index=number,
        time=seconds,
        image=np.asarray(make_image(number)),
        items=[ItemSnapshot(number, np.array(BOX), math.nan, classes[-1], 1.0, True)],
        impurities=[],
        region=Region(WIDTH, HEIGHT),
        line=line,
        classes=classes,
        counts=dict.fromkeys(classes, 0),
        has_inference=detected,
    )


def make_update(*events, state="ok", **snapshot_options):
    return OutputUpdate(events, make_snapshot(**snapshot_options), state)


def join_notices(context):
    return " ".join(notice["message"] for notice in context.notices.copy())
