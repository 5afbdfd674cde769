"""The run page's promotion decision banner, the only part rewritten when the champion is changed manually."""

import re
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader

from sortline.io.files import write_bytes

# The banner contains no nested `div`, and every value in it is escaped.
BANNER_PATTERN = re.compile(r'<div class="verdict\b.*?</div>', re.DOTALL)


def replace_banner(page_path: Path, decision: Mapping[str, object]) -> None:
    template = Environment(loader=PackageLoader("sortline.report"), autoescape=True).get_template(
        "verdict.html"
    )
    banner = template.render(verdict=decision).strip()
    write_bytes(
        page_path, BANNER_PATTERN.sub(lambda _: banner, page_path.read_bytes().decode(), count=1).encode()
    )
