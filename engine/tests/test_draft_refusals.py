"""Draft models and settings that cannot work are refused with the cause."""

import json
import pickle
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from draft_models import method
from option_runs import Runners
from tandem.config.errors import SetupError
from tandem.config.service import ServiceSpec
from tandem.runner import memory
from tiny_models import SHAPES, save_model, tiny_model


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_but_tensors_is_unpickled(tmp_path):
    model, settings, _ = method("eagle")
    folder = shutil.copytree(settings["draft_model"], tmp_path / "head")
    file, whole = folder / "pytorch_model.bin", (folder / "pytorch_model.bin").read_bytes()
    hostile = pickle.dumps({"fc.weight": Hostile(tmp_path / "opened")}, 2)
    for content, cause in ((hostile, "does not unpickle"), (whole[:-99], "copy or fetch it again")):
        file.write_bytes(content)
        with pytest.raises(SetupError, match=cause):
            Runners(model, "cpu", speculate="eagle", draft_model=str(folder))
    assert not (tmp_path / "opened").exists()


def test_a_draft_model_that_does_not_fit_is_refused_with_the_cause(tmp_path):
    def refused(cause, model=tiny_model(), **settings):  # noqa: B008
        with pytest.raises(SetupError, match=cause):
            Runners(model, "cpu", **settings)()

    other = shutil.copytree(tiny_model(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 0, "!": tokenizer["model"]["vocab"]["a"]}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    refused("another vocabulary", speculate="draft", draft_model=str(other))
    refused("an EAGLE head has one", speculate="eagle", draft_model=str(other))
    refused("a width of 64, and the model has 512 and 96", tiny_model("qwen2"), **method("eagle3").settings)
    refused("reads the layers", **method("eagle3").settings)
    refused("num_nextn_predict_layers", speculate="mtp")
    refused("needs `engine.draftModel`", speculate="eagle")
    refused("to be draft or eagle", draft_model=str(other))
    refused("no room for drafts", speculate="ngram", step_tokens=4)
    short = save_model(tmp_path / "short", **SHAPES["mistral"], max_position_embeddings=32)
    refused("its context is 32 tokens", speculate="draft", draft_model=str(short))

    model, settings, _ = method("eagle3")
    newer = shutil.copytree(settings["draft_model"], tmp_path / "newer")
    save_file(
        load_file(newer / "model.safetensors") | {"fc_norm.weight": torch.ones(64)},
        newer / "model.safetensors",
    )
    refused("has a tensor fc_norm.weight", model, speculate="eagle", draft_model=str(newer))
    config = json.loads((newer / "config.json").read_text())
    for change, cause in (({"draft_vocab_size": "x"}, "cannot use"), ({"norm_output": True}, "norm_output")):
        (newer / "config.json").write_text(json.dumps(config | change))
        refused(cause, model, speculate="eagle", draft_model=str(newer))


def test_a_head_that_does_not_fit_in_memory_is_refused(monkeypatch):
    model, settings, _ = method("mtp")
    monkeypatch.setattr(memory, "free_bytes", Mock(side_effect=[1 << 30, 1000]))
    with pytest.raises(SetupError, match="too little memory"):
        Runners(model, "cpu", **settings)


@pytest.mark.parametrize(
    "engine",
    [
        {"kvCacheDtype": "fp8"},
        {"quantization": "fp8"},
        {"dtype": "float16"},
        {"speculate": "eagle", "draftModel": "a/b"},
    ],
)
def test_pools_that_could_not_share_pages_are_refused(engine):
    pools = {"model": "a/c", "prefill": {}, "decode": {"engine": {"draftTokens": 2}}}
    assert ServiceSpec.model_validate(pools | {"engine": engine}).engine_of("decode").draft_tokens == 2
    with pytest.raises(ValueError, match="could not share pages"):
        ServiceSpec.model_validate(pools | {"engine": {"dtype": "bfloat16"}, "decode": {"engine": engine}})
