"""The sampling defaults that a model brings in its generation_config.json."""

from pathlib import Path
from typing import Any

from tandem.api.errors import ApiError
from tandem.api.schema.base import validate
from tandem.api.schema.generation import Generation
from tandem.config.errors import SetupError
from tandem.weights.source import read_json

FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """By the names of a request's fields."""
    path = folder / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    given = {ours: config.get(theirs) for theirs, ours in (FIELDS | {"max_new_tokens": "max_tokens"}).items()}
    try:
        return validate(Generation, given).model_dump(exclude_unset=True)
    except ApiError as error:
        raise SetupError(f"{path}: {error}; mend it, or set --sampling-defaults openai") from None
