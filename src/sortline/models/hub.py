"""Pretrained weights from Hugging Face."""

import logging
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from sortline.errors import TransientError

MOBILENET_V3 = "mobilenetv3_large_100.ra_in1k"
DINO_V2 = "vit_small_patch14_dinov2.lvd142m"
WEIGHTS_FILENAME = "model.safetensors"
# Commits of the repositories, so that a new upload cannot change what a project trains from.
REVISIONS = {
    MOBILENET_V3: "96f46a1c52932f27492dff66c72378eb99b443a7",
    DINO_V2: "4610ca143709d58a633b6397a74412c2c3842454",
}
MAX_RESPONSE_TIMEOUT_SECONDS = 30


def fetch_timm_weights(name: str) -> Path:
    """Return the weights file of the timm model `name`, downloading it unless it is cached.

    Raises:
        TransientError: The download failed. The message gives the cause.
    """
    repository = f"timm/{name}"
    revision = REVISIONS[name]
    cached = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    # The client prefers HF_HUB_ETAG_TIMEOUT to any argument, and overflows on a very large value.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_RESPONSE_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_RESPONSE_TIMEOUT_SECONDS)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # `hf_hub_download` retries for minutes and reports most errors as connection errors. This request does neither.
        url = hf_hub_url(repository, WEIGHTS_FILENAME, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision))
    except Exception as error:  # the client's errors share no base class
        cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
        raise TransientError(
            f"{WEIGHTS_FILENAME} could not be downloaded from {constants.ENDPOINT}/{repository} ({cause})."
        ) from None
