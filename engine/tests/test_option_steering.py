"""Options that change which tokens are drawn: bias, min_tokens, processors and grammars."""

import json
import re
import threading

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from fake_runner import prompt_of
from option_runs import DEVICES, Ask, Runners, floats, one_thread, run  # noqa: F401
from tandem.config.errors import SetupError
from tandem.protocol.messages import Sampling, Submit
from tandem.protocol.options import MAX_GRAMMAR_BYTES, Options, Processor, read_logprobs
from tandem.runner.stages import grammar, grammar_compiler
from tandem.scheduler.request import Client
from tandem.scheduler.task import InvalidRequest
from tandem.worker.engine import Engine
from tiny_models import VOCAB, reference_model, reference_tokens, tiny_model

END = VOCAB - 1
ENDS = frozenset([END])
PLUGIN = '''
def echo_at(step):
    """Every `step` tokens, repeat the token that lies so far back."""
    period = int(step)

    def process(prompt, output, logits):
        if len(output) % period == period - 1:
            logits[(prompt + output)[-period]] = 1000

    return process


def upside_down(fail_at=None):
    def process(prompt, output, logits):
        if len(output) == fail_at:
            raise KeyError("on purpose")
        return -logits

    return process
'''


def install(folder, entries):
    """A distribution as pip leaves it."""
    (folder / "my_processors.py").write_text(PLUGIN)
    (info := folder / "my_processors-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-processors\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[tandem.logit_processors]\n{entries}")


@pytest.fixture(scope="module", params=DEVICES)
def runners(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install(folder, "echo = my_processors:echo_at\nworst = my_processors:upside_down\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield Runners(tiny_model("llama"), request.param)


@pytest.fixture(scope="module")
def engine(runners):
    return Engine(runners())


def text_of(tokens):
    return Tokenizer.from_file(str(tiny_model("llama") / "tokenizer.json")).decode(tokens)


def steered(prompt, count, change):
    """Greedy decoding by transformers, with `change(output, logits)` before each choice."""
    output = []
    for _ in range(count):
        with torch.no_grad():
            logits = reference_model(str(tiny_model("llama")))(torch.tensor([prompt + output])).logits[0, -1]
        change(output, logits)
        output.append(int(logits.argmax()))
    return output


def test_logit_bias_moves_its_own_request_and_not_its_logprobs(runners, engine):
    prompt = prompt_of(9, vocab=500)
    plain = reference_tokens(runners.model, prompt, 12)
    bias = {plain[0]: -100.0, 40: 3.0, 41: 3.5, END: 2.0}

    def add(output, logits):
        logits[list(bias)] += torch.tensor(list(bias.values()))

    first, biased, forced = run(
        engine,
        [
            Ask(prompt, 12),
            Ask(prompt, 12, Options(logit_bias=bias)),
            Ask(prompt, 2, Options({7: 100.0}, logprobs=1)),
        ],
    )
    assert first.output == plain
    assert biased.output == steered(prompt, 12, add) != plain
    assert forced.output == [7, 7]
    found = read_logprobs(forced.results.logprobs[0])
    assert found.rank > 1 and found.top[0][0] == plain[0]


def test_min_tokens_keeps_stop_tokens_away_for_exactly_so_long(engine):
    stops = frozenset([END, 5, VOCAB + 9, -1])
    asks = [Ask([1, 2], 20, Options({5: 100.0}, min_tokens=n), stop_tokens=stops) for n in (0, 1, 6)]
    assert [ask.output.index(5) for ask in run(engine, asks)] == [0, 1, 6]
    assert all(ask.ended.reason == "stop" for ask in asks)


def test_processors_see_every_token_so_far(runners, engine):
    prompt = prompt_of(6, vocab=500)

    def change(output, logits):
        logits.neg_()
        if len(output) % 3 == 2:
            logits[(prompt + output)[-3]] = 1000

    both = Options(processors=(Processor("worst"), Processor("echo", '{"step": 3}')))
    failing = Options(processors=(Processor("worst", '{"fail_at": 2}'),))
    chained, failed, plain = run(engine, [Ask(prompt, 10, both), Ask(prompt, 10, failing), Ask(prompt, 10)])

    assert engine.capacity.abilities.processors == ("echo", "worst")
    assert chained.output == steered(prompt, 10, change)
    assert failed.output == chained.output[:2]
    assert failed.ended.reason == "invalid" and "on purpose" in failed.ended.detail
    assert plain.output == reference_tokens(runners.model, prompt, 10)


def test_a_processor_that_does_not_load_stops_the_start(runners, tmp_path, monkeypatch):
    install(tmp_path, "broken = my_processors:missing\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match="broken does not load"):
        runners()


def test_a_grammar_draws_the_likeliest_token_that_it_allows(engine):
    prompt, digits = prompt_of(5, vocab=500), [t for t in range(VOCAB) if re.fullmatch("[0-9]", text_of([t]))]

    def only_digits(output, logits):
        logits[digits if len(output) < 12 else END] += 1000

    options = Options(grammar=LLMatcher.grammar_from_regex("[0-9]{12}"))
    stopping, endless = run(engine, [Ask(prompt, 20, options, stop_tokens=ENDS), Ask(prompt, 15, options)])
    assert stopping.output == steered(prompt, 13, only_digits)
    assert stopping.ended.reason == "stop"
    assert endless.output == [*stopping.output, END, END]


SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{40,50}$"}, "n": {"enum": [10, 20]}},
    "required": ["name", "n"],
    "additionalProperties": False,
}


def under_schema():
    options = Options(grammar=LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}))
    return [
        Ask(prompt_of(10 + seed, vocab=500), 90, options, Sampling(seed, temperature=1.0), ENDS)
        for seed in range(3)
    ]


