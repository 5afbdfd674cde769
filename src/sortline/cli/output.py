"""Option parsing and result printing. User-supplied text is never interpreted as rich markup."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from sortline.errors import SortlineError

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_number_option(user_value: str | None, option: str) -> list[float] | None:
    try:
        return [float(number) for number in re.findall(r"[^\s,;()\[\]]+", user_value)] if user_value else None
    except ValueError:
        raise SortlineError(f"{option} must be numbers separated by commas, got '{user_value}'.") from None


def print_json(value: Any) -> None:
    from sortline.io.files import to_json

    print(to_json(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(format_value(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def format_value(value: object) -> str:
    text = "–" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return "".join(character if character >= " " else repr(character)[1:-1] for character in text)
