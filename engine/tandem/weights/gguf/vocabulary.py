"""The tokenizer in a GGUF file's metadata. transformers reads it only beside torch, which routers lack."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_NORMAL, _UNKNOWN, _CONTROL, _ADDED = 1, 2, 3, 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file only names the rule by which its text is cut into words.
_LLAMA3, _QWEN = ("llama3", "llama-v3", "llama-bpe"), ("qwen2", "deepseek-r1-qwen")
_RULES = (*_LLAMA3, *_QWEN, "smollm", "gpt-2")


def tokenizer_of(metadata: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """With its tokenizer_config.json. Raises `ValueError`, or `KeyError` with what the file lacks."""
    kind, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    roles = own.get("token_type") or [_NORMAL] * len(tokens)
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its kind of tokenizer, {kind:.80}, is not supported; gpt2 and llama are")
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = _byte_pairs(own, ids) if kind == "gpt2" else _sentencepiece(own, ids, roles)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=role != _ADDED, normalized=False)
            for token, role in zip(tokens, roles, strict=True)
            if role in (_UNKNOWN, _CONTROL, _ADDED)
        ]
    )
    config = {f"{end}_token": tokens[own[key]] for end in ("bos", "eos") if (key := f"{end}_token_id") in own}
    if own.get("add_bos_token", kind == "llama" or own.get("pre") in _LLAMA3):
        first = {"id": "bos", "ids": [own["bos_token_id"]], "tokens": [config["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [first])
    if template := metadata.get("tokenizer.chat_template"):
        config["chat_template"] = template
    return tokenizer, config | {"tokenizer_class": "PreTrainedTokenizerFast"}


def end_tokens(metadata: dict[str, Any]) -> list[int]:
    """A file names one end, and llama.cpp knows the others of a turn or a text by their spelling."""
    spellings = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
    named = [metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    named += [number for number, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in spellings]
    return [number for number in dict.fromkeys(named) if number is not None]


def _byte_pairs(own: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    if (rule := own.get("pre", "none given")) not in _RULES:
        raise ValueError(f"its pre-tokenizer, {rule:.80}, is not supported; these are: {', '.join(_RULES)}")
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", [])]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in _LLAMA3))
    steps: list[Any] = []
    if rule == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif rule != "gpt-2":
        words = _WORDS.replace("DIGITS", r"\p{N}{1,3}" if rule in _LLAMA3 else r"\p{N}")
        steps.append(pre_tokenizers.Split(Regex(words), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule in ("smollm", "gpt-2")))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if rule in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(own: dict[str, Any], ids: dict[str, int], roles: list[int]) -> Tokenizer:
    """Two pieces merge if they make a third, and the third with the best score comes first."""
    scores, pieces = own["scores"], {token for token, number in ids.items() if roles[number] == _NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    spaced = own.get("add_space_prefix", True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if spaced else "never", split=False
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if spaced else steps)
    return tokenizer
