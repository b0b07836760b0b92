"""What a `quantization_config` means: for each method, the scheme of a matrix by its name.

The tensors that a checkpoint has say which matrices are quantised, since configs' lists of exceptions are
often incomplete. The config says how.
"""

import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from tandem.config.errors import SetupError
from tandem.layers.formats.gguf_blocks import BLOCKS, Gguf
from tandem.layers.formats.quantized import SchemeOf
from tandem.layers.formats.safetensors_schemes import Awq, Bytes, Gptq, Mxfp4, PackQuantized
from tandem.layers.formats.scheme import Scheme
from tandem_kernels.quantized.packed import Code

Names = Container[str]  # of the checkpoint's tensors


class Fp8Config(BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    weight_scale_semantics: Literal["inverse"] | None = None


class GptqModelConfig(BaseModel):
    """What GPTQModel adds to the configs of GPTQ and AWQ."""

    dynamic: dict[str, dict[str, Any]] | None = None  # other settings, for the names that match a pattern
    rotation: None = None  # it would need a Hadamard transform of inputs in each step


class GptqConfig(GptqModelConfig):
    bits: Literal[4, 8]
    group_size: int = Field(-1, ge=-1)
    desc_act: bool = False
    static_groups: bool = False
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )


class AwqConfig(GptqModelConfig):
    """The zeros are stored, and so are read, even if `zero_point` is false."""

    bits: Literal[4] = 4
    group_size: int = Field(128, ge=-1)
    version: Literal["gemm", "GEMM"] = "gemm"


class GgufConfig(BaseModel):
    kinds: dict[str, str]  # as `weights.gguf` writes them


class Rounding(BaseModel):
    """compressed-tensors' account of weights or inputs."""

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token"] | None = None
    group_size: int | None = Field(None, ge=-1)
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class ConfigGroup(BaseModel):
    targets: list[str]
    weights: Rounding | None = None
    input_activations: Rounding | None = None
    format: str | None = None


class CompressedConfig(BaseModel):
    config_groups: dict[str, ConfigGroup]
    format: str
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = Field(None, max_length=0)


def _fp8(raw: dict[str, Any], names: Names) -> SchemeOf:
    config = Fp8Config(**raw)
    (height, group), divides = config.weight_block_size or (1, 0), bool(config.weight_scale_semantics)

    def scheme_of(name: str) -> Scheme | None:
        found = next(
            (suffix for suffix in ("weight_scale_inv", "weight_scale") if f"{name}.{suffix}" in names), None
        )
        return Bytes("fp8", group, height, rounds=True, scale_name=found, divides=divides) if found else None

    return scheme_of


def _gptq(raw: dict[str, Any]) -> Scheme:
    config = GptqConfig(**raw)
    group = max(0, config.group_size)
    return Gptq(
        "int4" if config.bits == 4 else "int8",
        group,
        has_offsets=not config.sym,
        ordered=config.desc_act and group > 0 and not config.static_groups,
        zero_shortfall=int(config.checkpoint_format == "gptq"),
    )


def _awq(raw: dict[str, Any]) -> Scheme:
    return Awq("int4", max(0, AwqConfig(**raw).group_size), has_offsets=True)


def _by_pattern(
    scheme_for: Callable[[dict[str, Any]], Scheme], raw: dict[str, Any], names: Names
) -> SchemeOf:
    """The first pattern that matches wins. Those with "-:" name the matrices that are not quantised."""
    usual = scheme_for(raw)
    patterns = [
        (re.compile(pattern.removeprefix("+:")), scheme_for(raw | changes | {"dynamic": None}))
        for pattern, changes in (raw.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]

    def scheme_of(name: str) -> Scheme | None:
        matching = (scheme for pattern, scheme in patterns if pattern.match(name))
        return next(matching, usual) if f"{name}.qweight" in names else None

    return scheme_of


def _mxfp4(raw: dict[str, Any], names: Names) -> SchemeOf:
    return lambda name: Mxfp4("fp4", 32) if ".experts." in name and f"{name}_blocks" in names else None


def _gguf(raw: dict[str, Any], names: Names) -> SchemeOf:
    return {name: Gguf.of(kind) for name, kind in GgufConfig(**raw).kinds.items() if kind in BLOCKS}.get


def _compressed_tensors(raw: dict[str, Any], names: Names) -> SchemeOf:
    config = CompressedConfig(**raw)
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise SetupError(f"the checkpoint's weights are stored as {sparse!r:.80}, which is not supported")
    schemes = {
        target: _compressed(group.format or config.format, group.weights, group.input_activations)
        for group in config.config_groups.values()
        if group.weights
        for target in group.targets
    }
    patterns = [(re.compile(target[3:]), scheme) for target, scheme in schemes.items() if target[:3] == "re:"]

    def scheme_of(name: str) -> Scheme | None:
        if f"{name}.weight_scale" not in names:
            return None
        # As its library has it, a name comes before a pattern, and a pattern before a class.
        matching = (scheme for pattern, scheme in patterns if pattern.match(name))
        return schemes.get(name) or next(matching, schemes.get("Embedding" if "embed" in name else "Linear"))

    return scheme_of


def _compressed(layout: str, weights: Rounding, inputs: Rounding | None) -> Scheme:
    height, group = weights.block_structure or (1, max(0, weights.group_size or 0))
    kind, uneven = (weights.type, weights.num_bits), not weights.symmetric
    code: Code = "fp8" if weights.type == "float" else "int4" if weights.num_bits == 4 else "int8"
    rounds = inputs is not None and (inputs.type, inputs.num_bits) == kind and code != "int4"
    if layout == "pack-quantized" and weights.type == "int":
        ordered = group > 0 and weights.actorder in (True, "group", "dynamic")
        return PackQuantized(code, group, height, uneven, ordered, rounds and not ordered)
    if layout in ("float-quantized", "int-quantized", "naive-quantized") and weights.num_bits == 8:
        return Bytes(code, group, height, uneven, rounds=rounds)
    raise SetupError(
        f"compressed-tensors' {layout!r:.80} in {weights.type}{weights.num_bits} is not supported; "
        "int4 and int8 as pack-quantized are, and int8 and float8 unpacked"
    )


METHODS: dict[str, Callable[[dict[str, Any], Names], SchemeOf]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "awq": partial(_by_pattern, _awq),
    "gptq": partial(_by_pattern, _gptq),
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "gguf": _gguf,
}


def read_method(raw: Any, names: Names) -> tuple[str, SchemeOf]:
    method = raw.get("quant_method", "an unknown method") if isinstance(raw, dict) else raw
    if not isinstance(raw, dict) or not isinstance(method, str) or method not in METHODS:
        raise SetupError(
            f"the checkpoint is quantised with {method!s:.80}, which is not supported; "
            f"these are: {', '.join(METHODS)}"
        )
    try:
        return method, METHODS[method](raw, names)
    except ValidationError as error:
        first = error.errors()[0]
        found = "missing" if first["type"] == "missing" else f"{first['input']!r:.80}"
        problem = f"{'.'.join(map(str, first['loc']))} is {found} ({first['msg']})"
    except re.error as error:
        problem = f"the target {error.pattern!r:.80} is no pattern ({error})"
    raise SetupError(f"the checkpoint is quantised with a kind of {method} that is not supported: {problem}")