@pytest.mark.parametrize("slow_seconds", [999, -1], ids=["in the batch", "aside"])
def test_a_schema_gives_the_same_text_when_preempted_and_recovered(
    runners, engine, monkeypatch, slow_seconds
):
    expected = [ask.output for ask in run(engine, under_schema())]
    for output in expected:
        answer = json.loads(text_of(output))
        assert re.fullmatch("[a-z]{40,50}", answer["name"]) and answer["n"] in (10, 20)

    monkeypatch.setattr(grammar, "SLOW_BATCH_SECONDS", slow_seconds)
    small = Engine(runners(kv_tokens=128, step_tokens=8))
    assert [ask.output for ask in run(small, under_schema())] == expected
    assert small.scheduler.preemptions > 0

    asks = under_schema()
    for turn, length in enumerate((1, 7, 30, 999)):
        run([engine, small][turn % 2], asks, until=lambda length=length: len(asks[0].output) >= length)
    assert [ask.output for ask in asks] == expected


def test_a_grammar_overrules_bias_and_min_tokens(engine):
    options = Options({9: 100.0}, min_tokens=5, grammar='start: "ok"')
    [ask] = run(engine, [Ask([1], 9, options, stop_tokens=ENDS)])
    assert (text_of(ask.output), ask.ended.reason) == ("ok", "stop")


def test_only_sampling_waits_for_the_step_before(runners, monkeypatch):
    monkeypatch.setattr(grammar, "SLOW_BATCH_SECONDS", 999)
    runner, client = runners(), Client()
    engine, launch = Engine(runner), runner.launch

    class Slow:
        """Never done before it is waited for, as on a GPU."""

        def __init__(self, launched):
            self.launched = launched

        def __getattr__(self, name):
            return (lambda: False) if name == "done" else getattr(self.launched, name)

    runner.launch = lambda step: Slow(launch(step))
    request = engine.accept(Ask([1], 9, Options(grammar='start: "abcdefghij"')).submit(0), client)
    engine.scheduler.add(request)
    ahead = 0
    while not request.ended:
        if not engine.turn() and engine.in_flight:
            engine.finish()
        ahead += [launched.unsampled for launched, _ in engine.in_flight] == [False, True]
    assert text_of(client.tokens) == "abcdefghi"
    assert ahead >= 8


