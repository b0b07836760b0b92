"""What release 0.1.0 wrote to disk still opens. Never write `released/` again, nor change a literal here.

`model` is a seeded Llama from `save_model`. A worker of it saved `checkpoint-1`, and left `disk-cache-1`
after `PROMPT`. A new format gets a folder beside them.
"""

import json
import shutil
from array import array
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from service import wait_until
from tandem.cache.names import extend_names, root_name
from tandem.config.engine import EngineSettings
from tandem.protocol.adapters import Adapter
from tandem.protocol.media import Media, Pixels
from tandem.runner.build import load_runner
from tandem.tiers.setup import open_tiers
from tandem.weights.identity import weights_digest
from tandem.worker.engine import Engine
from worker_link import running

RELEASED = Path(__file__).with_name("released")
PROMPT = [at * at % 31 for at in range(50)]
# From transformers. Each leads by over 0.08 in its logit, so no CPU's rounding changes it.
ANSWER = [0, 30, 9, 8, 30, 18, 29, 2, 12, 29, 30, 18]


def runner_of(folder, **settings):
    return load_runner(str(folder), EngineSettings(device="cpu", kv_tokens=128, **settings), lambda _: None)


def test_a_saved_checkpoint_of_format_1_holds_its_weights_and_answers():
    runner = runner_of(RELEASED / "checkpoint-1")
    original = load_file(RELEASED / "model" / "model.safetensors")
    torch.testing.assert_close(dict(runner.residence.weights()), original, rtol=0, atol=0)
    assert Engine(runner).generate([PROMPT], len(ANSWER)) == [ANSWER]


@pytest.mark.parametrize("model", ["model", "checkpoint-1"])
def test_stored_pages_of_version_1_are_hit_and_give_the_tokens_of_a_cold_run(model, tmp_path):
    runner = runner_of(RELEASED / model)
    shutil.copytree(RELEASED / "disk-cache-1", tmp_path / "stored")  # a worker writes in its folder
    for folder, from_disk in (("empty", 0), ("stored", 48)):
        runner.pages.zero_()
        settings = EngineSettings(host_cache_ratio=4, disk_cache_dir=str(tmp_path / folder))
        with running(runner, tier=(tier := open_tiers(runner.pages, settings))) as link:
            wait_until(lambda: not link.loop.disk.busy)  # its folder is listed
            assert link.result(link.submit(PROMPT, len(ANSWER))) == ANSWER
            assert link.metric("disk_hit_tokens_total") == from_disk
        tier.disk.close()


WINDOWED = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 24}


@pytest.mark.parametrize(
    ("config", "settings", "fingerprint"),
    [
        ({}, {"dtype": "bfloat16"}, "838c5f43c75e108124cb98b4290e69e0"),
        ({}, {"kv_cache_dtype": "fp8"}, "fe51cc6d1922404d31374658a2b893f5"),
        ({}, {"quantization": "int8"}, "254c790a00570aee888d2107d02e4f4a"),
        (WINDOWED, {}, "bec334e767939ba4013be77e1ad773e4"),
    ],
    ids=["bfloat16", "fp8 cache", "quantised", "windows"],
)
def test_other_kinds_of_worker_keep_their_fingerprints(config, settings, fingerprint, tmp_path):
    file = shutil.copytree(RELEASED / "model", tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    assert runner_of(file.parent, **settings).capacity.fingerprint == fingerprint


def test_a_tensor_that_is_only_sampled_keeps_its_digest():
    weights = {"w": torch.arange(6000, dtype=torch.float32).view(2, -1)}
    assert weights_digest(weights) == "7be407ca10163dfbeff656f0d6e7aa8e"


def test_roots_keep_their_names():
    adapter = Adapter(digest="d1", path="/anywhere")
    assert root_name("f").hex() == "b3b2b50bf19ad7d533c155909ff3ba9a"
    assert root_name("f", "tenant é").hex() == "da63126f2f0cc8776131a3bd8c978a1b"
    assert root_name("f", "", adapter).hex() == "92548ac8c0720f6cf1d9f09ca456ee22"
    assert root_name("f", "tenant é", adapter).hex() == "21532aa6b62e75169383a67cc84f8e61"


def test_pages_keep_their_names():
    def names(*media):
        extend_names(found := [], bytes(range(16)), array("i", range(70000, 70009)), 4, media)
        return [name.hex() for name in found]

    picture = Media(5, 7, Pixels(b"picture", (1, 1, 1), b"rgb", (0, 0, 0), (1, 1, 1)))
    assert names() == ["29a184789f205a11d4ce5828650f7eb1", "54a0397727b54e436b28e5d1512d57b5"]
    assert names(picture) == ["29a184789f205a11d4ce5828650f7eb1", "5bb737e2d5d5d2bd7dd86efd74df129c"]
