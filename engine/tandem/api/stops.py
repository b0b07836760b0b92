"""Stop strings.

The text ends before the stop string that is completed first, however it arrives in pieces. No part of that
string is let through, and text that only looked like the start of one is never lost.
"""

from bisect import bisect_left


class Stops:
    def __init__(self, strings: list[str], keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string instead."""
        self._keep = keep
        self._strings = sorted(strings)
        self._held = ""
        self.found = False
        self.match = ""

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self._held + piece
        matches = [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self.match, self._held = True, text[start:end], ""
            return text[: end if self._keep else start]
        safe = next((at for at in range(len(text)) if self._starts_one(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _starts_one(self, tail: str) -> bool:
        at = bisect_left(self._strings, tail)
        return at < len(self._strings) and self._strings[at].startswith(tail)