def test_a_slow_grammar_holds_up_nobody_and_runs_out_of_time(engine, monkeypatch):
    let_go, compiled = threading.Event(), []

    def matcher(vocabulary, text, **limits):
        compiled.append(text)
        if "slow" in text:
            let_go.wait(120)
        return LLMatcher(vocabulary, text, **limits)

    monkeypatch.setattr(grammar_compiler, "LLMatcher", matcher)
    asks = [Ask([1], 4, Options(grammar=f'start: "{word}"')) for word in ("slow", "fast", "fast")] + [
        Ask([1], 4)
    ]
    try:
        run(engine, asks, until=lambda: all(ask.ended for ask in asks[1:]))
        assert [len(ask.output) for ask in asks] == [0, 4, 4, 4]
        monkeypatch.setattr(grammar, "MAX_GRAMMAR_SECONDS", 0.01)
        run(engine, asks)
    finally:
        let_go.set()
    assert "did not compile within" in asks[0].ended.detail
    assert sorted(compiled) == ['start: "fast"', 'start: "slow"']


def test_a_request_with_slow_masks_sits_out_the_steps_of_others(engine, monkeypatch):
    let_go, timed_mask = threading.Event(), grammar.timed_mask
    slow, quick, plain = asks = [
        Ask([1], 40, Options(grammar=LLMatcher.grammar_from_regex(pattern)) if pattern else None)
        for pattern in ("A+", "b{99}", None)
    ]

    def mask(matcher, tokens):
        if text_of(tokens) == "A":
            let_go.wait(120)
        return timed_mask(matcher, tokens)

    monkeypatch.setattr(grammar, "timed_mask", mask)
    monkeypatch.setattr(grammar, "SLOW_BATCH_SECONDS", -1)
    try:
        run(engine, asks, until=lambda: slow.output and quick.ended and plain.ended)
    finally:
        let_go.set()
    assert (text_of(slow.output), text_of(quick.output), len(plain.output)) == ("A", "b" * 40, 40)


def test_a_grammar_that_turns_slow_in_mid_output_holds_up_nobody_and_draws_the_same(
    runners, engine, monkeypatch
):
    let_go, asked, timed_mask = threading.Event(), threading.Event(), grammar.timed_mask
    ambiguous = 'start: "123" e\ne: ' + " | ".join(f"a{i}" for i in range(40))
    ambiguous += "".join(f"\na{i}: /[ w0-9]/ e?" for i in range(40))

    def asks(text):
        options, sampling = (
            Options(grammar=text, logprobs=1, hidden_from=0),
            Sampling(3, temperature=1.0, presence_penalty=1),
        )
        return [
            Ask([1, 2], 6, options, sampling),
            Ask([1], 60, Options(grammar="start: /b{99}/")),
            Ask([1], 60),
        ]

    def mask(matcher, tokens):
        asked.set()
        let_go.wait(120)
        return timed_mask(matcher, tokens)

    monkeypatch.setattr(grammar, "SLOW_BATCH_SECONDS", 999)
    [same_language] = run(engine, asks('start: "123" /[ w0-9]+/')[:1])
    monkeypatch.setattr(grammar, "timed_mask", mask)
    slow, *others = together = asks(ambiguous)

    def let_go_once_the_others_are_done():
        if asked.is_set() and all(ask.ended for ask in others) and not let_go.is_set():
            assert 3 <= len(slow.output) < 6
            let_go.set()

    try:
        run(engine, together, until=let_go_once_the_others_are_done)
        assert let_go.is_set()
    finally:
        let_go.set()
    assert (slow.output, slow.ended.reason) == (same_language.output, "length")
    drawn = [[read_logprobs(row).logprob for row in ask.results.logprobs] for ask in (slow, same_language)]
    assert drawn[0] == pytest.approx(drawn[1], abs=1e-4)
    torch.testing.assert_close(
        *(floats(ask.results.hidden) for ask in (slow, same_language)), atol=1e-4, rtol=0
    )


