"""Writes grammars in llguidance's Lark. A client's text goes in only as a JSON literal or a grammar apart."""

import json
import re
from collections.abc import Mapping
from typing import Any

# One run of white space may be this long. Without a bound, a model can write it until `max_tokens`.
WHITE_SPACE = r"[ \t]{1,4}|\n{1,2}[ \t]{0,32}"
ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method returns an expression. `finish` makes the grammar whose start is one of them."""

    def __init__(self, added_tokens: Mapping[str, int], end_tokens: frozenset[int]) -> None:
        self._added, self._end_tokens = added_tokens, end_tokens
        self._rules: list[str] = []
        self._apart: list[dict[str, Any]] = []

    def rule(self, expression: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marked(self, text: str) -> str:
        """As `text`, but a marker that is one token is written as that token, as the model learnt it."""
        markers = sorted(self.markers_in(text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return " ".join(f"<[{self._added[p]}]>" if p in markers else self.text(p) for p in parts if p)

    def markers_in(self, text: str) -> list[str]:
        return [found for found in re.findall(r"(?=(<[^<>]+>|\[[^][]+\]))", text) if found in self._added]

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        if marker in self._added:
            return f"{self.rule(ANY_TEXT)} <[{self._added[marker]}]>"
        return self.rule(f"{ANY_TEXT} {self.text(marker)}", "[lazy]")

    def anything_through(self, marker: str) -> str:
        """As `through`, with special tokens allowed on the way."""
        if marker not in self._added:
            return self.through(marker)
        others = ",".join(map(str, sorted({self._added[marker], *self._end_tokens})))
        return f"<[^{others}]>* <[{self._added[marker]}]>"

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        """`lenient` passes over keywords that cannot be enforced, where they would be refused."""
        options = {"whitespace_pattern": WHITE_SPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self._grammar(json_schema=schema | {"x-guidance": options})

    def lark(self, grammar: str) -> str:
        return self._grammar(lark_grammar=grammar)

    def _grammar(self, **definition: Any) -> str:
        name = f"part{len(self._apart)}"
        self._apart.append({"name": name, **definition})
        return f"@{name}"

    def finish(self, start: str) -> str:
        lines = [f"start: {start}", *self._rules]
        # llguidance would turn fixed text that spells an added token into that token, and then refuse it.
        if self.markers_in(json.dumps(self._apart, ensure_ascii=False).replace("\\", "")):
            lines.insert(0, '%llguidance {"no_forcing": true}')
        top = {"name": "top", "lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [top, *self._apart]}, ensure_ascii=False)
