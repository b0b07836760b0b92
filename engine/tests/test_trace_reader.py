import json
import re

import pytest

from tandem.config.errors import SetupError
from tandem.protocol.trace import Arrival, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TIMES = ["2024-01-31 23:59:58.5000000", "2024-01-31 23:59:59.7500000", "2024-02-01 00:00:02.0000000"]
ARRIVALS = [Arrival(0, 300, 40), Arrival(1.25, 1000, 7), Arrival(3.5, 12345, 1)]
BLOCKS = [Arrival(0, 600, 5, (0, 1)), Arrival(1.5, 20, 9, (2,))]
LINES = [
    {"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 2500, "input_length": 20, "output_length": 9, "hash_ids": [2]},
]
JSONL = "".join(json.dumps(line) + "\n" for line in LINES)


def table(times=TIMES, inputs=("300", "1000", "12345"), delimiter=","):
    rows = [HEADER.strip().split(","), *zip(times, inputs, ("40", "7", "1"), strict=True)]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


SAVED = {
    "published": table(),
    "excel utf-8": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "excel unicode text": table(delimiter="\t").encode("utf-16"),
    "title and empty rows": "sep=,\nChat trace,,\n,,\n" + table() + ",,\n\n",
    "out of order": HEADER + "".join(reversed(table().splitlines(keepends=True)[1:])),
    "an index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(table().splitlines())),
    "minutes only": table(["59:58.50", "59:59.75", "00:02.00"]),
    "american": table(
        ["1/31/24 11:59:58.5 PM", "1/31/24 11:59:59.75 PM", "2/1/24 12:00:02 AM"],
        ["300", '"1,000"', '"12,345"'],
    ),
    "german": table(
        ["31.01.2024 23:59:58,5", "31.01.2024 23:59:59,75", "01.02.2024 00:00:02"],
        ["300", "1.000", "12.345"],
        ";",
    ),
    "named months": table(["31-Jan-2024 23:59:58.5", "31-Jan-2024 23:59:59.75", "1-Feb-2024 00:00:02"]),
    "time zones": table(["2024-02-01T00:59:58.5+01:00", "2024-01-31T23:59:59.75Z", TIMES[2]]),
    "day numbers": table([repr(45322 + (86398.5 + arrival.at) / 86400) for arrival in ARRIVALS]),
    "seconds": table(["0.000", "1.250", "3.500"], ["300.000", "1000.000", "12345.000"]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_trace_is_read_however_it_was_saved(read, form):
    trace = read(SAVED[form])
    assert [Arrival(round(a.at, 4), a.input_tokens, a.output_tokens) for a in trace] == ARRIVALS


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
        json.dumps(LINES, indent=2),
        JSONL.replace("600", "600.0").replace("[2]", '["2"]'),
        'timestamp;input_length;output_length;hash_ids\n1.000;600;5;"[0, 1]"\n2.500;20;9;[2]\n',
    ],
)
def test_a_mooncake_trace_counts_milliseconds_and_keeps_its_blocks(read, content):
    assert read(content) == BLOCKS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        ("TIMESTAMP,ContextTokens\n1,2\n", "line 1: found no header"),
        ("Title\n\n" + table(inputs=["300", "n/a", "1"]), "line 5: 'n/a' is not a count of tokens"),
        (table(inputs=["300", "-4", "1"]), "line 3: '-4' is not a count of tokens"),
        (table(inputs=["300", "2.5", "1"]), "line 3: '2.5' is not a whole number"),
        (table(inputs=["300", "1,000", "1"]), "line 3: 4 cells, but the header has 3"),
        (table(inputs=["300", '"7', "1"]), "line 3: not valid CSV"),
        (table() + "Total,13645,48\n", "line 5: 'Total' is not a date with a time"),
        (
            table(["1/2/2024 9:00", "1/2/2024 9:01", "1/3/2024 9:00"]),
            "line 4: '1/3/2024 9:00' may have the day",
        ),
        (table(["2024-01-31"] * 3), "line 2: '2024-01-31' is not a date with a time"),
        (JSONL + '\n{"timestamp": 3, "input\n' + JSONL, "line 4: not valid JSON"),
        (JSONL + '{"timestamp": 3}\n', "line 3: a request needs"),
        (JSONL.replace("2500", "NaN"), "line 2: 'nan' is not a time"),
        (JSONL.replace("[2]", '["x"]'), "line 2: hash_ids must be"),
        (json.dumps(LINES)[:-1], "ends before its closing ]"),
    ],
)
def test_an_unreadable_line_is_named(read, content, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read(content)
