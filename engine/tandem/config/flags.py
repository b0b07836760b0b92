"""Command-line flags, generated from a settings model and read back into one."""

import argparse
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from tandem.config.base import Settings
from tandem.config.errors import SetupError

S = TypeVar("S", bound=Settings)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, model: type[Settings], title: str) -> None:
    """Add a flag for each field. One that is not given is absent from the parsed arguments."""
    group = parser.add_argument_group(title)
    for name, field in model.model_fields.items():
        text = field.description or ""
        if not field.is_required() and field.default is not None:
            text += f" Default: {field.default}."
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        takes: dict[str, Any] = {"action": "store_true"} if field.default is False else {"choices": choices}
        group.add_argument(flag(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **takes)


def from_flags(model: type[S], args: argparse.Namespace, base: S | None = None) -> S:
    """Return `base`, or the defaults, with the given flags laid over it."""
    given = {name: getattr(args, name) for name in model.model_fields if hasattr(args, name)}
    try:
        return model.model_validate((base.model_dump(exclude_unset=True) if base else {}) | given)
    except ValidationError as error:
        problems = (" ".join([*(flag(str(at)) for at in e["loc"][:1]), e["msg"]]) for e in error.errors())
        raise SetupError("; ".join(problems)) from None


def to_flags(settings: Settings) -> list[str]:
    """The flags that give `settings` again. Each is one word, so a value is never taken for a flag."""
    values = settings.model_dump(exclude_defaults=True, exclude_none=True)
    return [flag(name) if value is True else f"{flag(name)}={value}" for name, value in values.items()]
