"""Adapters in one process: they equal peft in fp32, share no page, and are refused with their cause."""

import copy
import json
import shutil
from concurrent.futures import Future
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantized_models
from fake_runner import prompt_of
from option_runs import CLOSE, DEVICES, Runners, check, one_thread, run  # noqa: F401
from peft_adapters import KINDS, AdaptedAsk, asks_for, save_adapter
from tandem.config.adapters import CONFIG, WEIGHTS, adapters_from, with_room_for
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.protocol.adapters import Adapter
from tandem.protocol.options import Options, read_logprobs
from tandem.router.placement import Candidate, Demand, place
from tandem.runner import tuning
from tandem.runner.load import load_model
from tandem.scheduler.adapters import SPARE_ADAPTERS, AdapterSlots
from tandem.scheduler.request import NO_SLOT, Request
from tandem.worker.command import parse
from tandem.worker.engine import Engine
from tandem_kernels.suite import TORCH
from tiny_models import SHAPES, reference_model, save_model, tiny_model


def start(model, device="cpu", **settings):
    return Engine(Runners(model, device, **{"lora_slots": 2, "lora_rank": 20, "max_running": 8} | settings)())


def read(engine, path):
    return Adapter(engine.scheduler.adapters.store.read(str(path)).result(), str(path))


def check_mixed(engine, model, adapters):
    page = engine.capacity.page_size
    asks = {one.merged: asks_for(read(engine, one.path), page) for one in adapters}
    asks[model] = asks_for(None, page)
    run(engine, list(chain(*zip(*asks.values(), strict=True))))
    for merged, some in asks.items():
        for ask in some:
            check(merged, ask)
    assert len({str([ask.output for ask in some]) for some in asks.values()}) == len(asks)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return {
        kind: save_adapter(tiny_model(), tmp_path_factory.mktemp("lora"), **options)
        for kind, options in KINDS.items()
    }


@pytest.fixture(scope="module")
def engine():
    return start(tiny_model())


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_alone_equals_peft_reading_the_same_files(kind, tuned, engine):
    from peft import PeftModel

    path, prompt = tuned[kind].path, prompt_of(30, vocab=500)
    [ask] = run(engine, [AdaptedAsk(prompt, 4, Options(logprobs=5), adapter=read(engine, path))])
    model = PeftModel.from_pretrained(copy.deepcopy(reference_model(str(tiny_model()))), path)
    with torch.no_grad():
        exact = model(torch.tensor([prompt + ask.output])).logits[0, 29:-1].log_softmax(1).topk(5)
    assert ask.output == exact.indices[:, 0].tolist()
    found = [[logprob for _, logprob in read_logprobs(row).top] for row in ask.results.logprobs]
    torch.testing.assert_close(torch.tensor(found), exact.values, **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slots", [1, 4])
def test_a_batch_mixes_adapters_and_the_base_however_few_the_slots(slots, device, tuned):
    check_mixed(start(tiny_model(), device, lora_slots=slots), tiny_model(), tuned.values())


def test_preempted_streams_keep_their_adapters(tuned):
    engine = start(tiny_model(), kv_tokens=96, max_model_len=96, step_tokens=13)
    kinds = [tuned[kind] for kind in ("all", "some", "uneven")]
    asks = [AdaptedAsk(prompt_of(30, vocab=500), 30, adapter=read(engine, one.path)) for one in kinds * 2]
    for one, ask in zip(kinds * 2, run(engine, asks), strict=True):
        check(one.merged, ask)
    assert engine.scheduler.preemptions


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),  # one matrix for q, k and v, and one for gate and up
        ("gemma2", "all-linear"),  # norms after the products
        ("granitemoe", ["q_proj", "o_proj"]),  # a scaled result
        ("qwen2_moe", ["v_proj", "shared_expert.up_proj", "shared_expert.down_proj"]),
        ("minicpm3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "up_proj"]),
    ],
)
def test_other_families(family, targets, tmp_path):
    model = tiny_model(family)
    check_mixed(start(model), model, [save_adapter(model, tmp_path, r=5, target_modules=targets)])


