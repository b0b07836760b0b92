"""How much each quantised format changes a model's perplexity, as Tandem's engine scores a text.

    python benchmarks/perplexity.py MODEL [--text FILE] [--tokens N] [FORMAT | CHECKPOINT ...]

It writes the model in each format with the tests' writers, so it needs the test extra and a model in one
safetensors file. They round to the nearest value with no calibration, which published checkpoints improve on.
K-quants are tried only if named. They need llama.cpp's `llama-quantize`, and widths in multiples of 256.
So is mxfp4, which needs a Granite model with experts.
A CHECKPOINT is a folder or a GGUF file that another tool has made from MODEL, and is scored as it is.
The default text is from the Python language reference (Python Software Foundation), which Python ships.
"""

import argparse
import math
import pydoc_data.topics
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "engine" / "tests"))

import quantized_models as formats
from option_runs import Ask, run
from tandem.api.tokenizer import Tokenizer
from tandem.config.engine import EngineSettings
from tandem.layers.formats import methods, packing
from tandem.layers.formats.safetensors_schemes import Mxfp4
from tandem.protocol.options import Options, read_logprobs
from tandem.runner.build import load_runner
from tandem.weights.source import model_folder
from tandem.worker.engine import Engine

WINDOW = 512
TOPICS = ("execmodel", "objects", "exceptions", "booleans", "truth", "calls")
GRANITE_EXPERTS = ("input_linear", "output_linear")
Write = Callable[[Path, Path], Path]  # from the model's folder and an empty one to what is served


def safetensors(describe: Callable[..., Any], *arguments: Any, **named: Any) -> Write:
    return lambda source, root: formats.write_pair(source, root, *describe(*arguments, **named))[0]


def ready_made(checkpoint: Path) -> Write:
    return lambda source, root: checkpoint


def gguf(kind: str) -> Write:
    """The embedding stays in Q8_0, as llama.cpp keeps a tied one finer than the layers."""
    return lambda source, root: formats.write_gguf(
        source, root, lambda name: "Q8_0" if "embd" in name else kind, "smollm"
    )[0]


def k_quant(mixture: str) -> Write:
    def write(source: Path, root: Path) -> Path:
        whole, file = formats.write_gguf(source, root, lambda _: "F16", "smollm")[0], root / f"{mixture}.gguf"
        subprocess.run(["llama-quantize", whole, file, mixture], check=True, capture_output=True)
        return file

    return write


def mxfp4(source: Path, root: Path) -> Path:
    """Granite's experts, rounded by torchao and laid out as gpt-oss's, where gate and up rows alternate."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    stored = load_file(source / "model.safetensors")
    stacks = [name[: -len(".weight")] for name in stored if name.split(".")[-2] in GRANITE_EXPERTS]
    if not stacks:
        sys.exit("mxfp4 needs a Granite model with experts")
    for name in stacks:
        weight = stored.pop(f"{name}.weight").float()
        if name.endswith("input_linear"):
            weight = torch.stack(weight.chunk(2, 1), 2).flatten(1, 2)
        scales, codes = to_mx(weight, torch.float4_e2m1fn_x2, 32)
        stored[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(2, (-1, 16))
        stored[f"{name}_scales"] = scales.view(torch.uint8)
    folder = shutil.copytree(source, root / "mxfp4", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(stored, folder / "model.safetensors")
    formats.edit_config(folder, quantization_config={"quant_method": "granite-mxfp4"})
    # The engine looks for MXFP4 only under gpt-oss's names.
    methods.METHODS["granite-mxfp4"] = lambda raw, names: dict.fromkeys(stacks, Mxfp4("fp4", 32)).get
    return folder


# A writer or engine settings. With each, whether a GPU rounds the inputs too.
FORMATS: dict[str, tuple[Write | dict[str, Any], bool]] = {
    "fp8-cache": ({"kv_cache_dtype": "fp8"}, False),
    "fp8": ({"quantization": "fp8"}, True),
    "fp8-blocks": (safetensors(formats.fp8_blocks), True),
    "fp8-tensors": (safetensors(formats.fp8_tensors), True),
    "int8": ({"quantization": "int8"}, False),
    "w8a8-int8": (safetensors(formats.compressed, "int-quantized", strategy="channel"), True),
    "int4": ({"quantization": "int4"}, False),
    "w4a16": (
        safetensors(formats.compressed, "pack-quantized", num_bits=4, strategy="group", group_size=64),
        False,
    ),
    "gptq": (safetensors(formats.gptq, group_size=64), False),
    "awq": (safetensors(formats.awq, 64), False),
    "q8_0": (gguf("Q8_0"), False),
    "q4_0": (gguf("Q4_0"), False),
}
USUAL = list(FORMATS)
FORMATS |= {name: (k_quant(name), False) for name in ("q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k")}
FORMATS["mxfp4"] = mxfp4, False


def perplexity(model: Path, tokens: list[int], rounds: bool = False, **chosen: Any) -> float:
    """In fp32 on the CPU. With `rounds`, the reference kernels round inputs as a GPU's do."""
    settings = EngineSettings(
        device="cpu", kv_tokens=8 * WINDOW, step_tokens=4 * WINDOW, max_running=8, **chosen
    )
    with mock.patch.object(packing, "rounding_pays", return_value=rounds):
        runner = load_runner(str(model), settings, lambda _: None)
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]
    asks = run(Engine(runner), [Ask(window, 0, Options(prompt_logprobs=0)) for window in windows])
    logprobs = [read_logprobs(row).logprob for ask in asks for row in ask.results.prompt_logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("formats", nargs="*", default=USUAL, help=f"Paths, or some of: {', '.join(FORMATS)}.")
    parser.add_argument("--text", type=Path, help="A file in UTF-8.")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.formats if name not in FORMATS and not Path(name).exists()]:
        parser.error(f"no such format or checkpoint: {', '.join(unknown)}")
    source, reference = model_folder(args.model, weights=True), map(pydoc_data.topics.topics.get, TOPICS)
    text = args.text.read_text("utf-8-sig") if args.text else " ".join(" ".join(map(str, reference)).split())
    tokens = Tokenizer(source).auto.encode(text, add_special_tokens=False, verbose=False)[: args.tokens]
    if len(tokens) < 2:
        parser.error("there is no text to score")

    exact = perplexity(source, tokens)
    print(f"unquantised: {exact:.3f}, over {len(tokens)} tokens in windows of {WINDOW}", flush=True)
    for name in args.formats:
        how, rounds = FORMATS.get(name) or (ready_made(Path(name)), False)
        with tempfile.TemporaryDirectory() as root:
            model, chosen = (source, how) if isinstance(how, dict) else (how(source, Path(root)), {})
            for rounded in (False, True) if rounds else (False,):
                found = perplexity(model, tokens, rounded, **chosen)
                label = f"{name}, inputs rounded" if rounded else name
                print(f"{label}: {found:.3f} ({found / exact - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
