"""Options on the tuned path: Triton kernels everywhere, and on a GPU also graphs, 16 bits and real sizes."""

import re

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from fake_runner import prompt_of
from option_runs import Ask, Runners, floats, run
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options, read_logprobs
from tandem.runner.stages.logprobs import SLICE_BYTES_PER_LOGIT, SLICE_ROWS
from tandem.worker.engine import Engine
from tiny_models import SHAPES, VOCAB, reference_model, save_model, tiny_model


@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 2e-4), pytest.param("bfloat16", 0.1, marks=pytest.mark.gpu)]
)
def test_every_option_in_one_batch(device, dtype, error):
    """Without a GPU, the kernels run in the interpreter. `error` bounds the mean, on forced tokens."""
    model = tiny_model("llama")
    engine = Engine(Runners(model, device.type, dtype=dtype, attention="triton")(step_tokens=32))
    rows = {"logprobs": 2, "prompt_logprobs": 1, "hidden_from": 0}
    steering = {
        "logit_bias": {40: 5.0},
        "min_tokens": 2,
        "grammar": LLMatcher.grammar_from_regex("[A-Z][0-9]"),
    }
    asks = [
        Ask(prompt_of(5, vocab=500), 3),
        Ask(prompt_of(37, vocab=500), 3, Options(**rows)),
        Ask(
            prompt_of(9, vocab=500),
            5,
            Options(**rows, **steering),
            Sampling(temperature=1.0),
            frozenset([VOCAB - 1]),
        ),
    ]
    run(engine, asks)

    assert re.fullmatch(
        "[A-Z][0-9]", Tokenizer.from_file(str(model / "tokenizer.json")).decode(asks[2].output)
    )
    for ask in asks[1:]:
        tokens, results = ask.prompt + ask.output, ask.results
        with torch.no_grad():
            exact = reference_model(str(model))(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        found = torch.tensor(
            [read_logprobs(row).logprob for row in results.prompt_logprobs + results.logprobs]
        )
        assert (
            found - exact.logits[0].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
        ).abs().mean() < error
        assert (floats(results.hidden) - exact.hidden_states[-1][0]).abs().mean() < error


@pytest.mark.gpu
def test_logprobs_of_32000_tokens_take_the_memory_of_one_slice(tmp_path):
    vocab = 151_936
    shape = SHAPES["llama"] | {"vocab_size": vocab, "max_position_embeddings": 32_768}
    runners = Runners(save_model(tmp_path, **shape), "cuda", dtype="bfloat16", attention="triton")
    engine = Engine(runners(kv_tokens=32_768))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    [ask] = run(engine, [Ask(prompt_of(32_000, vocab=vocab), 1, Options(prompt_logprobs=20))])

    assert len(ask.results.prompt_logprobs) == 31_999
    assert torch.cuda.max_memory_allocated() - before < SLICE_ROWS * vocab * SLICE_BYTES_PER_LOGIT


@pytest.mark.gpu
def test_released_memory_goes_back_to_the_driver_and_the_graphs_are_captured_again():
    runner = Runners(tiny_model("llama"), "cuda", dtype="bfloat16", attention="triton")(kv_tokens=4 << 20)
    prompts = [prompt_of(70, vocab=500)]
    before, reserved = Engine(runner).generate(prompts, 20), torch.cuda.memory_reserved()

    runner.residence.release(runner.cool_down)
    assert reserved - torch.cuda.memory_reserved() >= runner.pages.numel()
    squatter = torch.full((runner.pages.numel(),), 255, dtype=torch.uint8, device="cuda")  # moves the pool
    runner.residence.retake()
    runner.warm_up(lambda _: None)

    assert Engine(runner).generate(prompts, 20) == before
    assert squatter.min() == 255
