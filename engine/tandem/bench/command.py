"""Time any OpenAI endpoint on standard workloads, your own prompts or a trace."""

import argparse
import importlib.util
import math
import os
import re
import time
from pathlib import Path
from urllib.parse import urlsplit

from tandem.bench.workloads import FIRST_TOKEN, VARIANTS, VOCAB, WORKLOADS
from tandem.config.errors import SetupError

DEFAULT_WORKLOADS = ["single", "chat", "prefill", "agents"]
SOURCES = {"workloads": "the standard workloads", "prompts": "--prompts", "trace": "--trace"}
# Flags that mean something for some sources of requests only.
APPLIES_TO = {
    "variant": ["workloads"],
    "max_tokens": ["prompts"],
    "chat": ["prompts"],
    "speed": ["trace"],
    "concurrency": ["workloads", "prompts"],
    "rate": ["workloads", "prompts"],
    "seed": ["workloads", "trace"],
    "vocab": ["workloads", "trace"],
}


def main(argv: list[str]) -> int:
    if "--one-batch" in argv:
        if not importlib.util.find_spec("torch"):
            raise SetupError("--one-batch runs the model, and needs torch: install Tandem's gpu or cpu extra")
        from tandem.bench import one_batch

        return one_batch.main([word for word in argv if word != "--one-batch"])
    args = parse(argv)
    from tandem.bench.session import benchmark

    return benchmark(args)


def parse(argv: list[str]) -> argparse.Namespace:
    """The checked arguments, with their defaults. What can be refused is refused before any request."""
    args = _parser().parse_intermixed_args(argv)
    given = [source for source in SOURCES if getattr(args, source)] or ["workloads"]
    if len(given) > 1:
        raise SetupError(f"choose one of {' and '.join(SOURCES[source] for source in given)}")
    for name, sources in APPLIES_TO.items():
        if getattr(args, name) is not None and given[0] not in sources:
            uses = " or ".join(SOURCES[source] for source in sources)
            raise SetupError(f"--{name.replace('_', '-')} works only with {uses}")
    if args.concurrency and args.rate:
        raise SetupError("choose one of --concurrency and --rate")
    for name in args.workloads:
        if name not in WORKLOADS:
            raise SetupError(
                f"no workload {name!r}: choose from {', '.join(WORKLOADS)}, or use --prompts FILE"
            )
    if args.vocab and args.vocab <= FIRST_TOKEN:
        raise SetupError(f"--vocab must be above {FIRST_TOKEN}, the first token id that prompts use")
    if args.plot:
        _check_plot(args.plot)
    args.api_key = (args.api_key or "").strip()
    if not (args.api_key.isascii() and args.api_key.isprintable()):
        raise SetupError("--api-key must be printable ASCII")
    args.workloads = args.workloads or DEFAULT_WORKLOADS
    args.variant = args.variant or "greedy"
    args.vocab = args.vocab or VOCAB
    args.max_tokens = args.max_tokens or 128
    args.seed = time.time_ns() if args.seed is None else args.seed
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tandem bench",
        description=__doc__,
        epilog="To time a model with no server, see `tandem bench --one-batch --help`.",
    )
    parser.add_argument(
        "url", type=base_url, metavar="URL", help="The server, such as http://127.0.0.1:8000."
    )
    add = parser.add_argument_group("requests").add_argument
    names = f"Any of {', '.join(WORKLOADS)}. Default: {' '.join(DEFAULT_WORKLOADS)}."
    add("workloads", nargs="*", metavar="WORKLOAD", help=names)
    add("--prompts", type=Path, metavar="FILE", help="Your own prompts: lines of text, or JSON Lines.")
    add("--trace", type=Path, metavar="FILE", help="A trace in Azure's or Mooncake's format.")
    add("--requests", type=count, metavar="N", help="Send only the first N.")
    add("--variant", choices=VARIANTS, help="Fields to add to a workload's requests. Default: greedy.")
    add("--max-tokens", type=count, metavar="N", help="For prompts that set no limit. Default: 128.")
    add("--chat", action="store_const", const=True, help="Send each text prompt as a user's message.")
    add("--seed", type=int, help="Picks random prompts' tokens, never their lengths. Default: the clock.")
    add("--vocab", type=count, metavar="N", help=f"Random token ids stay below N. Default: {VOCAB}.")
    add = parser.add_argument_group("load", "A list such as 1,8,64 makes a run for each value.").add_argument
    add("--concurrency", type=counts, metavar="N", help="Requests at once. Default: the workload's, or 16.")
    add("--rate", type=amounts, metavar="R", help="Requests a second, at random times, answered or not.")
    add("--speed", type=amounts, metavar="X", help="Replay a trace X times as fast. Default: 1.")
    add = parser.add_argument_group("server").add_argument
    add("--model", help="The model to ask for. Default: the first that the server lists.")
    add("--api-key", help="Sent as a bearer token.")
    add("--timeout", type=duration, default=600.0, metavar="TIME", help="For one request. Default: 600s.")
    add = parser.add_argument_group("results").add_argument
    add("--slo-ttft", type=duration, metavar="TIME", help="For goodput: limit on the first token, as 500ms.")
    add("--slo-tpot", type=duration, metavar="TIME", help="For goodput: limit on each later token, as 30ms.")
    add("--json", action="store_true", help="Print a line of JSON for each run, instead of the table.")
    add("--plot", type=Path, metavar="FILE", help="Draw latency against throughput, as .png, .svg or .pdf.")
    return parser


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise SetupError(f"--plot {path}: cannot write a file there")
    if not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib: install it, or Tandem's plot extra")


def base_url(text: str) -> str:
    """OpenAI's base URL from a server's address, from its base URL, or from the URL of one of its routes."""
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    path = re.sub(r"(/chat/completions|/completions|/models)?/*$", "", url.path)
    return f"{url.scheme}://{url.netloc}{path if re.search(r'/v[0-9]', path) else path + '/v1'}"


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(word) for word in text.split(",")]


def amounts(text: str) -> list[float]:
    values = [float(word) for word in text.split(",")]
    if not all(0 < value < math.inf for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, or a list of them")
    return values


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m)", text)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time with a unit, such as 500ms or 2s")
    return float(match[1]) * {"ms": 1e-3, "s": 1, "m": 60}[match[2]]
