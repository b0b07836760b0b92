"""A checkpoint that has only `pytorch_model.bin` gives the same model, and its pickle runs nothing."""

import io
import json
import pickle
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

import quantized_models as formats
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.formats import choose_format
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine
from test_draft_refusals import Hostile
from test_loading import PROMPT, load
from tiny_models import reference_model, reference_tokens, save_model, tiny_model

FILE, INDEX, SHARD = "pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def answer(folder):
    return Engine(load(folder)).generate([PROMPT], 6)[0]


@pytest.mark.parametrize("family", ["minicpm3", "qwen3"])
def test_a_state_dict_gives_transformers_tokens(family, tmp_path):
    folder = without_weights(tiny_model(family), tmp_path / "model")
    torch.save(reference_model(str(tiny_model(family))).state_dict(), folder / FILE)  # ties stay as views
    assert answer(folder) == reference_tokens(tiny_model(family), PROMPT, 6)


def test_so_does_the_old_format_through_the_fallback(tmp_path):
    source = save_model(tmp_path / "source", "opt", ffn_dim=96)
    folder = without_weights(source, tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    (folder / FILE).write_bytes(saved(tensors, _use_new_zipfile_serialization=False))
    assert answer(folder) == reference_tokens(source, PROMPT, 6)


def test_shards_of_strided_parameters_name_pages_as_their_safetensors_do(tmp_path):
    folder, places = without_weights(tiny_model(), tmp_path / "model"), {}
    for number, (name, tensor) in enumerate(load_file(tiny_model() / "model.safetensors").items()):
        places[name] = f"pytorch_model-{number:05}.bin"
        torch.save({name: torch.nn.Parameter(torch.stack([tensor] * 2, -1)[..., 0])}, folder / places[name])
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    assert load(folder).capacity.fingerprint == load(tiny_model()).capacity.fingerprint
    assert answer(folder) == reference_tokens(tiny_model(), PROMPT, 6)
    (folder / "pytorch_model-00003.bin").unlink()
    with pytest.raises(SetupError, match=r"lacks pytorch_model-00003\.bin"):
        load(folder)


def test_a_stored_head_wins_over_a_tie(tmp_path):
    folder = without_weights(tiny_model("qwen3"), tmp_path / "model")
    tensors = load_file(tiny_model("qwen3") / "model.safetensors")
    torch.save(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, folder / FILE)
    assert answer(folder) == reference_tokens(folder, PROMPT, 6)
    assert answer(folder) != reference_tokens(tiny_model("qwen3"), PROMPT, 6)


def test_its_tensors_say_which_matrices_are_quantised(tmp_path):
    quantised, exact = formats.write_pair(tiny_model(), tmp_path, *formats.awq(32))
    tensors = {k: v for k, v in load_file(quantised / "model.safetensors").items() if "o_proj" not in k}
    tensors |= {k: v for k, v in load_file(exact / "model.safetensors").items() if "o_proj" in k}
    folder = without_weights(quantised, tmp_path / "pickled")
    torch.save(tensors, folder / FILE)
    assert answer(folder) == reference_tokens(exact, PROMPT, 6)


def test_a_fetch_that_was_cut_short_is_not_refused_before_it_can_go_on(tmp_path):
    quantised = formats.write_pair(tiny_model(), tmp_path, *formats.awq(32))[0]
    folder = without_weights(quantised, tmp_path / "partly")
    torch.save({"a": torch.ones(2)}, folder / SHARD)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": SHARD, "b": "pytorch_model-absent.bin"}}))
    assert choose_format(folder, EngineSettings()).name == "awq"


def test_anything_but_whole_tensors_is_refused(tmp_path):
    folder = without_weights(tiny_model(), tmp_path / "model")
    tensors, hostile = load_file(tiny_model() / "model.safetensors"), Hostile(tmp_path / "opened")
    for content, cause in [
        (saved(tensors | {"extra": hostile}), "does not unpickle"),
        (pickle.dumps(hostile, 2), "does not unpickle"),
        (saved({"model": tensors, "epoch": 3}), "something other than tensors"),
        (saved(tensors | {"model.norm.weight": torch.empty(64, device="meta")}), "other than tensors"),
        (saved(tensors)[:-99], "copy or fetch it again"),
        (saved(tensors, _use_new_zipfile_serialization=False)[:-99], "copy or fetch it again"),
        (b"", "copy or fetch it again"),
    ]:
        (folder / FILE).write_bytes(content)
        with pytest.raises(SetupError, match=f"{FILE}.*{cause}"):
            load(folder)
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize(
    ("right", "stale"),
    [
        ("model.safetensors", FILE),
        ("pytorch_model.safetensors", FILE),
        (FILE, "pytorch_model_ema.bin"),
        (FILE, "pytorch_model.fp16.bin"),
        (FILE, SHARD),
        (FILE, "adapter_model.safetensors"),
    ],
)
def test_of_several_copies_one_is_read(right, stale, tmp_path):
    folder = without_weights(tiny_model(), tmp_path / "model")
    tensors = load_file(tiny_model() / "model.safetensors") | {"unused": torch.ones(2, 2)[1:, 0]}
    for name, sign in ((right, 1), (stale, -1)):
        content = {key: tensor if sign > 0 else -tensor for key, tensor in tensors.items()}
        (torch.save if name.endswith(".bin") else save_file)(content, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, SHARD)}))
    assert answer(folder) == reference_tokens(tiny_model(), PROMPT, 6)


@pytest.mark.parametrize(
    ("others", "wanted"),
    [
        ([FILE, SHARD], "model.safetensors"),
        (["pytorch_model.fp16.bin", "training_args.bin", SHARD], FILE),
        (["pytorch_model-00001-of-00001.fp16.bin"], SHARD),
    ],
)
def test_of_several_copies_one_is_fetched(others, wanted, tmp_path, monkeypatch):
    def download(model, allow_patterns, ignore_patterns):
        for file in filter_repo_objects(
            ["config.json", INDEX, wanted, *others], allow_patterns=allow_patterns
        ):
            (tmp_path / file).write_text(json.dumps({"weight_map": {"weight": SHARD}}))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    fetched = {file.name for file in model_folder("owner/name", weights=True).iterdir()}
    assert fetched == {"config.json", INDEX, wanted}
