"""What `tandem serve` prints: a live list of processes on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tandem_operator.local.example import curl_request

if TYPE_CHECKING:
    from rich.live import Live


class Display:
    """Progress and children's logs go to standard error. A stream that has gone away stops nothing."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown: dict[str, str] = {}
        self._animate = sys.stderr.isatty()
        self._live: Live | None = None

    def say(self, name: str, text: str) -> None:
        with contextlib.suppress(OSError):
            print(f"[{name}] {text}", file=sys.stderr, flush=True)

    def progress(self, doing: Mapping[str, str]) -> None:
        """Show what each process is doing."""
        if self._animate:
            with contextlib.suppress(OSError):
                self._draw(doing)
        else:
            for name, text in doing.items():
                if self._shown.get(name) != text:
                    self.say(name, text)
        self._shown = dict(doing)

    def ready(self, url: str, model: str, chat: bool, keyed: bool = False) -> None:
        self.close()
        with contextlib.suppress(OSError):
            print(
                f"\nServing {model} at {url}/v1 (ready in {time.monotonic() - self._start:.1f} s). Try:\n\n"
                f"{curl_request(url, model, chat, keyed)}\n\nCtrl-C stops it.",
                flush=True,
            )

    def close(self) -> None:
        """End the animation. Later changes are plain lines."""
        self._animate = False
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def _draw(self, doing: Mapping[str, str]) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.table import Table
        from rich.text import Text

        if not self._live:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
        seconds = time.monotonic() - self._start
        spinner = Spinner("line")
        spinner.start_time = 0
        table = Table.grid(padding=(0, 1))
        for name, text in doing.items():
            mark = Text("*", "green") if text == "ready" else spinner.render(seconds)
            table.add_row(mark, Text(name, "bold"), Text(text))
        table.add_row("", Text(f"{seconds:.0f} s", "dim"))
        self._live.update(table, refresh=True)
