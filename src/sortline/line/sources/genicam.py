"""GigE Vision, USB3 Vision and CoaXPress cameras, through harvesters and the vendor's GenTL producer."""

import logging
import os
import re
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sortline.errors import SortlineError, TransientError
from sortline.line.sources.base import DEFAULT_FPS, FRAME_TIMEOUT_SECONDS, FrameSize, RawFrame

try:
    from genicam import genapi, gentl

    with warnings.catch_warnings():  # importing it enables every library's deprecation warnings
        from harvesters.core import Harvester
except ImportError:
    raise SortlineError("A GenICam camera needs a further package. Run `pip install harvesters`.") from None

PRODUCER_PATH_VARIABLE = "GENICAM_GENTL64_PATH"  # set by vendors' installers
BUFFER_COUNT = 16
FETCH_TIMEOUT_SECONDS = 0.25
CAMERA_ERRORS = (gentl.GenericException, genapi.GenericException)
PIXEL_FORMAT_PATTERN = re.compile(r"(Mono|RGB|BGR|Bayer(?:RG|GB|GR|BG))a?(8|10|12|14|16)(p|Packed)?")
RGB_CONVERSION_CODES = {
    "BayerRG": cv2.COLOR_BayerRGGB2RGB,
    "BayerGB": cv2.COLOR_BayerGBRG2RGB,
    "BayerGR": cv2.COLOR_BayerGRBG2RGB,
    "BayerBG": cv2.COLOR_BayerBGGR2RGB,
    "BGR": cv2.COLOR_BGR2RGB,
    "RGB": cv2.COLOR_RGBA2RGB,  # also accepts three channels
    "Mono": cv2.COLOR_GRAY2RGB,
}


class GenICamCamera:
    """Uses the exposure, frame size and trigger settings that the vendor's tool stored in the camera."""

    def __init__(self, serial: str, producers: Sequence[Path]) -> None:
        directories = filter(None, os.environ.get(PRODUCER_PATH_VARIABLE, "").split(os.pathsep))
        producers = producers or [
            file for directory in directories for file in sorted(Path(directory).glob("*.cti"))
        ]
        if not producers:
            raise SortlineError(
                f"No GenICam driver was found in {PRODUCER_PATH_VARIABLE}. "
                "Give the .cti file of the camera's maker with --cti."
            )
        silent_logger = logging.Logger(
            __name__, logging.CRITICAL
        )  # harvesters' default logger prints tracebacks
        self._harvester = Harvester(logger=silent_logger)
        for producer in producers:
            try:
                self._harvester.add_file(str(producer.absolute()), check_existence=True, check_validity=True)
            except OSError:
                raise SortlineError(
                    f"{producer} is not a GenICam driver for this machine. Check the path given with --cti."
                ) from None
        self._serial = serial
        self._acquirer = self._create_acquirer()
        self.name = f"Camera {self._serial}"
        self.fps = DEFAULT_FPS
        with suppress(AttributeError, *CAMERA_ERRORS):  # not every camera has this node
            self.fps = float(self._acquirer.remote_device.node_map.AcquisitionFrameRate.value) or self.fps

    def read_frames(self, size: FrameSize | None) -> Generator[RawFrame]:
        with suppress(TransientError, *CAMERA_ERRORS):
            if not self._acquirer.is_valid():
                self._acquirer = self._create_acquirer()
            with self._acquirer:
                yield from self._acquire_frames()

    def _create_acquirer(self) -> Any:
        self._harvester.update()
        serials = [str(device.serial_number) for device in self._harvester.device_info_list]
        if not serials:
            raise TransientError(
                "No GenICam camera was found. Check its cable, and the driver given with --cti."
            )
        if not self._serial and len(set(serials)) == 1:
            self._serial = serials[0]
        if self._serial not in serials:
            error_class = TransientError if self._serial else SortlineError
            raise error_class(
                f"Choose one of these cameras: {', '.join(f'genicam://{serial}' for serial in serials)}."
            )
        try:
            return self._harvester.create(serials.index(self._serial))
        except CAMERA_ERRORS:
            raise TransientError(
                f"Camera {self._serial} cannot be opened. Close any other program that uses it."
            ) from None

    def _acquire_frames(self) -> Iterator[RawFrame]:
        self._acquirer.num_buffers = max(BUFFER_COUNT, self._acquirer.min_num_buffers)
        self._acquirer.start()
        last_id = None
        last_time = time.monotonic()
        while time.monotonic() - last_time < FRAME_TIMEOUT_SECONDS:
            buffer = self._acquirer.try_fetch(timeout=FETCH_TIMEOUT_SECONDS)
            if buffer is None:  # timeout, or an incomplete frame
                continue
            with buffer:
                frame_id = buffer.module.frame_id
                component = buffer.payload.components[0]
                image = convert_buffer_to_rgb(
                    component.data, component.width, component.height, component.data_format
                )
            yield RawFrame(0 if last_id is None else max(0, frame_id - last_id - 1), image)
            last_id = frame_id
            last_time = time.monotonic()


def convert_buffer_to_rgb(values: np.ndarray, width: int, height: int, pixel_format: str) -> np.ndarray:
    """Copy the flat camera buffer `values` to an RGB array of shape (height, width, 3), keeping its dtype."""
    format_match = PIXEL_FORMAT_PATTERN.fullmatch(pixel_format)
    if not format_match:
        raise SortlineError(
            f"The camera gives {pixel_format}. Set its PixelFormat to a Mono, Bayer, RGB or BGR one."
        )
    channel_count = values.size // (width * height)
    rows = values.reshape(height, -1)[:, : width * channel_count]  # a row may end in padding
    return np.asarray(
        cv2.cvtColor(rows.reshape(height, width, channel_count), RGB_CONVERSION_CODES[format_match[1]])
    )
