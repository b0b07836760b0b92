"""docs/reference.md: every field of the CRDs, with its flag where it has one."""

from collections.abc import Iterator

from tandem.config.base import Settings
from tandem.config.engine import EngineSettings
from tandem.config.flags import flag
from tandem.config.router import RouterSettings
from tandem.config.service import API_VERSION, ROLES, InferenceService, WorkerPool
from tandem_operator.generate.schema import Schema, structural_schema
from tandem_operator.kubernetes.command import parser


def reference() -> str:
    service, pool = (structural_schema(model)["properties"] for model in (InferenceService, WorkerPool))
    spec = service["spec"]["properties"]
    own_tables = ("engine", "router", *ROLES)
    operator_flags = [
        [f"`{action.option_strings[-1]}`", ("Required. " if action.required else "") + (action.help or "")]
        for action in parser()._actions
        if action.dest != "help"
    ]
    sections = [
        "# Reference",
        f"Both resources are in `{API_VERSION}`. [Kubernetes](kubernetes.md) shows them in use.",
        "## InferenceService",
        _fields(service["spec"], "spec.", own_tables),
        "### Pools",
        "`spec.prefill`, `spec.decode` and `spec.mixed` each take these fields.",
        _fields(spec["mixed"], "", own_tables),
        "### Engine settings",
        "Fields of `spec.engine` and of a pool's `engine`. "
        "The flags are for `tandem serve` and `tandem worker`.",
        _fields(spec["engine"], "", flags_of=EngineSettings),
        "### Router settings",
        "Fields of `spec.router`. The flags are for `tandem serve` and `tandem router`.",
        _fields(spec["router"], "", flags_of=RouterSettings),
        "### Status",
        _fields(service["status"], "status."),
        "## WorkerPool",
        WorkerPool.__doc__ or "",
        _fields(pool["spec"], "spec."),
        _fields(pool["status"], "status."),
        "## tandem operator",
        _table(["Flag", "Meaning"], operator_flags),
    ]
    return "\n\n".join(sections) + "\n"


def _fields(
    schema: Schema, prefix: str, closed: tuple[str, ...] = (), flags_of: type[Settings] | None = None
) -> str:
    """A table of the fields under `schema`, without the inner fields of those that are `closed`."""
    rows = list(_rows(schema, prefix, closed))
    header = ["Field", "Values", "Meaning"]
    if flags_of:
        flags = {f"`{field.alias}`": f"`{flag(name)}`" for name, field in flags_of.model_fields.items()}
        header.insert(1, "Flag")
        rows = [[field, flags.get(field, ""), *rest] for field, *rest in rows]
    rules = [f"{rule['message']}." for rule in schema.get("x-kubernetes-validations", [])]
    return "\n\n".join([_table(header, rows), *rules])


def _rows(schema: Schema, prefix: str, closed: tuple[str, ...]) -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        required = name in schema.get("required", ()) and not prefix.startswith("status")
        meaning = ("Required. " if required else "") + field.get("description", "")
        yield [f"`{prefix}{name}`", _values(field), meaning]
        if "items" in field:
            yield from _rows(field["items"], f"{prefix}{name}[].", closed)
        elif name not in closed:
            yield from _rows(field, f"{prefix}{name}.", closed)


def _values(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    words = [field.get("type", "any")]
    if "minimum" in field:
        words.append(f"{'>' if field.get('exclusiveMinimum') else '>='} {field['minimum']}")
    if "maximum" in field:
        words.append(f"{'<' if field.get('exclusiveMaximum') else '<='} {field['maximum']}")
    return ", ".join(words)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