def test_nobody_waits_for_the_first_mask_of_a_grammar_that_was_slow_when_compiled(engine, monkeypatch):
    let_go, timed_mask = threading.Event(), grammar.timed_mask
    slow, plain = asks = [Ask([1], 6, Options(grammar=LLMatcher.grammar_from_regex("xyzxyz+"))), Ask([1], 40)]
    asked = threading.Event()

    def mask(matcher, tokens):
        asked.set()
        let_go.wait(120)
        return timed_mask(matcher, tokens)

    monkeypatch.setattr(grammar_compiler, "timed_mask", lambda *_: (b"", 1.0))
    monkeypatch.setattr(grammar, "timed_mask", mask)
    try:
        run(engine, asks, until=lambda: slow.ended or (asked.is_set() and plain.ended))
    finally:
        let_go.set()
    assert (slow.output, len(plain.output)) == ([], 40)
    run(engine, asks)
    assert text_of(slow.output) == "xyzxyz"


@pytest.mark.parametrize(
    ("text", "output", "cause"),
    [
        ("start: (", [], "the grammar is invalid"),
        ("", [], "the grammar is invalid"),
        ('{"grammars": [{"json_schema": {"type": "nonsense"}}]}', [], "the grammar is invalid"),
        ("start: <[9999]>", [], "the grammar is invalid"),
        ('start: "a"', [3], "does not match the grammar"),
    ],
)
def test_a_bad_grammar_ends_only_its_own_request(engine, text, output, cause):
    bad, good = Ask([1], 4, Options(grammar=text)), Ask([1], 4)
    bad.output += output
    run(engine, [bad, good])
    assert bad.ended.reason == "invalid" and cause in bad.ended.detail
    assert len(good.output) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (Options(logit_bias={VOCAB: 1.0}), "outside the vocabulary"),
        (Options(logit_bias={-1: 1.0}), "outside the vocabulary"),
        (Options(logit_bias={2**64 - 1: 1.0}), "outside the vocabulary"),
        (Options(logit_bias={1: float("nan")}), "from -100 to 100"),
        (Options(logprobs=10**9), "logprobs is"),
        (Options(prompt_logprobs=-1), "prompt_logprobs is"),
        (Options(prompt_logprobs=1, prompt_logprobs_from=0), "position 1"),
        (Options(hidden_from=-1), "position 0"),
        (Options(min_tokens=-1), "min_tokens"),
        (Options(pool=True), "no embeddings"),
        (Options(grammar=" " * (MAX_GRAMMAR_BYTES + 1)), "over the limit"),
        (Options(processors=(Processor("os.system"),)), "installed: echo, worst"),
        (Options(processors=(Processor("echo", '{"step": "x"}'),)), "refused its arguments"),
        (Options(processors=(Processor("echo", "[1"),)), "refused its arguments"),
        (Options(processors=(Processor("worst"),) * 9), "at most 8"),
    ],
)
def test_bad_options_are_refused_on_arrival(engine, options, cause):
    client = Client()
    with pytest.raises(InvalidRequest, match=cause):
        engine.accept(Submit(0, bytes(8), 2, 3, options=options), client)
    assert not client.requests


def test_the_largest_numbers_of_the_wire_do_no_harm(engine):
    huge = 2**64 - 1
    options = Options(min_tokens=huge, prompt_logprobs=128, prompt_logprobs_from=huge, hidden_from=huge)
    [ask] = run(engine, [Ask([1, 2, 3], 3, options, stop_tokens=frozenset([huge]))])
    assert (len(ask.output), ask.rows_sent) == (3, 0)
