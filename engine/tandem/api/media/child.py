"""The program of one of `pool`'s processes. Its standard input is a socket to the router."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from tandem.api.media.pool import Job, Processed, receive, send
from tandem.api.media.processors import load_processor
from tandem.router.command import hide_torch


def main(folder: Path) -> None:
    hide_torch()
    link, processor, problem = socket.socket(fileno=0).makefile("rwb"), None, ""
    try:
        processor = load_processor(folder)
    except Exception as error:  # transformers has no one type for it. The model still serves text.
        problem = f"this model's image processor cannot be loaded: {' '.join(str(error).split()):.300}"
        print(problem, file=sys.stderr)
    with suppress(ConnectionError):
        send(link, b"")
        while True:
            job, data = msgpack.decode(receive(link), type=Job), receive(link)
            answer: Processed | str
            try:
                answer = processor.process(job, data) if processor else problem
            except ValueError as error:  # ours, and a processor's for a size that it cannot take
                answer = str(error)[:500]
            send(link, msgpack.encode(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