def test_the_triton_kernels_serve_a_mixed_batch(tmp_path, device):
    model = save_model(tmp_path / "model", **SHAPES["llama"], num_hidden_layers=1)
    engine, one = (
        start(model, device.type, attention="triton"),
        save_adapter(model, tmp_path, **KINDS["uneven"]),
    )
    asks = [
        AdaptedAsk([5, 6, 7], 1, Options(logprobs=5), adapter=own) for own in (None, read(engine, one.path))
    ]
    for reference, ask in zip((model, one.merged), run(engine, asks), strict=True):
        check(reference, ask)


def test_a_quantised_base_equals_its_dequantised_weights_with_the_adapter(tmp_path):
    source = save_model(tmp_path / "source", **SHAPES["llama"])
    quantised, exact = quantized_models.write_pair(source, tmp_path, *quantized_models.gptq(desc_act=True))
    check_mixed(start(quantised), exact, [save_adapter(exact, tmp_path, **KINDS["all"])])


def test_pages_are_shared_by_content_and_by_nothing_else(tuned, engine, tmp_path):
    def cached(path):
        ask = AdaptedAsk(prompt_of(40, vocab=400), 1, adapter=path and read(engine, path))
        return run(engine, [ask])[0].cached

    first = tuned["all"].path
    assert [cached(path) for path in (None, first, tuned["some"].path, first, None)] == [0, 0, 0, 32, 32]
    moved = shutil.copytree(first, tmp_path / "copy")
    assert cached(moved) == 32
    edit_tensors(moved, lambda tensors: tensors[max(tensors)][5, 3].add_(0.001))
    assert cached(moved) == 0
    edit_config(moved, lora_alpha=9)
    assert cached(moved) == 0


def test_products_beside_adapters_are_timed_without_the_norm_and_gate_that_they_leave_out():
    parts = load_model(str(tiny_model()), EngineSettings(device="cpu", lora_slots=2), lambda _: None).parts
    gated = next(linear for linear in parts.linears if linear.product.gated)
    outputs, inputs = gated.product.weight.shape
    assert tuning._kind(gated) == f"{outputs}x{inputs} torch.float32"
    assert [launch().shape for [launch] in tuning._chains([gated], 16).values()] == [(16, outputs)]
    assert tuning._kind(parts.head).endswith("norm")


def test_a_worker_with_no_slots_multiplies_as_it_would_without_the_feature():
    runner = Runners(tiny_model(), "cpu")()
    assert runner.residence.adapters is None and not runner.residence.parts.adapted
    assert all(linear._matmul is TORCH.matmul for linear in runner.residence.parts.linears)


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


def renamed(old, new):
    def change(tensors):
        for name in [name for name in tensors if old in name]:
            tensor = tensors.pop(name)
            tensors |= {name.replace(old, new): tensor} if new else {}

    return lambda folder: edit_tensors(folder, change)


