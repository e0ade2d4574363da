"""Writing CSV so that a spreadsheet shows users' text as text, and reading that text back unchanged."""

import csv
import re
from collections.abc import Callable, Iterable
from typing import TextIO

# A spreadsheet evaluates a cell that starts like this. Leading apostrophes match too, so that unescaping is exact.
FORMULA_PATTERN = r"^'*[=+\-@\t\r]"


def escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_PATTERN, cell) else cell


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and re.match(FORMULA_PATTERN, cell) else cell


def create_row_writer(file: TextIO, header: Iterable[str]) -> Callable[[Iterable[object]], object]:
    """Writes `header`, and returns the function that writes each further row."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    return lambda row: writer.writerow(map(escape_cell, row))
