"""Read and write CSV files that users edit in spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sortline.errors import SortlineError
from sortline.io.files import decode_text, write_bytes

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

type CsvRow = tuple[int, list[str]]  # line number and cells


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file. Formula-like text is escaped with an apostrophe, which `parse_csv_rows` removes."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell for cell in row]
        for row in rows
    )
    # Excel needs the byte order mark (BOM) to detect UTF-8.
    write_bytes(path, text.getvalue().encode("utf-8-sig"))


def parse_csv_rows(text: str, name: str) -> list[CsvRow]:
    """Return the non-empty rows. The delimiter is whichever of tab, semicolon and comma most lines have."""
    sample = [line for line in text.split("\n", 200)[:200] if line.strip()]
    # The comma has the lowest priority in a tie, because with another delimiter it is a decimal separator.
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in sample))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_unescape_formula(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise SortlineError(f"{name}, line {reader.line_num}: {error}. Check its quotation marks.") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def normalize_column_name(column_name: str) -> str:
    """Return a key that ignores case, punctuation and units, so that `X Min (px)` matches `x_min`."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", column_name.casefold())


def read_csv_columns(path: Path, columns: Sequence[str]) -> list[CsvRow]:
    """Read `columns` by header name, skipping title lines, or by position if there is no header."""
    rows = parse_csv_rows(decode_text(path.read_bytes(), str(path)), str(path))
    column_indices: Sequence[int] = range(len(columns))
    for index, (_, cells) in enumerate(rows):
        keys = [normalize_column_name(cell) for cell in cells]
        if all(column in keys for column in columns):
            column_indices, rows = [keys.index(column) for column in columns], rows[index + 1 :]
            break
    return [
        (line, [get_cell(cells, column_index) for column_index in column_indices]) for line, cells in rows
    ]


def get_cell(cells: Sequence[str], index: int) -> str:
    """Return `cells[index]`, or "" if it is missing: spreadsheets may omit trailing empty cells."""
    return cells[index] if index < len(cells) else ""


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_PREFIXES) else cell
