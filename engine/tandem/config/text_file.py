"""Text files that people write, in the encodings that editors, shells and spreadsheets save them in."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.config.errors import SetupError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
BETWEEN_RECORDS = re.compile(r"(?:[\s,]|(?:#|//).*)*")


def read_text(path: Path) -> str:
    """The text of a file, with no byte order marks and with every line ended by `\\n` alone."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, errors="replace") + "\0"
    # Files joined with `cat` have a mark at the start of each, and DOS tools end a file with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r\r?\n|\r", "\n", text)).removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise unreadable(path, line, "this is not UTF-8 text: save the file as plain text in UTF-8")
    return text


def unreadable(path: Path, line: int, problem: str) -> SetupError:
    return SetupError(f"{path}, line {line}: {problem}")


def json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each record of JSON Lines, or of one JSON array, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    array = re.match(r'\s*\[(?=\s*[{"\]])', text)
    at = array.end() if array else 0
    line, counted = 1, 0
    while gap := BETWEEN_RECORDS.match(text, at):
        at = gap.end()
        line, counted = line + text.count("\n", counted, at), at
        if at == len(text) and array:
            raise unreadable(path, line, "the file ends before its closing ]")
        if at == len(text) or (array and text[at] == "]" and not text[at + 1 :].strip()):
            return
        try:
            record, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            where = where if error.pos < len(text) else "the file's end"
            raise unreadable(
                path, line, f"not valid JSON ({error.msg.removesuffix(' at')} at {where})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise unreadable(path, line, str(error)) from None
        yield line, record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return fields


def _encoding(data: bytes) -> str:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
