"""Reading a table of paths and labels, as spreadsheets and data set tools write it."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import SelfJigError
from .csv_output import unescape_cell
from .directories import IMAGE_SUFFIXES
from .paths import PathResolver, split_words

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS, _MAX_SAMPLE_ROWS = 50, 20
# Column names without case and punctuation. The first label name takes precedence over the others.
_PATH_NAMES = re.compile(r"(?:image|img|file|photo)?(?:path|file|filename|filepath|name|id|idcode)?")
_LABEL_NAMES = re.compile(r"(?:labels?|class|classes|category|target|choice|species|breed|diagnosis)(?:name|id)?")
_BOOLEANS = dict.fromkeys(["1", "1.0", "true"], True) | dict.fromkeys(["0", "0.0", "false", ""], False)
_NESTED_VALUE = re.compile(r"""\[(?:['"{].*|.*,.*)?\]|\{".*\}""")
# (line number, cells)
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class TableColumns:
    """The names of the columns to read. None infers one."""

    path: str | None = None
    label: str | None = None


INFERRED_COLUMNS = TableColumns()


def read_text(path: Path) -> str:
    """A user's text file, which must be UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SelfJigError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error


def read_table(table: Path, columns: TableColumns) -> Iterator[tuple[str, str]]:
    """(path, label) for each row. The label of a pool image is empty."""
    resolver = PathResolver(table)
    header, rows = _read_cells(table, columns, resolver)
    columns = INFERRED_COLUMNS if _has_standard_header(header) else columns  # a file of `suggest` or the report
    path_index = _select_path_column(table, header, rows, columns.path, resolver)
    resolver.select_directory([cells[path_index] for _, cells in rows[:_MAX_SAMPLE_ROWS]])
    for (line, cells), label in zip(rows, _read_labels(table, header, rows, columns.label, path_index), strict=True):
        name = cells[path_index]
        if "\n" in name + label:
            raise SelfJigError(f"{table}, line {line}: a cell spans lines. Is a quote left open?")
        if label and not name:
            raise SelfJigError(f"{table}, line {line}: the label {label!r} has no path.")
        if (path := resolver.resolve_path(name)) is None and label:
            raise SelfJigError(
                f"{table}, line {line}: there is no file {name}. Paths are relative to the table. "
                f"{_describe_columns(header, '--path-column')}"
            )
        if name:
            yield path or os.path.join(table.parent, name), label


def read_columns(table: Path, *names: str, is_exhaustive: bool = False) -> list[_Row]:
    """The cells of the named columns in each row. The first two are required; a missing later one is empty.

    With `is_exhaustive`, any other column that holds a value is an error.
    """
    problem = f"{table} needs a header row with the columns {names[0]!r} and {names[1]!r}."
    header, rows = _read_cells(table, TableColumns(*names[:2]), None, problem)
    indices = [_find_column(table, header, name) for name in names]
    if None in indices[:2]:
        raise SelfJigError(problem)
    for index in set(range(len(header) * is_exhaustive)).difference(indices):
        if any(cells[index] for _, cells in rows):
            raise SelfJigError(
                f"{table} has the column {header[index]!r}, which saving would drop. "
                "Pass it as --labeled, with another --output."
            )
    return [(line, ["" if index is None else cells[index] for index in indices]) for line, cells in rows]


def is_unfilled_template(table: Path) -> bool:
    """Whether `table` is a table of `suggest` or `label` with nothing but paths."""
    header, rows = _read_cells(table, INFERRED_COLUMNS, PathResolver(table))
    return _has_standard_header(header) and not any(any(cells[1:]) for _, cells in rows)


def _has_standard_header(header: list[str]) -> bool:
    return list(map(_normalize_column, header)) in (["path", "label"], ["path", "label", "checklabel", "junk"])


def _normalize_column(name: str) -> str:
    return "".join(split_words(name))


def _describe_columns(header: list[str], option: str) -> str:
    return f"Its columns are {', '.join(map(repr, header[:30]))}; {option} selects one."


def _read_cells(
    table: Path, columns: TableColumns, resolver: PathResolver | None, problem: str = ""
) -> tuple[list[str], list[_Row]]:
    """The header, and the rows below it that are not empty. `problem` is the error for a missing header."""
    text = read_text(table)
    if "\0" in text:
        raise SelfJigError(f"{table} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.")
    if table.suffix.lower() in (".jsonl", ".json"):
        return _parse_json_records(table, text)
    if (header_row := _find_header(text, columns, resolver)) is None:
        raise SelfJigError(problem or f"{table} needs a header row with columns such as 'path' and 'label'.")
    separator, title_row_count, header = header_row
    reader, rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), []
    try:
        for row in itertools.islice(reader, title_row_count + 1, None):
            cells = [unescape_cell(cell.strip()) for cell in row] + [""] * (len(header) - len(row))
            if any(cells[len(header) :]):
                raise SelfJigError(
                    f"{table}, line {reader.line_num}: more cells than the header has. "
                    f"Put quotes around a name that holds {separator!r}."
                )
            if any(cells) and "".join(cells).casefold() != "".join(header).casefold():
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise SelfJigError(f"{table}, line {reader.line_num}: {error}") from error
    return header, rows


def _parse_json_records(table: Path, text: str) -> tuple[list[str], list[_Row]]:
    """JSON Lines, or one JSON array of objects. A list of one value counts as that value."""
    try:
        is_array = text.lstrip().startswith("[")
        records = json.loads(text) if is_array else [json.loads(line.strip() or "{}") for line in text.split("\n")]
        header = list(dict.fromkeys(key for record in records for key in record.keys()))  # noqa: SIM118
    except (ValueError, AttributeError) as error:
        raise SelfJigError(f"{table} must hold one JSON object for each image: {error}") from error

    def format_value(value: object) -> str:
        value = (value[0] if value else None) if isinstance(value, list) and len(value) < 2 else value
        return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)

    rows = [
        (line, [format_value(record.get(key)) for key in header]) for line, record in enumerate(records, 1) if record
    ]
    return header, rows


def _find_header(text: str, columns: TableColumns, resolver: PathResolver | None) -> tuple[str, int, list[str]] | None:
    """(separator, row index, cells) of the first row that names both columns, or else that precedes an image's row."""
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in itertools.islice(reader, _MAX_TITLE_ROWS)]
        candidates += [(separator, index, row) for index, row in enumerate(rows) if len(row) > 1 and any(row)]

    def has_column(row: list[str], name: str | None, pattern: re.Pattern[str]) -> bool:
        names = list(filter(None, map(_normalize_column, row)))
        return _normalize_column(name) in names if name else any(map(pattern.fullmatch, names))

    for candidate in candidates:
        if has_column(candidate[2], columns.path, _PATH_NAMES) and has_column(
            candidate[2], columns.label, _LABEL_NAMES
        ):
            return candidate
    for previous, (separator, _, row) in zip([None, *candidates], candidates, strict=False):
        if resolver and any(map(resolver.find_directories, row)):
            if previous and previous[0] == separator:
                return previous
            break
    return next((candidate for candidate in candidates if has_column(candidate[2], columns.path, _PATH_NAMES)), None)


def _find_column(table: Path, header: list[str], name: str) -> int | None:
    indices = [index for index, column in enumerate(header) if _normalize_column(column) == _normalize_column(name)]
    if len(indices) > 1:
        raise SelfJigError(f"{table} has two columns named {name!r}. Remove or rename one.")
    return indices[0] if indices else None


def _select_path_column(
    table: Path, header: list[str], rows: list[_Row], name: str | None, resolver: PathResolver
) -> int:
    for candidate in [name] if name else ["path", "filename"]:
        if (index := _find_column(table, header, candidate)) is not None:
            return index
    sample = [cells for _, cells in rows[:_MAX_SAMPLE_ROWS]]
    counts = [
        len({cells[index] for cells in sample if resolver.find_directories(cells[index])})
        for index in range(len(header))
    ]
    named = [
        index for index, column in enumerate(header) if column and _PATH_NAMES.fullmatch(_normalize_column(column))
    ]
    # Numeric ids can match unrelated file names, so a column of file names takes precedence even if none exists.
    indices = [index for index in named if any(cells[index].lower().endswith(IMAGE_SUFFIXES) for cells in sample)]
    if len(indices) != 1:
        indices = [index for index, count in enumerate(counts) if count == max(counts) > 0]
        indices = [index for index in indices if index in named] or indices or named
    if name or len(indices) != 1:
        problem = f"has no column {name!r}" if name else "has no single column of image paths"
        raise SelfJigError(f"{table} {problem}. {_describe_columns(header, '--path-column')}")
    return indices[0]


def _read_labels(table: Path, header: list[str], rows: list[_Row], name: str | None, path_index: int) -> list[str]:
    others = [index for index, column in enumerate(header) if index != path_index and column]
    index = _find_column(table, header, name or "label")
    if index is None and not name:
        named = [other for other in others if _LABEL_NAMES.fullmatch(_normalize_column(header[other]))]
        is_binary = all(cells[other].casefold() in _BOOLEANS for _, cells in rows for other in others)
        if len(others) > 1 and is_binary and not named:
            return [_decode_one_hot(table, header, row, others) for row in rows]
        index = named[0] if len(named) == 1 else None
    if index is None:
        problem = f"has no column {name!r}" if name else "has no single column of labels, and is not purely one-hot"
        raise SelfJigError(f"{table} {problem}. {_describe_columns(header, '--label-column')}")
    if nested := next((line for line, cells in rows if _NESTED_VALUE.fullmatch(cells[index])), None):
        raise SelfJigError(f"{table}, line {nested}: {header[index]!r} holds a list. Each image takes one label.")
    return [cells[index] for _, cells in rows]


def _decode_one_hot(table: Path, header: list[str], row: _Row, indices: list[int]) -> str:
    labels = [header[index] for index in indices if _BOOLEANS[row[1][index].casefold()]]
    if len(labels) > 1:
        raise SelfJigError(f"{table}, line {row[0]}: the image has the labels {labels}. Each image takes one label.")
    # Roboflow has a column of this name for images without a label.
    return labels[0] if labels and labels[0].casefold() != "unlabeled" else ""
