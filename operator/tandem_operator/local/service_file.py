"""Reads an InferenceService from YAML as people save it. Every problem is named with its line."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tandem.config.errors import SetupError
from tandem.config.service import InferenceService
from tandem.config.text_file import read_text, unreadable

KIND = "InferenceService"
Place = tuple[str | int, ...]


class _Loader(yaml.SafeLoader):
    """Refuses a key that comes twice, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"{key.value!r} is given twice, here and on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


# Nothing in a service is a date, so a folder named 2024-01-31 stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_service(path: Path) -> InferenceService:
    """The one InferenceService among a file's documents. Raises SetupError."""
    node, document = _only_service(path, _documents(path, read_text(path)))
    document.pop("status", None)  # what `kubectl get` adds, perhaps from another version
    try:
        return InferenceService.model_validate(_without_nulls(document), by_alias=True, by_name=False)
    except ValidationError as error:
        # A misspelt field is missing too. Saying both would hide the cause.
        meant = {
            (*e["loc"][:-1], _likely(e["loc"])) for e in error.errors() if e["type"] == "extra_forbidden"
        }
        problems = [(_line(node, e["loc"]), _describe(e)) for e in error.errors() if e["loc"] not in meant]
        raise SetupError("\n".join(str(unreadable(path, *problem)) for problem in sorted(problems))) from None


def _documents(path: Path, text: str) -> list[tuple[yaml.Node, Any]]:
    # YAML allows a tab at the end of a line, before a comment and after a colon. PyYAML does not.
    text = re.sub(r"(?m)[ \t]+(?=#|$)|(?<=:)[ \t]+", lambda gap: gap[0].replace("\t", " "), text)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if re.match(r" *[\u00a0\u3000]|[^#'\"]*:\u00a0", line):
            raise unreadable(path, number, "it has a no-break space, as pasted from a page: use plain spaces")
        if re.match(r"[^#'\"]*: +[\u2018\u201c]", line):
            raise unreadable(path, number, "it has curly quotes, as pasted from a page: use straight ones")
    documents = []
    try:
        loader = _Loader(text)
        while loader.check_node() and (node := loader.get_node()):
            try:
                documents.append((node, loader.construct_document(node)))
            except ValueError as error:
                raise yaml.MarkedYAMLError(problem=str(error), problem_mark=node.start_mark) from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem)
        if "'\\t'" in problem:
            problem = "it has a tab, which YAML does not allow here: use spaces"
        elif error.context_mark and error.context_mark.line + 1 != number:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        raise unreadable(path, number, problem) from None
    except yaml.reader.ReaderError as error:
        raise unreadable(
            path, text.count("\n", 0, error.position) + 1, "it has a control character"
        ) from None
    return documents


def _only_service(path: Path, documents: list[tuple[yaml.Node, Any]]) -> tuple[yaml.Node, dict[str, Any]]:
    objects = [(node, content) for node, content in _objects(documents) if isinstance(content, dict)]
    services = [(node, content) for node, content in objects if content.get("kind") == KIND]
    if len(services) > 1:
        lines = " and ".join(str(node.start_mark.line + 1) for node, _ in services)
        raise SetupError(f"{path} holds {len(services)} of kind {KIND}, on lines {lines}: keep one")
    # With its kind misspelt or left out, a service is still checked as one, which names the mistake.
    alike = [
        (node, content)
        for node, content in objects
        if difflib.get_close_matches(str(content.get("kind", KIND)), [KIND], cutoff=0.8)
    ]
    if not services and len(alike) != 1:
        kinds = ", ".join(str(content.get("kind", "no kind")) for _, content in objects)
        raise SetupError(f"{path} holds no {KIND}" + (f", only: {kinds}" if kinds else ""))
    return (services or alike)[0]


def _objects(documents: list[tuple[yaml.Node, Any]]) -> Iterator[tuple[yaml.Node, Any]]:
    """The documents, and the items of a List, as `kubectl get -o yaml` writes it."""
    for node, content in documents:
        items = _entry(node, "items")
        if items and isinstance(items[1], yaml.SequenceNode):
            yield from zip(items[1].value, content["items"], strict=True)
        else:
            yield node, content


def _without_nulls(value: Any) -> Any:
    """To the API server, a field with nothing after its colon is one that was left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _entry(node: yaml.Node, name: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((pair for pair in reversed(pairs) if pair[0].value == str(name)), None)


def _line(node: yaml.Node, place: Place) -> int:
    """The line of a field, or of the nearest field around it that the file has."""
    line = node.start_mark.line
    for name in place:
        if not (entry := _entry(node, name)):
            break
        line, node = entry[0].start_mark.line, entry[1]
    return int(line) + 1


def _describe(error: ErrorDetails) -> str:
    place = error["loc"]
    field = ".".join(map(str, place))
    if error["type"] == "missing":
        return f"{field} is required"
    if error["type"] == "extra_forbidden":
        if likely := _likely(place):
            return f"unknown field {field}: did you mean {likely}?"
        if homes := [known for known in _fields(InferenceService) if known[-1] == place[-1]]:
            nearest = min(homes, key=len)
            return f"unknown field {field}: did you mean {'.'.join(nearest)}?"
        return f"unknown field {field}: the fields here are {', '.join(_siblings(place))}"
    if error["type"] in ("model_type", "dict_type"):
        return f"{field} must hold fields, not {error['input']!r}"
    given = "" if isinstance(error["input"], dict) else f" (it is {error['input']!r})"
    return f"{field}: {error['msg'].removeprefix('Value error, ')}{given}"


def _likely(place: Place) -> str | None:
    names = {name.lower(): name for name in _siblings(place)}
    close = difflib.get_close_matches(str(place[-1]).lower(), names, n=1, cutoff=0.7)
    return names[close[0]] if close else None


def _siblings(place: Place) -> list[str]:
    return [known[-1] for known in _fields(InferenceService) if known[:-1] == place[:-1]]


def _fields(model: type[BaseModel], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The place of every field in a model, as YAML spells it."""
    for name, field in model.model_fields.items():
        place = (*above, field.alias or name)
        yield place
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and place != ("status",):
                yield from _fields(kind, place)
