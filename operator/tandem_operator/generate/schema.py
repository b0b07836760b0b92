"""From a pydantic model to the structural schema that a CRD needs: no references, no unions, no nulls.

What a CRD cannot express is an error here, never dropped: the API server would then check less than we do.
"""

import json
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

_KEPT = {
    *("type", "format", "description", "enum", "pattern", "required", "multipleOf", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_RULES = "x-kubernetes-validations"


def structural_schema(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    return _convert(schema, schema.pop("$defs", {}), model.__name__)


def _convert(schema: Schema, definitions: Schema, path: str) -> Schema:
    schema = _flatten(schema, definitions, path)
    result: Schema = {}
    for key, value in schema.items():
        if key in _KEPT or key.startswith("x-kubernetes-"):
            result[key] = value
        elif key == "const":
            result["enum"] = [value]
        elif key in ("exclusiveMinimum", "exclusiveMaximum"):  # OpenAPI 3.0 has a bound and a switch
            result |= {key.removeprefix("exclusive").lower(): value, key: True}
        elif key == "properties":
            result[key] = {
                name: _convert(each, definitions, f"{path}.{name}") for name, each in value.items()
            }
        elif key == "additionalProperties" and value is True:
            result["x-kubernetes-preserve-unknown-fields"] = True
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            result[key] = _convert(value, definitions, f"{path}[]")
        elif key not in ("title", "default", "additionalProperties"):
            raise ValueError(f"{path}: a CRD cannot express {key!r}")
    # Defaults are told, not set. The API server would store them, and a pool's stored default would then
    # override what `spec.engine` says.
    if isinstance(default := schema.get("default"), str | int | float):
        text = default if isinstance(default, str) else json.dumps(default)
        result["description"] = f"{result.get('description', '')} Default: `{text}`.".strip()
    return result


def _flatten(schema: Schema, definitions: Schema, path: str) -> Schema:
    """Inline `$ref`, and reduce `X | None` to X: in Kubernetes, a null is a field left out."""
    outer = dict(schema)
    if "$ref" in outer:
        inner = definitions[outer.pop("$ref").rpartition("/")[2]]
    elif "anyOf" in outer:
        inner, *others = (choice for choice in outer.pop("anyOf") if choice.get("type") != "null")
        if others:
            raise ValueError(f"{path}: a CRD cannot express a field with several types")
    else:
        return outer
    inner = _flatten(inner, definitions, path)
    rules = inner.get(_RULES, []) + outer.get(_RULES, [])
    return inner | outer | ({_RULES: rules} if rules else {})
