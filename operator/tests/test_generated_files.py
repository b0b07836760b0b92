"""The CRDs, the plain manifest and the reference follow from the settings models and the chart."""

from pathlib import Path
from typing import Literal

import pytest
import yaml
from pydantic import Field

from tandem.config.base import Settings
from tandem.config.service import InferenceService
from tandem_operator.generate import generated_files
from tandem_operator.generate.schema import structural_schema

ROOT = Path(__file__).resolve().parents[2]


def test_no_generated_file_is_stale():
    files = generated_files(ROOT)
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    assert not stale, "run `make generate`"
    assert {*ROOT.glob("crds/*"), *ROOT.glob("charts/tandem/crds/*")} <= files.keys()


def test_a_crd_fits_the_annotation_that_kubectl_apply_keeps():
    assert max(path.stat().st_size for path in ROOT.glob("crds/*")) < 256 * 1024


@pytest.mark.parametrize("example", sorted(ROOT.glob("manifests/examples/*")), ids=lambda path: path.name)
def test_an_example_is_a_valid_service(example):
    document = yaml.safe_load(example.read_text())
    assert InferenceService.model_validate(document).spec.model == document["spec"]["model"]


def test_the_schema_covers_kinds_of_field_that_settings_may_gain():
    class Adapter(Settings):
        path: str

    class Future(Settings):
        adapters: list[Adapter] = Field([], max_length=4)
        ranks: dict[str, int] = Field({})
        ratio: float | None = Field(None, gt=0, lt=1)
        method: Literal["ngram"] | None = None
        pinned_memory: bool = Field(True, description="Pin it.")

    adapter = {"type": "object", "required": ["path"], "properties": {"path": {"type": "string"}}}
    bounds = {"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": True}
    assert structural_schema(Future)["properties"] == {
        "adapters": {"type": "array", "maxItems": 4, "items": adapter},
        "ranks": {"type": "object", "additionalProperties": {"type": "integer"}},
        "ratio": {"type": "number", **bounds},
        "method": {"type": "string", "enum": ["ngram"]},
        "pinnedMemory": {"type": "boolean", "description": "Pin it. Default: `true`."},
    }


def test_a_field_that_a_crd_cannot_express_is_named():
    class Future(Settings):
        size: int | Literal["auto"] = "auto"

    with pytest.raises(ValueError, match=r"Future\.size"):
        structural_schema(Future)
