"""A worker under a training loop's commands: it answers as transformers does with the weights it has."""

import json

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from fake_runner import prompt_of
from option_runs import DEVICES, Runners, one_thread, trained  # noqa: F401
from service import wait_until
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.protocol.commands import call
from tandem.tiers.setup import open_tiers
from tandem.weights import checkpoint, sharded
from tandem.worker.engine import Engine
from tiny_models import FAMILIES, reference_tokens, tiny_model
from worker_link import running

PROMPT = prompt_of(150, vocab=500)
DOWN = "model.layers.0.mlp.down_proj.weight"


class Trainer:
    def __init__(self, link):
        self.link, self.runner = link, link.loop.runner

    def ask(self, name, **arguments):
        return call(self.link.host, self.link.port, name, arguments, 120)

    def tell(self, name, **arguments):
        reply = self.ask(name, **arguments)
        assert not reply.error
        return reply.result

    def stage(self, source):
        if not isinstance(source, bytes):
            return self.ask("weights.stage", update="u", path=str(source))
        for piece in (source[:11], source[11:]):
            self.tell("weights.append", update="u", data=piece)
        return self.ask("weights.stage", update="u")

    def update(self, source):
        assert not self.stage(source).error
        return self.tell("weights.commit", update="u")

    def answers_as(self, model):
        """Returns how many tokens of the prompt it did not compute."""
        id = self.link.submit(PROMPT, 8)
        assert self.link.result(id) == reference_tokens(model, PROMPT, 8)
        return sum(self.link.reused[id])


@pytest.fixture(scope="module")
def old():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    folder = trained(tmp_path_factory.mktemp("trained") / "new", old)
    assert reference_tokens(folder, PROMPT, 8) != reference_tokens(old, PROMPT, 8)
    return folder


@pytest.fixture(params=DEVICES)
def trainer(request, old, tmp_path):
    runner = Runners(old, request.param)(step_tokens=64)
    settings = EngineSettings(host_cache_gb=0.01, disk_cache_dir=str(tmp_path / "disk"))
    with running(runner, tier=open_tiers(runner.pages, settings), settings=settings) as link:
        yield Trainer(link)


def stop_after_some_tokens(trainer, count):
    """Pauses a long request part of the way through."""
    link, launch = trainer.link, trainer.runner.launch

    def launch_then_pause(step):
        link.loop.paused = step.starts[0] == len(PROMPT) + count
        return launch(step)

    trainer.runner.launch = launch_then_pause
    id = link.submit(PROMPT, 30)
    link.wait(lambda: len(link.tokens[id]) == count + 2)
    del trainer.runner.launch
    return id


def test_a_paused_worker_queues_requests_and_loses_none(trainer, old):
    assert trainer.tell("pause")["paused"]
    id = trainer.link.submit(PROMPT, 8)
    wait_until(lambda: trainer.link.load("waiting") == 1)
    assert trainer.tell("weights")["paused"] and not trainer.link.tokens[id]
    assert not trainer.tell("resume")["paused"]
    assert trainer.link.result(id) == reference_tokens(old, PROMPT, 8)


def test_no_page_of_the_old_weights_is_hit_in_any_tier(trainer, old, new):
    loop, before = trainer.link.loop, trainer.runner.capacity.fingerprint
    assert trainer.answers_as(old) == 0 < trainer.answers_as(old)
    wait_until(lambda: loop.host.pool.names() and loop.disk.names())

    assert not trainer.update(new)["paused"]

    assert trainer.answers_as(new) == 0 < trainer.answers_as(new)
    assert trainer.link.statuses[-1].capacity.fingerprint != before


def test_a_running_request_goes_on_as_if_the_new_weights_had_read_all_of_it(trainer, old, new):
    id = stop_after_some_tokens(trainer, 5)
    assert trainer.update(new)["paused"]
    trainer.tell("resume")
    start = reference_tokens(old, PROMPT, 7)
    assert trainer.link.result(id) == start + reference_tokens(new, PROMPT + start, 23)


def test_tensors_replace_only_those_that_are_sent(trainer, old, tmp_path):
    names = [DOWN, "model.layers.1.mlp.gate_proj.weight", "model.layers.0.self_attn.k_proj.weight"]
    partly = trained(tmp_path / "partly", old, names)
    tensors = load_file(partly / "model.safetensors")
    versions = {
        trainer.tell("weights")["weights"],
        trainer.update(save({n: tensors[n] for n in names}))["weights"],
    }
    trainer.answers_as(partly)

    tensors[DOWN][17, 3] += 1  # where no sample of the bytes would look
    versions.add(trainer.update(save({DOWN: tensors[DOWN]}))["weights"])
    assert len(versions) == 3


