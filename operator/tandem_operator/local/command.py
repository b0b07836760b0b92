"""Serve a model on this machine: a router and its workers, with no cluster."""

import argparse
import importlib.util
from pathlib import Path

from pydantic import ValidationError

from tandem.config.adapters import adapters_from, add_lora_flag, read_adapter_config
from tandem.config.engine import EngineSettings, Role
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags
from tandem.config.keys import add_key_flags, keys_from
from tandem.config.router import RouterSettings
from tandem.config.service import PVC_SCHEME, PoolSpec, ServiceSpec
from tandem.config.sharding import Sharding

COUNT_FLAGS: dict[Role, str] = {"mixed": "workers", "prefill": "prefill", "decode": "decode"}


def main(argv: list[str]) -> int:
    from tandem_operator.local.supervisor import serve

    args = parser().parse_args(argv)
    spec, keys = spec_from(args), keys_from(args)
    if not importlib.util.find_spec("torch"):
        raise SetupError(
            "workers need torch: install Tandem with its cpu or gpu extra, as in `pip install '.[gpu]'`"
        )
    serve(spec, args.host, args.port, keys, _adapters(args, spec))
    return 0


def parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a later flag began the same way.
    parser = argparse.ArgumentParser(
        prog="tandem serve",
        usage="%(prog)s (MODEL | -f FILE) [flags]",
        description=__doc__,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    add("-f", "--file", type=Path, help="An InferenceService in YAML. MODEL and flags override it.")
    add("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    add("--port", type=int, default=8000, help="The port to listen on; 0 takes a free one. Default: 8000.")
    add("--workers", type=int, metavar="N", help="Mixed workers. Default: one, if there are no others.")
    add("--prefill", type=int, metavar="N", help="Workers that compute prompts.")
    add("--decode", type=int, metavar="N", help="Workers that fetch a prompt's pages and generate.")
    add_lora_flag(parser)
    add_flags(parser, EngineSettings, "engine")
    add_flags(parser, RouterSettings, "router")
    add_key_flags(parser)
    return parser


def spec_from(args: argparse.Namespace) -> ServiceSpec:
    """The service that the file describes, with the flags laid over it."""
    if not 0 <= args.port <= 65535:
        raise SetupError(f"--port must be from 0 to 65535, not {args.port}")
    spec = _base_spec(args.file, args.model)
    counts = {role: n for role, name in COUNT_FLAGS.items() if (n := getattr(args, name)) is not None}
    pools = {role: pool for role in COUNT_FLAGS if (pool := getattr(spec, role)) is not None}
    for role, count in counts.items():
        if not 0 <= count <= 1024:
            raise SetupError(f"--{COUNT_FLAGS[role]} must be from 0 to 1024, not {count}")
        fixed = {"min_replicas": count, "max_replicas": count}
        pools[role] = pools.get(role, PoolSpec()).model_copy(update=fixed)
    # Flags go into each pool's own settings, since those win over `spec.engine`.
    changes: dict[str, object] = {
        role: pool.model_copy(update={"engine": from_flags(EngineSettings, args, pool.engine)})
        for role, pool in (pools or spec.pools()).items()
    }
    router = from_flags(RouterSettings, args, spec.router.settings())
    changes["router"] = spec.router.model_copy(update=router.model_dump(exclude_unset=True))
    spec = spec.model_copy(update=changes)
    _check(spec)
    return spec


def _adapters(args: argparse.Namespace, spec: ServiceSpec) -> dict[str, str]:
    paths = {adapter.name: adapter.path for adapter in spec.adapters} | adapters_from(args)
    for name, path in paths.items():
        if name == (spec.router.served_model_name or spec.model):
            raise SetupError(f"--lora {name}: that is the name of the base model")
        read_adapter_config(path)
    return paths


def _base_spec(file: Path | None, model: str | None) -> ServiceSpec:
    try:
        named = None if model is None else ServiceSpec.model_validate({"model": model})
    except ValidationError:
        raise SetupError(f"MODEL must be a hub id such as Qwen/Qwen3-8B or a folder, not {model!r}") from None
    if file:
        from tandem_operator.local.service_file import read_service

        spec = read_service(file).spec
        return spec.model_copy(update={"model": named.model}) if named else spec
    if not named:
        raise SetupError("name a model, as in `tandem serve Qwen/Qwen3-8B`, or a service file with -f")
    if named.model.endswith((".yaml", ".yml")) and not Path(named.model).is_dir():
        raise SetupError(f"{named.model} is not a model: to serve a service file, put -f before it")
    return named


def _check(spec: ServiceSpec) -> None:
    """Refuse what cannot work here, before anything starts."""
    if spec.model.startswith(PVC_SCHEME):
        raise SetupError(f"{spec.model} exists only in a cluster: give a hub id or a folder as MODEL")
    roles = {role for role, pool in spec.pools().items() if pool.min_replicas}
    if not roles:
        raise SetupError("the service has no worker: set --workers, or a pool's minReplicas, to 1 or more")
    if spec.router.split == "always" and ("prefill" not in roles or len(roles) == 1):
        raise SetupError("--split always needs a prefill and a decode worker: add --prefill 1 --decode 1")
    for engine in map(spec.engine_of, roles):
        Sharding.of(engine)
        if engine.kv_tokens and engine.max_model_len and engine.kv_tokens < engine.max_model_len:
            raise SetupError(
                f"--kv-tokens ({engine.kv_tokens}) cannot hold one request of --max-model-len "
                f"({engine.max_model_len}): raise the first or lower the second"
            )
