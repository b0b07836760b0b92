"""What every body shares: strict types, and the rule for fields that it does not declare."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tandem.api.errors import ApiError, unsupported
from tandem.api.guards.body import decode

MAX_STREAMS = 2048  # of one request: its prompts times `n`, or its inputs
MOST_PROBLEMS = 64  # of a body, among which the one to report is chosen

# Text, token ids, or a batch of either. Ids are checked as they are packed: pydantic would copy each one.
Prompts = SkipValidation[str | list[str] | list[int] | list[list[int]]]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    # Fields that cannot change the answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Fields that are not supported, each with the values at which it changes nothing.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}
    # Other servers' names for declared fields.
    SPELLINGS: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept: dict[str, Any] = {}
        declared = cls.__pydantic_fields__
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name in declared or name == "schema":  # which pydantic keeps for itself, so it is an alias
                # JSON has one kind of number, so 16.0 is an integer.
                kept[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif ours := cls.SPELLINGS.get(name):
                if given.get(ours) not in (None, value) or kept.setdefault(ours, value) != value:
                    raise ApiError(f"`{name}` and `{ours}` are one field: give only one", name)
            elif not any(_same(value, neutral) for neutral in cls.NEUTRAL.get(name, ())):
                way_out = "name the adapter in `model`" if name == "lora_path" else "leave it out"
                raise unsupported(f"`{name:.100}` is not supported: {way_out}", name[:100])
        return kept


def _same(value: Any, neutral: Any) -> bool:
    # `logprobs: 0` asks for something that `logprobs: false` does not.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


class Addressed(Body):
    """A whole request."""

    model: str | None = None


class Queued(Addressed):
    """A request that goes to a worker."""

    priority: int = Field(0, ge=-100, le=100)
    cache_salt: str = Field("", max_length=256)


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    return validate(kind, decode(body))


def validate(kind: type[B], given: Any, within: str = "") -> B:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_input=False)[:MOST_PROBLEMS]
        found = [(_path(p, given), p["msg"]) for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
        # Each branch of a union objects. The intended one got furthest, and a wrong `type` explains the rest.
        path, message = max(found, key=lambda one: (len(one[0]), one[0][-1:] == ["type"]))
        param = ".".join(map(str, [within, *path] if within else path))[:200]
        raise ApiError(f"`{param}`: {message}", param) from None


def _path(problem: ErrorDetails, given: Any) -> list[str | int]:
    """Where it is in the body, without pydantic's labels for the branches of unions."""
    path: list[str | int] = []
    for left, part in zip(range(len(problem["loc"]), 0, -1), problem["loc"], strict=True):
        if part in given if isinstance(given, dict) else isinstance(given, list) and isinstance(part, int):
            path, given = [*path, part], given[part]
        elif not path or given is None or (left == 1 and problem["type"] == "missing"):
            path, given = [*path, part], None  # it is absent, or was given under another name
    return path


def batch(prompts: Any, param: str) -> list[str | list[Any]]:
    """Each prompt of a `Prompts` field: text, or a list that should hold token ids."""
    many = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    prompts = prompts if many else [prompts]
    if len(prompts) > MAX_STREAMS:
        raise ApiError(f"`{param}` is over the limit of {MAX_STREAMS} in one request", param)
    for prompt in prompts:
        if not isinstance(prompt, str | list):
            raise ApiError(f"`{param}` must be text or a list of token ids, or a list of those", param)
        if not prompt:
            raise ApiError(f"`{param}` is empty", param)
    return prompts