def test_a_bad_update_changes_nothing(trainer, old, new, tmp_path):
    good, before = load_file(new / "model.safetensors"), trainer.tell("weights")
    short = trained(tmp_path / "short", old)
    save_file({name: tensor for name, tensor in good.items() if name != DOWN}, short / "model.safetensors")
    (pickled := tmp_path / "pickled").mkdir()
    torch.save(good, pickled / "pytorch_model.bin")
    for source, cause in [
        (save(good | {DOWN: good[DOWN][1:]}), "calls for unquantised"),
        (save(good | {DOWN: good[DOWN].int()}), "calls for unquantised"),
        (
            save(good | {"model.layers.2.mlp.down_proj.weight": good[DOWN].clone()}),
            "no tensor model.layers.2",
        ),
        (save(good)[:-9], "not a whole safetensors file"),
        ((pickled / "pytorch_model.bin").read_bytes(), "not a whole safetensors file"),
        (pickled, "no update reads"),
        (save({}), "none of the model's weights"),
        (short, f"lacks the tensor {DOWN}"),
        (tmp_path, "no .safetensors file"),
        ("Qwen/Qwen3-8B", "not the absolute path"),
        ("/no\0where", "not the absolute path"),
    ]:
        assert cause in trainer.stage(source).error
        assert "not staged" in trainer.ask("weights.commit", update="u").error
        assert "another update" in trainer.ask("weights.stage", update="other", path=str(new)).error
        assert trainer.tell("weights.discard", update="u") == before
    trainer.answers_as(old)


def test_a_missed_update_is_read_only_from_a_folder_that_has_not_changed(trainer, new):
    before, digest = trainer.tell("weights"), trainer.stage(new).result["staged"]
    trainer.tell("weights.discard", update="u")
    missed = {"path": str(new), "digest": digest, "updated_at": 5}
    assert "sent as tensors" in trainer.ask("weights.catch_up", **missed | {"path": None}).error
    assert "has changed" in trainer.ask("weights.catch_up", **missed | {"digest": "other"}).error
    assert trainer.tell("weights") == before
    assert trainer.tell("weights.catch_up", **missed)["weights"] == digest
    assert trainer.tell("weights.catch_up", **missed | {"path": None})["weights"] == digest


def test_memory_is_released_under_a_running_request_and_retaken(trainer, old):
    id, residence = stop_after_some_tokens(trainer, 5), trainer.runner.residence
    held = [residence.pool, *residence.parts.targets.values()]

    assert trainer.tell("release") == trainer.tell("release")
    assert not any(tensor.untyped_storage().nbytes() for tensor in held)
    assert "retake it first" in trainer.ask("resume").error
    late = trainer.link.submit(PROMPT, 8)

    assert trainer.tell("retake") == trainer.tell("retake")
    trainer.tell("resume")
    assert trainer.link.result(id) == reference_tokens(old, PROMPT, 30)
    assert trainer.link.result(late) == reference_tokens(old, PROMPT, 8)


def test_weights_are_updated_and_saved_while_memory_is_released(trainer, new, tmp_path):
    trainer.tell("release")
    assert trainer.update(new)["released"]
    trainer.tell("save", path=str(tmp_path / "saved"))
    trainer.tell("retake")
    trainer.tell("resume")
    trainer.answers_as(new)

    runner = Runners(tmp_path / "saved", trainer.runner.pages.device.type)()
    assert runner.capacity.fingerprint == trainer.runner.capacity.fingerprint
    assert Engine(runner).generate([PROMPT], 8) == [reference_tokens(new, PROMPT, 8)]


def test_saving_overwrites_nothing(trainer, old, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("keep")
    for path, cause in [
        ("mine", "exists already"),
        ("mine/notes", "exists already"),
        ("mine/notes/x", "nothing was saved"),
    ]:
        assert cause in trainer.ask("save", path=str(tmp_path / path)).error
    assert "not an absolute path" in trainer.ask("save", path="here").error
    assert [file.read_text() for file in (tmp_path / "mine").iterdir()] == ["keep"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_checkpoint_loads_whole_buffers_or_else_tensor_by_tensor(family, tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "SHARD_BYTES", 100_000)
    original = Runners(tiny_model(family), "cpu")().residence
    original.save(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    filled, fill = [], checkpoint.fill
    monkeypatch.setattr(
        checkpoint, "fill", lambda targets, *rest: filled.append(len(targets)) or fill(targets, *rest)
    )

    def loads_equal():
        targets = Runners(tmp_path, "cpu").loaded.parts.targets
        return all(targets[name].equal(tensor) for name, tensor in original.parts.targets.items())

    assert loads_equal() and filled[-1] < len(original.parts.targets)
    manifest = json.loads((tmp_path / sharded.MANIFEST).read_text())
    manifest["tensors"]["of.another.release"] = manifest["tensors"]["model.norm.weight"]
    (tmp_path / sharded.MANIFEST).write_text(json.dumps(manifest))
    assert loads_equal() and filled[-1] == len(original.parts.targets)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "has format 2"),
        ({"shards": ["gone.safetensors"]}, "cannot read"),
        ({"shards": 3}, "cannot read"),
        ({"tensors": {"x": ["model.norm.weight", 60, [64], [1]]}}, "does not match its shards"),
    ],
)
def test_a_sharded_checkpoint_that_cannot_be_trusted_is_refused(old, tmp_path, change, cause):
    Runners(old, "cpu")().residence.save(tmp_path)
    file = tmp_path / sharded.MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SetupError, match=cause):
        Runners(tmp_path, "cpu")
