"""Checkpoints in each quantised format, each beside an unquantised one with the weights it stands for.

A writer takes a matrix, and returns the tensors that store it and the weights that its format's library reads
back from them.
"""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

MATRICES = re.compile(r"model\.layers\..*(proj|proj_with_mqa|\.w\d)\.weight")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def write_pair(source, root, quantization_config, writer, matrices=MATRICES):
    """Returns the two folders."""
    stored, exact = {}, load_file(source / "model.safetensors")
    for name, weight in exact.items():
        if matrices.fullmatch(name):
            tensors, exact[name] = writer(weight.float())
            stored |= {name.removesuffix(".weight") + suffix: held for suffix, held in tensors.items()}
        else:
            stored[name] = weight
    for folder, tensors in ((root / "quantised", stored), (root / "exact", exact)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        whole = {name: held.clone(memory_format=torch.contiguous_format) for name, held in tensors.items()}
        save_file(whole, folder / "model.safetensors", {"format": "pt"})
    edit_config(root / "quantised", quantization_config=quantization_config)
    return root / "quantised", root / "exact"


def _extremes(weight, height, group):
    """The least and the greatest weight of each block."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group, 0, -len(weight) % height))
    blocks = padded.unflatten(1, (-1, group)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compressed(layout, inputs=None, **weights):
    """The config and the writer for one of compressed-tensors' schemes."""
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(**weights), input_activations=inputs
    )
    args, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)

    def writer(weight):
        height, group = args.block_structure or (1, args.group_size or weight.shape[1])
        low, high = weight.aminmax() if args.strategy == "tensor" else _extremes(weight, height, group)
        scale, zero = calculate_qparams(low, high, args)
        stored = compressor.compress(
            {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return {f".{name}": held for name, held in stored.items()}, compressor.decompress(stored, scheme)[
            "weight"
        ]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, writer


def fp8_blocks():
    """As DeepSeek and Qwen publish them."""
    _, compress = compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128])

    def writer(weight):
        stored, exact = compress(weight)
        return {".weight": stored[".weight"], ".weight_scale_inv": stored[".weight_scale"]}, exact

    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    return config, writer


def fp8_tensors():
    _, compress = compressed("float-quantized", type="float", strategy="tensor")

    def writer(weight):
        stored, exact = compress(weight)
        return stored | {
            ".weight_scale": stored[".weight_scale"].reshape(()),
            ".input_scale": torch.ones(()),
        }, exact

    return {"quant_method": "fp8", "activation_scheme": "static"}, writer