def pickled(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


KEY = "base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight"
DAMAGE = {
    "not a whole safetensors file": lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-9]),
    "no other format is read": pickled,
    "cannot read .*adapter_config.json": lambda at: (at / CONFIG).write_text('{"r": '),
    "not the absolute path of a folder": shutil.rmtree,
    r"another model: its .*k_proj is \(32, 80\)": lambda at: edit_tensors(
        at, lambda tensors: tensors.update({KEY: torch.ones(3, 80)})
    ),
    "layers.7.*another model": renamed("layers.1", "layers.7"),
    "another model: it targets model.layers.1": renamed("layers.1", ""),
    "lm_head.*cannot be adapted": renamed("model.layers.0.self_attn.k_proj", "lm_head"),
    "two matrices": lambda at: edit_tensors(at, lambda tensors: tensors.pop(KEY)),
    "not finite": lambda at: edit_tensors(at, lambda tensors: tensors[KEY].fill_(torch.nan)),
    "its config says 4": lambda at: edit_config(at, r=4),
    "peft_type": lambda at: edit_config(at, peft_type="IA3"),
    "malformed": lambda at: edit_config(at, rank_pattern={"(": 3}),
    "malformed.*too large": lambda at: edit_config(at, alpha_pattern={"a{99999999999}": 3}),
    "r: Input should be less": lambda at: edit_config(at, r=10**400),
    "`use_dora`": lambda at: edit_config(at, use_dora=True),
    "`bias`": lambda at: edit_config(at, bias="all"),
    "`modules_to_save`": lambda at: edit_config(at, modules_to_save=["lm_head"]),
    "`init_lora_weights`": lambda at: edit_config(at, init_lora_weights="pissa"),
    "`alora_invocation_tokens`": lambda at: edit_config(at, alora_invocation_tokens=[1]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_adapter_is_refused_with_its_cause(cause, tuned, engine, tmp_path):
    DAMAGE[cause](folder := shutil.copytree(tuned["some"].path, tmp_path / "bad"))
    with pytest.raises(SetupError, match=cause):
        read(engine, folder)


def test_too_high_a_rank_names_the_setting(tuned):
    with pytest.raises(SetupError, match=r"rank 20, and slots hold 16.*--lora-rank"):
        read(start(tiny_model(), lora_rank=None), tuned["uneven"].path)


def test_files_that_have_changed_are_not_served_as_the_old_adapter(tuned, engine):
    stale, plain = asks_for(Adapter("0" * 32, str(tuned["all"].path)))[2], asks_for(None)[2]
    run(engine, [stale, plain])
    assert stale.ended.reason == "refused" and "has changed" in stale.ended.detail and not stale.output
    check(tiny_model(), plain)


def test_the_flag_chooses_slots_and_rank_unless_they_are_given(tuned):
    paths = adapters_from(parse(["m", f"--lora=a/b={tuned['uneven'].path}", f"--lora=c={tuned['all'].path}"]))
    chosen, given = (with_room_for(paths, EngineSettings(lora_slots=slots)) for slots in (None, 1))
    assert (list(paths), chosen.lora_slots, chosen.lora_rank, given.lora_slots) == (["a/b", "c"], 4, 20, 1)
    for flags, cause in [(["--lora=a"], "NAME=PATH"), (["--lora=a=b", "--lora=a=c"], "twice")]:
        with pytest.raises(SetupError, match=cause):
            adapters_from(parse(["m", *flags]))


class Shelf:
    """A store that is done at once."""

    def __init__(self):
        self.held = set()

    def read(self, path, digest):
        self.held.add(digest)
        return self.put(0, digest)

    def put(self, slot, digest):
        assert digest in self.held
        (done := Future()).set_result(digest)
        return done

    def drop(self, digest):
        self.held.remove(digest)


def wanting(digest):
    return Request(0, None, None, 0, 0, None, frozenset(), adapter=Adapter(digest, "/"))


def test_a_popular_adapter_cannot_keep_another_out_for_ever():
    slots = AdapterSlots(Shelf(), 1)
    first, other, later = wanting("a"), wanting("b"), wanting("a")
    assert [slots.ready(one) for one in (first, other, later)] == [True, False, False]
    slots.leave(first)
    assert slots.ready(other) and not slots.ready(later) and later.slot == NO_SLOT
    slots.leave(other)
    assert slots.ready(later) and slots.copies == 3


def test_hundreds_stay_in_host_memory_until_they_lose_their_names():
    slots, digests = AdapterSlots(shelf := Shelf(), 2), [str(number) for number in range(300)]
    slots.keep(set(digests))
    for digest in chain(*(["0", digest] for digest in digests)):
        request = wanting(digest)
        assert slots.ready(request)
        slots.leave(request)
    assert len(shelf.held) == slots.copies == 300  # the one in steady use was copied once
    slots.keep({"7"})
    assert {"7", *slots.on_device} < shelf.held and len(shelf.held) == 3 + SPARE_ADAPTERS


@pytest.mark.parametrize(("streams", "chosen"), [(1, "has"), (5, "lacks")])
def test_the_worker_with_the_adapter_is_preferred_until_it_is_much_busier(streams, chosen):
    workers = [Candidate("lacks", "mixed", "", lacks_adapter=True), Candidate("has", "mixed", "", streams)]
    assert place(Demand(10, 10), workers, "auto").worker == chosen
