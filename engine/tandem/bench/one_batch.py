"""Time one batch at a time through the engine, with no server, beside what the device allows."""

import argparse
import contextlib
import itertools
import json
import random
import sys
import time
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tandem.bench import accuracy
from tandem.bench.limits import Ceilings, measure_ceilings, step_limit
from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags
from tandem.layers.parts import Parts
from tandem.protocol.messages import Submit
from tandem.runner.build import make_runner
from tandem.runner.load import load_model
from tandem.runner.profile import trace_to
from tandem.runner.runner import Runner
from tandem.scheduler.request import Client
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine

CHECK_LENGTHS = (1, 17, 300, 1100, 2500)
Watch = Callable[[str], AbstractContextManager[object]]  # around the phase of that name


def parse(argv: list[str]) -> argparse.Namespace:
    def size(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
        return int(text)

    parser = argparse.ArgumentParser(prog="tandem bench --one-batch", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="A hub id or a folder.")
    add("--batch", type=size, nargs="+", default=[1, 16, 64], help="Requests at once. Default: 1 16 64.")
    add("--input", type=size, nargs="+", default=[512], help="Tokens of each prompt. Default: 512.")
    add("--output", type=size, nargs="+", default=[32], help="Tokens of each answer. Default: 32.")
    add("--check", action="store_true", help="Compare logits with transformers, in place of timing.")
    add("--profile", type=Path, metavar="FOLDER", help="Also write torch traces of each prefill and decode.")
    add("--json", action="store_true", help="Print a JSON line for each size, in place of the table.")
    add_flags(parser, EngineSettings, "engine")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    if args.profile:
        try:
            args.profile.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--profile: cannot make the folder {args.profile}: {error.strerror}") from None
    # The check needs the memory for transformers' copy of the model.
    settings = from_flags(EngineSettings, args, EngineSettings(kv_tokens=8192) if args.check else None)
    if settings.speculate:
        raise SetupError("this benchmark takes one token a step: leave --speculate out, or time a server")
    if args.check and settings.quantization:
        raise SetupError("--check compares with the checkpoint's own weights: leave --quantization out")
    with Console(stderr=True).status("starting") as status:
        loaded = load_model(args.model, settings, status.update)
        ceilings = measure_ceilings(loaded.parts.device, loaded.parts.dtype)
        runner = make_runner(loaded, settings, status.update)
    if not isinstance(runner, Runner):
        raise SetupError("this benchmark is for models that generate")
    if args.check:
        return _check(runner, args.model)

    sizes = list(itertools.product(args.batch, args.input, args.output))
    for size in sizes:
        _require_room(runner, *size)
    rows = []
    for size in sizes:
        run_batch(runner, *size)  # once untimed
        rows.append(_row(loaded.parts, ceilings, *size, *run_batch(runner, *size)))
        if args.profile:
            _profile(runner, args.profile, *size)
        if args.json:
            print(json.dumps(rows[-1]), flush=True)
    if not args.json:
        _print_table(rows, ceilings)
    return 0


def run_batch(
    runner: Runner, batch: int, inputs: int, outputs: int, watch: Watch = contextlib.nullcontext
) -> tuple[float, float | None]:
    """Seconds to prefill random prompts from a cold cache, and seconds a decode step of the whole batch."""
    engine = Engine(runner)
    prompts = [array("i", random.choices(range(runner.capacity.vocab_size), k=inputs)) for _ in range(batch)]

    def run(tokens: int) -> list[float]:
        """Returns when each step ended."""
        client, ends = Client(), []
        for index, prompt in enumerate(prompts):
            engine.scheduler.add(engine.accept(Submit(index, prompt.tobytes(), inputs, tokens), client))
        while client.requests:
            flying = len(engine.in_flight)
            if not engine.turn():
                engine.finish()
            if len(engine.in_flight) < flying:
                ends.append(time.perf_counter())
        return ends

    with watch("prefill"):
        start = time.perf_counter()
        prefill = run(1)[-1] - start
    if outputs == 1:
        return prefill, None
    # The prompts are cached now but for their last pages. Those take the first steps, which are not counted.
    with watch("decode"):
        ends = run(outputs)
    full = ends[len(ends) - outputs : outputs]
    return prefill, (full[-1] - full[0]) / (len(full) - 1) if len(full) > 1 else None


def _require_room(runner: Runner, batch: int, inputs: int, outputs: int) -> None:
    capacity, length = runner.capacity, inputs + outputs
    if length > capacity.max_model_len:
        raise SetupError(
            f"--input {inputs} and --output {outputs} pass the context of {capacity.max_model_len}"
        )
    pages = capacity.groups.peak(length, capacity.longest_chunk, capacity.page_size)
    most = min(capacity.max_running, capacity.pages // pages)
    if batch > most:
        raise SetupError(f"--batch {batch} does not fit: the worker runs {most} requests of {length} tokens")


def _profile(runner: Runner, folder: Path, batch: int, inputs: int, outputs: int) -> None:
    name = f"batch{batch}-input{inputs}-output{outputs}"
    run_batch(runner, batch, inputs, outputs, lambda phase: trace_to(folder / f"{name}-{phase}.json.gz"))


def _check(runner: Runner, model: str) -> int:
    capacity, rng = runner.capacity, random.Random(0)
    outputs = min(24, capacity.max_model_len // 2)
    lengths = sorted({min(length, capacity.max_model_len - outputs) for length in CHECK_LENGTHS})
    prompts = [rng.choices(range(capacity.vocab_size), k=length) for length in lengths]
    # Their lengths differ, so the batch shrinks to one request.
    limits = [max(1, outputs - 4 * i) for i in range(len(prompts))]
    errors = accuracy.compare(runner, model_folder(model, weights=True), prompts, limits)
    print(errors)
    if not errors.acceptable:
        print("tandem: the logits are further from fp32 than transformers' own", file=sys.stderr)
    return 0 if errors.acceptable else 1


def _row(
    parts: Parts,
    ceilings: Ceilings,
    batch: int,
    inputs: int,
    outputs: int,
    prefill: float,
    step: float | None,
) -> dict[str, Any]:
    row: dict[str, Any] = {"batch": batch, "input": inputs, "output": outputs}
    phases = (("prefill", prefill, 0, inputs), ("decode", step, inputs + outputs // 2, 1))
    for phase, seconds, start, count in phases:
        limit = step_limit(parts, ceilings, batch, start, count)
        row[f"{phase}_ms"] = seconds and round(seconds * 1e3, 3)
        row[f"{phase}_tok_s"] = seconds and round(batch * count / seconds)
        row[f"{phase}_limit_ms"], row[f"{phase}_bound"] = round(limit.seconds * 1e3, 3), limit.bound
    return row


def _print_table(rows: list[dict[str, Any]], ceilings: Ceilings) -> None:
    caption = f"Measured: {ceilings.bytes_a_second / 1e9:,.0f} GB/s, {ceilings.flops / 1e12:,.2f} TFLOP/s."
    table = Table(
        *(key.replace("_tok_s", " tok/s").replace("_", " ") for key in rows[0]), caption=caption, box=None
    )
    for row in rows:
        table.add_row(*("-" if value is None else str(value) for value in row.values()))
    Console(width=max(120, Console().width)).print(table)
