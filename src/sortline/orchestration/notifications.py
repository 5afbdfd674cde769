"""Webhook notifications about retraining runs."""

import json
import os
import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sortline.errors import SortlineError
from sortline.pipeline import paths
from sortline.pipeline.params import read_yaml_document, validate_params


def post_event(root: Path, event: str, details: Mapping[str, object], extra_text: str = "") -> None:
    """POST `event` as JSON to the webhook of the project at `root`, if one is configured.

    Args:
        details: Additional keys of the JSON body. Must contain `headline`.
        extra_text: Appended to the headline in the body's `text`, the only key that chat tools display.
    """
    url = os.environ.get("SORTLINE_WEBHOOK") or _read_webhook_url(root)
    if url:
        text = f"Sortline: {details['headline']} {extra_text}".strip()
        body = {"event": event, "project": root.name, "text": text, **details}
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=20, context=_create_tls_context()).close()


def _read_webhook_url(root: Path) -> str | None:
    """Read only `retrain.webhook`, because another invalid setting may be the failure to report."""
    with suppress(SortlineError, KeyError, TypeError):
        url = read_yaml_document(root / paths.PARAMS)["retrain"]["webhook"]
        return validate_params({"retrain": {"webhook": url}}, str(paths.PARAMS)).retrain.webhook
    return None


def _create_tls_context() -> ssl.SSLContext:
    """Verify the chain and the host name, but accept a private CA that lacks the key usage extension."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
