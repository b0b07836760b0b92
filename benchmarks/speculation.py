"""What speculation gains on a real model: one greedy stream, in this process, with and without drafts.

    python benchmarks/speculation.py MODEL [--draft-model NAME] [flags of the engine]

It tries `ngram`, and `draft` or the method in --speculate if a draft model is given. The editing task has the
model rewrite a function of Python's standard library. The writing task repeats nothing.

Where a text differs from the plain one, a second line says how far apart a plain run has the two tokens at
the first difference. A near tie means rounding, and a wide gap means a bug.
"""

import argparse
import gc
import inspect
import textwrap
from array import array
from statistics import median
from time import perf_counter

from msgspec.structs import replace

from tandem.api.tokenizer import Tokenizer
from tandem.config.engine import EngineSettings
from tandem.config.flags import add_flags, from_flags
from tandem.protocol.messages import Submit
from tandem.protocol.options import MAX_TOP_LOGPROBS, Logprobs, Options, read_logprobs
from tandem.runner.build import load_runner
from tandem.scheduler.request import Client
from tandem.scheduler.speculating import SpeculatingScheduler
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine

TASKS = {
    "editing": "Rename the variable `line` to `row` in this function, and print all of it.\n\n"
    + inspect.getsource(textwrap.indent),
    "writing": "Write a short story about a lighthouse keeper.",
}


def time_task(engine: Engine, prompt: list[int], tokens: int, runs: int) -> tuple[float, list[int]]:
    """The median seconds a token after the first, and the text."""
    engine.generate([prompt], 1)  # from now on the prompt is cached
    times = []
    for _ in range(runs):
        started = perf_counter()
        engine.generate([prompt], 1)
        first = perf_counter()
        [text] = engine.generate([prompt], tokens)
        times.append((perf_counter() - first - (first - started)) / (tokens - 1))
    return median(times), text


def score_task(engine: Engine, prompt: list[int], tokens: int) -> tuple[list[int], list[Logprobs]]:
    """The text once more, with the likeliest tokens of each position. Its steps are those that were timed."""
    client, options = Client(), Options(logprobs=MAX_TOP_LOGPROBS)
    submit = Submit(0, array("i", prompt).tobytes(), len(prompt), tokens, options=options)
    engine.scheduler.add(engine.accept(submit, client))
    while client.requests or engine.in_flight:
        if not engine.turn():
            engine.finish()
    return client.tokens, [read_logprobs(row) for result in client.results for row in result.rows]


def first_difference(plain: list[int], other: list[int], scored: list[int], scores: list[Logprobs]) -> str:
    """Of two texts that differ. `scored` and `scores` are `score_task`'s, without drafts."""
    at = next(at for at, (ours, theirs) in enumerate(zip(plain, other, strict=True)) if ours != theirs)
    line = f"first differs at token {at + 1} of {len(plain)}, id {other[at]} for {plain[at]}"
    if scored[: at + 1] != plain[: at + 1]:
        return f"{line}; two plain runs differ by then too"
    best, top = scores[at].logprob, dict(scores[at].top)
    if (own := top.get(other[at])) is None:
        line += f"; in a plain run it is not among the best {len(top)}"
        line += f", so its logprob is at least {best - min(top.values()):.4f} lower"
    else:
        rank = 1 + sum(logprob > own for logprob in top.values())
        line += f"; in a plain run it has rank {rank}, and its logprob is {best - own:.4f} lower"
    usual = median(score.top[0][1] - score.top[1][1] for score in scores)
    return f"{line}; the median gap between the best two is {usual:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--always", action="store_true", help="Draft the most in every step, at any cost.")
    add_flags(parser, EngineSettings, "engine")
    args = parser.parse_args()
    given, tokenizer = from_flags(EngineSettings, args), Tokenizer(model_folder(args.model, False)).auto
    methods = [(None, None), ("ngram", None)]
    if given.draft_model or given.speculate == "mtp":
        methods.append((given.speculate or "draft", given.draft_model))  # type: ignore[arg-type]

    plain: dict[str, tuple[float, list[int]]] = {}
    scores: dict[str, tuple[list[int], list[Logprobs]]] = {}
    for method, draft_model in methods:
        settings = given.model_copy(update={"speculate": method, "draft_model": draft_model})
        runner = load_runner(args.model, settings, lambda _: None)
        if args.always and (costs := runner.capacity.speculation):
            # Cheaper than free, or a stream whose drafts all miss would still get shorter ones.
            free = replace(costs, tokens=(1,), seconds=(1.0,), draft_seconds=-1e-6, fixed_seconds=0.0)
            runner.capacity = replace(runner.capacity, speculation=free)
        for task, text in TASKS.items():
            chat, engine = [{"role": "user", "content": text}], Engine(runner)
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            seconds, output = time_task(engine, prompt, args.tokens, args.runs)
            plain_seconds, plain_output = plain.setdefault(task, (seconds, output))
            line = f"{method or 'plain'}, {task}: {seconds * 1000:.2f} ms a token"
            if isinstance(counts := engine.scheduler, SpeculatingScheduler):
                each = (args.tokens - 1) * args.runs / (engine.launches - 2 * args.runs - 1)
                line += f", {plain_seconds / seconds:.2f}x, {each:.2f} tokens a step"
                line += f", a step takes {seconds * each / plain_seconds:.3f} of a plain one"
                line += f", {counts.accepted_tokens} of {counts.draft_tokens}"
                line += f" drafts accepted, {'the same' if output == plain_output else 'another'} text"
            print(line, flush=True)
            if not method:  # now, since two runners may not fit on the device
                scores[task] = score_task(engine, prompt, args.tokens)
            elif output != plain_output:
                print(f"  {first_difference(plain_output, output, *scores[task])}", flush=True)
        del runner, engine
        gc.collect()


if __name__ == "__main__":
    main()
