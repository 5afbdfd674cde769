"""Rendering Jinja templates. Every value is escaped, and every image is embedded as a data URI."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sortline.data.qc.review_queue import format_disagreement_caption
from sortline.io.files import write_bytes
from sortline.visualization import get_class_color


def encode_data_uri(image: bytes | str) -> str:
    """Encode `image`, which is JPEG bytes or SVG text, as a data URI for `<img>`."""
    media_subtype, data = ("svg+xml", image.encode()) if isinstance(image, str) else ("jpeg", image)
    return f"data:image/{media_subtype};base64,{base64.b64encode(data).decode()}"


def write_page(path: Path, template_name: str, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader("sortline.report"), autoescape=True, undefined=StrictUndefined
    )
    filters: dict[str, Any] = {
        "embedded": encode_data_uri,
        "disagreement": format_disagreement_caption,
        "colour": lambda class_id: "#{:02x}{:02x}{:02x}".format(*get_class_color(class_id)),
        "figure": lambda value, digits=3: "–" if value is None else f"{value:.{digits}f}",
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
    }
    environment.filters |= filters
    write_bytes(path, environment.get_template(template_name).render(context).encode())