def _nearest(weight, bits, group, symmetric):
    """Numbers from 0 up, and each group's scale and zero."""
    (low, high), top = _extremes(weight, 1, group), 2**bits - 1
    scales = (2 * torch.maximum(high, -low) / top if symmetric else (high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    of = torch.arange(weight.shape[1]) // group
    numbers = (weight / scales[:, of] + zeros[:, of]).round().clamp(0, top)
    return numbers, scales, zeros, (numbers - zeros[:, of]) * scales[:, of]


def _words(numbers, bits):
    """Along each row, from the low end up."""
    return pack_to_int32((numbers - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    config = {"quant_method": "gptq", **locals()}

    def writer(weight):
        inputs = weight.shape[1]
        order, group = torch.arange(inputs), group_size if group_size > 0 else inputs
        if desc_act:  # matrices that read the same inputs get the same order
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        numbers, scales, zeros, exact = _nearest(weight[:, order], bits, group, sym)
        return {
            ".qweight": _words(numbers[:, order.argsort()], bits).t(),
            ".qzeros": _words(zeros.t() - int(checkpoint_format == "gptq"), bits),
            ".scales": scales.t().half(),
            ".g_idx": (order.argsort() // group).int(),
        }, exact[:, order.argsort()]

    return config, writer


def compressed_ordered():
    """As compressed-tensors wrote an activation order, until it dropped them."""
    config, compress = compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def writer(weight):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        stored, exact = compress(weight[:, order])
        numbers = unpack_from_int32(stored[".weight_packed"], 4, weight.shape)[:, order.argsort()]
        stored |= {".weight_packed": pack_to_int32(numbers, 4), ".weight_g_idx": order.argsort().int() // 32}
        return stored, exact[:, order.argsort()]

    return config, writer


def awq(group_size=32):
    """compressed-tensors reads it back."""

    def writer(weight):
        numbers, scales, zeros, _ = _nearest(weight, 4, group_size, False)
        qweight, qzeros = (
            _words(held.t().unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
            for held in (numbers, zeros)
        )
        numbers, zeros = AutoAWQConverter.reverse_awq_order(
            *AutoAWQConverter.unpack_awq(qweight, qzeros, 4), 4
        )
        of = torch.arange(weight.shape[1]) // group_size
        exact = ((numbers & 15) - (zeros & 15)[of]).t() * scales[:, of]
        return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales.t().half()}, exact

    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
    }, writer


def mxfp4():
    """Random experts, as transformers reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def writer(weight):
        count, inputs, outputs = weight.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()

    return {"quant_method": "mxfp4"}, writer, re.compile(r".*experts\.(gate_up|down)_proj")


def fp8_at_load(weight):
    return compressed("float-quantized", type="float", strategy="channel")[1](weight)


def torchao_at_load(bits):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerAxis, PerGroup, quantize_

    def writer(weight):
        linear = torch.nn.Linear(1, 1, bias=False)
        linear.weight = torch.nn.Parameter(torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128)))
        how = (torch.int4, PerGroup(128), MappingType.ASYMMETRIC) if bits == 4 else (torch.int8, PerAxis(0))
        quantize_(linear, IntxWeightOnlyConfig(*how))
        return {}, linear.weight.dequantize()[:, : weight.shape[1]]

    return writer


def gguf_blocks(weight, kind):
    """The `gguf` package writes no K-quants, so those are random bytes with scales of a sensible size."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(weight, kind)
    random, size = np.random.default_rng(int(abs(weight.flat[0]) * 1e6)), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = random.integers(256, size=(weight.size // 256, size), dtype=np.uint8)
    scales = blocks[
        :, {"Q2_K": slice(80, 84), "Q3_K": slice(108, 110), "Q6_K": slice(208, 210)}.get(kind.name, slice(4))
    ]
    factors = random.uniform(0.5, 1, (len(blocks), 1)) * [1, {"Q2_K": 1.5, "Q5_K": 15.5}.get(kind.name, 7.5)]
    for _ in range(2):
        scales[:] = factors[:, : scales.shape[1] // 2].astype(np.float16).view(np.uint8)
        factors *= weight.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*weight.shape[:-1], -1)


def add_vocabulary(writer, folder, rule):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids := tokenizer["model"]["vocab"] | added, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_chat_template(settings.get("chat_template") or (folder / "chat_template.jinja").read_text())


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(source, root, kind_of, rule="gpt-2", floats=()):
    """As llama.cpp's converter would. `kind_of` names a matrix's type from its name in the file."""
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config, exact = AutoConfig.from_pretrained(source), load_file(source / "model.safetensors")
    architecture, rope = config.model_type.replace("_", ""), config.rope_parameters
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer = gguf.GGUFWriter(root / "model.gguf", architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        usual = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (usual / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    elif rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    for key, value in floats:
        writer.add_float32(f"{architecture}.{key}", value)
    if architecture == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    add_vocabulary(writer, source, rule)

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, stacks = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers), {}
    for name in sorted(exact, key=lambda name: (len(name), name)):
        theirs = names.get_name(re.sub(r"experts\.\d+", "experts", name), try_suffixes=(".weight", ".bias"))
        stacks.setdefault(theirs, []).append(name)
    for theirs, ours in stacks.items():
        weight = torch.stack([exact[name] for name in ours]).float()
        rows = torch.arange(weight.shape[1])
        if architecture == "llama" and re.search(r"attn_[qk]\.", theirs):
            rows = rows.view(-1, 2, head_dim // 2).transpose(1, 2).flatten()
        kind = gguf.GGMLQuantizationType[
            kind_of(theirs) if weight.dim() > 2 and "inp" not in theirs else "F32"
        ]
        blocks = gguf_blocks(weight[:, rows].numpy(), kind)
        writer.add_tensor(theirs, blocks if "exps" in theirs else blocks[0], raw_dtype=kind)
        exact |= zip(ours, torch.tensor(gguf.dequantize(blocks, kind))[:, rows.argsort()], strict=True)
    finish(writer)
    shutil.copytree(source, root / "exact", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(
        {name: held.clone() for name, held in exact.items()},
        root / "exact/model.safetensors",
        {"format": "pt"},
    )
    return root / "model.gguf", root / "exact"
