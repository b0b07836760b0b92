"""What speculation gains on a real model: one greedy stream, in this process, with and without drafts.

    python benchmarks/speculation.py MODEL [--draft-model NAME] [flags of the engine]

It tries `ngram`, and `draft` or the method in --speculate if a draft model is given. The editing task has the
model rewrite a function of Python's standard library. The writing task repeats nothing.
"""

import argparse
import gc
import inspect
import textwrap
from statistics import median
from time import perf_counter

from msgspec.structs import replace

from tandem.api.tokenizer import Tokenizer
from tandem.config.engine import EngineSettings
from tandem.config.flags import add_flags, from_flags
from tandem.runner.build import load_runner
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
    for method, draft_model in methods:
        settings = given.model_copy(update={"speculate": method, "draft_model": draft_model})
        runner = load_runner(args.model, settings, lambda _: None)
        if args.always and (costs := runner.capacity.speculation):
            # Cheaper than free, or a stream whose drafts all miss would still get shorter ones.
            free = replace(costs, tokens=(1,), seconds=(1.0,), draft_seconds=-1e-6)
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
        del runner, engine
        gc.collect()


if __name__ == "__main__":
    main()
