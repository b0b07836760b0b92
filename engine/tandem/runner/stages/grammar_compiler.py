"""From a grammar's text to a matcher, on threads beside the loop's. Compiling does not hold the GIL.

A matcher is compiled to give up early on a mask that needs much parsing, as an ambiguous grammar's do. Only a
grammar that has needed it gets a thorough one, with llguidance's own limits.
"""

from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic, thread_time
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tandem.protocol.options import MAX_GRAMMAR_SECONDS
from tandem.scheduler.task import InvalidRequest
from tandem.weights.source import read_json, tokenizer_json

COMPILING_THREADS = 4
CACHED_GRAMMARS, CACHED_BYTES = 128, 16 << 20  # bytes of their text
STALLING_SECONDS = 0.05  # one such mask, and later requests with its grammar start outside the batch
# A parser item can take 5 microseconds. Most JSON schemas need a few hundred for a mask.
QUICK = LLParserLimits(verbose_errors=False, step_max_items=4000)
THOROUGH = LLParserLimits(verbose_errors=False)


class Compiled(NamedTuple):
    matcher: LLMatcher
    thorough: bool


class Compiler:
    def __init__(self, vocabulary: Future[LLTokenizer]) -> None:
        self._vocabulary = vocabulary
        self._compiling = ThreadPoolExecutor(COMPILING_THREADS, "grammar")
        self._copying = ThreadPoolExecutor(
            1, "matcher"
        )  # so that a cached grammar never waits for a slow one
        self._cache: OrderedDict[str, Future[Compiled]] = OrderedDict()
        self._stalling: deque[int] = deque(maxlen=CACHED_GRAMMARS)  # hashes of their text

    def matcher(self, grammar: str, output: list[int], thorough: bool = False) -> Future[Compiled]:
        """A new matcher that has consumed `output`, or `InvalidRequest`. Call it from one thread."""
        cache = self._cache
        compiled = cache.pop(grammar, None)
        if compiled is None or thorough or (compiled.done() and compiled.exception()):
            deadline = monotonic() + MAX_GRAMMAR_SECONDS
            compiled = self._compiling.submit(self._compile, grammar, deadline, thorough)
        cache[grammar] = compiled
        while len(cache) > CACHED_GRAMMARS or sum(map(len, cache)) > CACHED_BYTES:
            cache.popitem(last=False)

        coming: Future[Compiled] = Future()
        threads = self._compiling if output else self._copying  # a long output may be slow to consume
        compiled.add_done_callback(lambda done: threads.submit(_copy, done, output, coming))
        return coming

    def forget(self, grammar: str) -> None:
        """For one whose matcher failed. Copies may share a lexer, and one that hit a limit stays broken."""
        self._cache.pop(grammar, None)

    def note_mask(self, grammar: str, seconds: float) -> None:
        if seconds > STALLING_SECONDS and not self.stalls(grammar):
            self._stalling.append(hash(grammar))

    def stalls(self, grammar: str) -> bool:
        return hash(grammar) in self._stalling

    def _compile(self, grammar: str, deadline: float, thorough: bool) -> Compiled:
        if monotonic() > deadline:
            raise InvalidRequest(f"the grammar did not compile within {MAX_GRAMMAR_SECONDS:g} s")
        if error := self._vocabulary.exception():
            raise InvalidRequest(f"this model's tokenizer cannot be used with grammars: {error!s:.300}")
        matcher = LLMatcher(
            self._vocabulary.result(), grammar, log_level=0, limits=THOROUGH if thorough else QUICK
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first is the dearest, and copies inherit what it built
        if gave_up(matcher) and not thorough:
            return self._compile(grammar, deadline, thorough=True)
        if matcher.is_error():
            raise InvalidRequest(f"the grammar is invalid: {problem_of(matcher)}")
        self.note_mask(grammar, timed_mask(matcher.deep_copy(), [])[1])  # as a request will find it
        return Compiled(matcher, thorough)


def gave_up(matcher: LLMatcher) -> bool:
    return "Too many items" in matcher.get_error()


def timed_mask(matcher: LLMatcher, tokens: list[int]) -> tuple[bytes, float]:
    started = thread_time()
    for token in tokens:
        matcher.consume_token(token)
    return matcher.compute_bitmask(), thread_time() - started


def _copy(compiled: Future[Compiled], output: list[int], coming: Future[Compiled]) -> None:
    try:
        matcher = compiled.result().matcher.deep_copy()
        if not all(matcher.consume_token(token) for token in output):
            raise InvalidRequest(f"the output so far does not match the grammar: {problem_of(matcher)}")
        coming.set_result(Compiled(matcher, compiled.result().thorough))
    except InvalidRequest as error:
        coming.set_exception(error)
    except BaseException as error:  # a panic in Rust is no Exception
        coming.set_exception(InvalidRequest(f"the grammar is invalid: {error!s:.300}"))


def problem_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]


class _Added(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_Added] = []


def load_vocabulary(folder: Path, vocab_size: int) -> LLTokenizer:
    """The tokenizer as llguidance wants it, with every end token that the checkpoint names."""
    text = tokenizer_json(folder)

    def setting(file: str, key: str) -> object:
        return read_json(folder / file).get(key) if (folder / file).is_file() else None

    name = setting("tokenizer_config.json", "eos_token")
    name = name.get("content") if isinstance(name, dict) else name
    added = msgspec.json.decode(text, type=_TokenizerFile).added_tokens
    named: list[object] = [token.id for token in added if token.content == name]
    for file in ("generation_config.json", "config.json"):
        value = setting(file, "eos_token_id")
        named += value if isinstance(value, list) else [value]
    ends = [token for token in named if isinstance(token, int) and 0 <= token < vocab_size]
    return LLTokenizer(text, n_vocab=vocab_size, eos_token=list(dict.fromkeys(ends)) or None)
