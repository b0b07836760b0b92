"""Traces: when requests arrived and how long they were, in Azure's CSV or Mooncake's JSON Lines.

Either may have been through a spreadsheet. A row is read or refused by its line number, never skipped.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.config.errors import SetupError
from tandem.config.text_file import json_records, read_text, unreadable
from tandem.protocol.trace_cells import BadCell, read_counts, read_seconds

BLOCK_TOKENS = 512

# Column names, compared in lower case and without punctuation.
COLUMNS = {
    "timestamp": "time",
    "contexttokens": "input",
    "inputlength": "input",
    "generatedtokens": "output",
    "outputlength": "output",
    "hashids": "blocks",
}
NEEDED = {"time", "input", "output"}
EXPECTED = "TIMESTAMP, ContextTokens and GeneratedTokens, or timestamp, input_length and output_length"

Row = dict[str, Any]  # by column name, as `_plain` spells it


@dataclass(frozen=True)
class Arrival:
    at: float  # seconds after the first request
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # an id for each BLOCK_TOKENS of the prompt: equal ids mean equal tokens


def read_trace(path: Path) -> list[Arrival]:
    """The requests of a trace, in the order of their arrival. Raises SetupError."""
    text = read_text(path)
    is_json = re.match(r"(?:\s|(?:#|//).*\n)*[\[\s]*\{", text)
    rows = list(_json_rows(path, text) if is_json else _csv_rows(path, text))
    if not rows:
        raise SetupError(f"{path} holds no requests")
    cells = [{COLUMNS[name]: value for name, value in row.items()} for _, row in rows]

    def column(name: str) -> list[str]:
        return [str(row.get(name, "")).strip().removeprefix("'") for row in cells]

    try:
        times = read_seconds(column("time"), milliseconds="inputlength" in rows[0][1])
        inputs, outputs = read_counts(column("input")), read_counts(column("output"))
        blocks = [_blocks(row, cell) for row, cell in enumerate(column("blocks"))]
    except BadCell as error:
        raise unreadable(path, rows[error.row][0], str(error)) from None
    start = min(times)
    arrivals = map(Arrival, (round(time - start, 6) for time in times), inputs, outputs, blocks)
    return sorted(arrivals, key=lambda arrival: arrival.at)


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _complete(names: list[str]) -> bool:
    return {COLUMNS.get(name) for name in names} >= NEEDED


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    for line, record in json_records(path, text):
        fields = record.items() if isinstance(record, dict) else ()
        row = {_plain(key): value for key, value in fields if _plain(key) in COLUMNS and value is not None}
        if not _complete(list(row)):
            raise unreadable(path, line, "a request needs a timestamp, an input_length and an output_length")
        yield line, row


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    if not text.strip():
        return
    header_line, delimiter, names = _header(path, text)
    known = [COLUMNS[name] for name in names if name in COLUMNS]
    if len(set(known)) < len(known):
        raise unreadable(path, header_line, "two columns hold the same thing: remove one")
    body = "".join(text.split("\n", header_line)[header_line:])
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            filled = "".join(cells).strip()
            # A header comes again where two files were joined.
            if filled and not filled.startswith("#") and _plain(filled) != "".join(names):
                if "".join(cells[len(names) :]).strip():
                    raise unreadable(path, line, f"{len(cells)} cells, but the header has {len(names)}")
                cells += [""] * len(names)
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name in COLUMNS}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise unreadable(path, line, f"not valid CSV ({error})") from None


def _header(path: Path, text: str) -> tuple[int, str, list[str]]:
    """The header's line, which may follow a title, with its delimiter and its names."""
    for line, content in enumerate(text.split("\n", 50)[:50], 1):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in next(csv.reader([content[:10_000]], delimiter=delimiter), [])]
            if _complete(names):
                return line, delimiter, names
    raise unreadable(path, 1, f"found no header with the columns {EXPECTED}")


def _blocks(row: int, cell: str) -> tuple[int, ...]:
    try:
        return tuple(int(word.removesuffix(".0")) for word in re.findall(r"[^\s,;'\[\]]+", cell))
    except ValueError:
        raise BadCell(row, f"hash_ids must be a list of whole numbers, not {cell[:40]!r}") from None
