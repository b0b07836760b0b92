"""From a valid request and its prompts to choices. Whatever passes here, a worker can run."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from tandem.api.answer.choice import Choice
from tandem.api.answer.rich_choice import RichChoice
from tandem.api.errors import ApiError, too_long, unsupported
from tandem.api.grammar.output import Grammar
from tandem.api.offsets import Offsets
from tandem.api.parsers.message import MessageParser, Syntax
from tandem.api.schema.base import MAX_STREAMS
from tandem.api.schema.generation import Generation
from tandem.api.stops import Stops
from tandem.api.token_ids import bad_ids, packed
from tandem.api.tokenizer import Tokenizer
from tandem.protocol.adapters import Adapter
from tandem.protocol.media import Media
from tandem.protocol.messages import Sampling
from tandem.protocol.options import Options, Processor
from tandem.router.fleet import Limits
from tandem.router.results import Results
from tandem.router.stream import Stream

# Below this, dividing by the temperature overflows, and the draw is the greedy one anyway.
MIN_TEMPERATURE = 1e-5
MAX_PROMPT_LOGPROBS = 1 << 22  # numbers in one answer: a prompt of 131,072 tokens may have 31 a position


@dataclass(slots=True)
class Wishes:
    """What a route adds to the fields that all requests share."""

    param: str  # the field that holds the prompt
    default_tokens: int | None = None  # None is the rest of the context
    continues_text: bool = False  # the output joins the prompt's text
    scores_prompt: bool = False  # so an answer of no token has a use
    reports_tokens: bool = False
    rows: dict[str, int] = field(default_factory=dict)  # the fields of Options that ask for results
    syntax: Syntax | None = None
    grammar: Grammar | None = None
    media: tuple[Media, ...] = ()
    limit_param: str = ""  # the field that limits the answer, if the route has its own name for it


class Preparer:
    """Makes one request's choices."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: dict[str, Any],
        limits: Limits,
        arrived: float,
        adapter: Adapter | None = None,
    ) -> None:
        self._adapter = adapter
        self._tokenizer, self._defaults, self.limits, self._arrived = tokenizer, defaults, limits, arrived
        self.choices: list[Choice] = []
        self.grammars: list[Grammar] = []  # still to be checked
        self._prompt_logprobs = 0
        self._request: Generation | None = None

    def tokens(self, prompt: str | list[Any], add_special_tokens: bool) -> list[Any] | None:
        """None if the prompt is far too long."""
        if isinstance(prompt, list):
            return prompt
        return self._tokenizer.encode(prompt, add_special_tokens, self.limits.max_model_len)

    def add(self, request: Generation, ids: list[Any] | None, wishes: Wishes) -> None:
        """Add the `n` choices of one prompt."""
        if request.best_of not in (None, request.n):
            raise unsupported("`best_of` is not supported unless it equals `n`: leave it out", "best_of")
        if len(self.choices) + request.n > MAX_STREAMS:
            raise ApiError(f"prompts times `n` is over the limit of {MAX_STREAMS} in one request", "n")
        max_tokens = self._max_tokens(request, ids, wishes)
        assert ids
        if request is not self._request:
            self._take_settings(request)
        prompt, sampling = self._packed(ids, wishes.param), self._sampling(request)
        options = self._options(request, len(ids), max_tokens, wishes)
        for number in range(request.n):
            stream = Stream(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=replace(sampling, choice=number) if number else sampling,
                stop_tokens=self._stop_tokens,
                token_at=self._arrived,
                results=Results(options) if options else None,
                priority=request.priority,
                cache_salt=request.cache_salt,
                media=wishes.media,
                adapter=self._adapter,
            )
            self.choices.append(self._choice(request, stream, ids if wishes.continues_text else (), wishes))

    def _packed(self, ids: list[int], param: str) -> bytes:
        try:
            return packed(ids, param, self.limits)
        except ApiError:
            for text, token in self._tokenizer.added_tokens.items():
                if token >= self.limits.vocab_size and token in ids:  # as Gemma 3 1B's tokenizer has one
                    raise ApiError(f"`{param}` has {text}, a token that the model lacks", param) from None
            raise

    def _take_settings(self, request: Generation) -> None:
        """Build what may be large once, for all the prompts that share it."""
        if any(token >= self.limits.vocab_size for token in request.stop_token_ids):
            raise bad_ids("stop_token_ids", self.limits)
        end_tokens = () if request.ignore_eos else self._tokenizer.end_tokens
        asked: dict[str, Any] = {}
        if request.logit_bias:
            asked["logit_bias"] = bias = {int(token): value for token, value in request.logit_bias.items()}
            if min(bias) < 0 or max(bias) >= self.limits.vocab_size:
                raise bad_ids("logit_bias", self.limits)
        if request.min_tokens:
            asked["min_tokens"] = request.min_tokens
        if request.logits_processors:
            asked["processors"] = tuple(
                self._processor(one.name, one.arguments) for one in request.logits_processors
            )
        self._request, self._steering = request, asked
        self._stop_tokens = frozenset(request.stop_token_ids).union(end_tokens)

    def _choice(self, request: Generation, stream: Stream, before: Sequence[int], wishes: Wishes) -> Choice:
        tokenizer, syntax = self._tokenizer, wishes.syntax
        markers = (syntax.markers() if syntax else []) + (wishes.grammar.markers if wishes.grammar else [])
        shown = tokenizer.special_among(markers) if request.skip_special_tokens else tokenizer.special_tokens
        stops = Stops(request.stop, request.include_stop_str_in_output) if request.stop else None
        parts = len(self.choices), stream, tokenizer.detokenizer(before, shown), stops
        if not (syntax or wishes.reports_tokens or (stops and request.min_tokens)):
            return Choice(*parts)
        offsets = (
            Offsets(tokenizer, shown, tokenizer.drops_space and not before) if wishes.reports_tokens else None
        )
        return RichChoice(*parts, MessageParser(syntax) if syntax else None, offsets)

    def _max_tokens(self, request: Generation, ids: list[Any] | None, wishes: Wishes) -> int:
        most, param = self.limits.max_model_len, wishes.param
        name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        asked: int | None = getattr(request, name)
        name = wishes.limit_param or name
        if asked == 0 and not (wishes.scores_prompt or request.prompt_logprobs is not None):
            raise ApiError(f"`{name}` must be 1 or more, unless the prompt is echoed or scored", name)
        context = f"this model's maximum context length is {most} tokens"
        if ids is None or len(ids) + (asked != 0) > most:
            size = f"over {most}" if ids is None else len(ids)
            raise too_long(
                f"{context}, and the prompt's {size} leave no room for an answer: shorten it", param
            )
        if not ids:
            raise ApiError(f"`{param}` gives no tokens", param)
        room = most - len(ids)
        if asked is None:
            default = self._defaults.get("max_tokens") or wishes.default_tokens or room
            asked = min(room, max(default, request.min_tokens))
        elif asked > room:
            raise too_long(
                f"{context}, and the prompt has {len(ids)}: `{name}` can be {room}, not {asked}", name
            )
        if request.min_tokens > asked:
            raise ApiError(f"`min_tokens` is over the {asked} tokens that the answer can have", "min_tokens")
        return asked

    def _sampling(self, request: Generation) -> Sampling:
        if self._defaults:
            given = request.model_fields_set
            request = request.model_copy(update={k: v for k, v in self._defaults.items() if k not in given})
        greedy = request.temperature < MIN_TEMPERATURE or request.top_p == 0
        return Sampling(
            seed=random.getrandbits(64) if request.seed is None else request.seed % 2**64,
            temperature=0.0 if greedy else request.temperature,
            top_k=request.top_k if 0 < request.top_k < self.limits.vocab_size and not greedy else 0,
            top_p=1.0 if greedy else request.top_p,
            min_p=0.0 if greedy else request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
        )

    def _options(
        self, request: Generation, prompt_len: int, max_tokens: int, wishes: Wishes
    ) -> Options | None:
        asked: dict[str, Any] = self._steering | wishes.rows
        if request.prompt_logprobs is not None:
            asked["prompt_logprobs"] = max(request.prompt_logprobs, asked.get("prompt_logprobs", 0))
        if "prompt_logprobs" in asked:
            positions = prompt_len - asked.get("prompt_logprobs_from", 1)
            self._prompt_logprobs += request.n * positions * (asked["prompt_logprobs"] + 1)
            if self._prompt_logprobs > MAX_PROMPT_LOGPROBS:
                limit = f"the limit of {MAX_PROMPT_LOGPROBS:,} in one answer"
                raise ApiError(
                    f"the prompt's logprobs are over {limit}: ask for fewer top ones", wishes.param
                )
        if wishes.grammar:
            asked["grammar"] = wishes.grammar.text
            if wishes.grammar not in self.grammars[-1:]:
                self.grammars.append(wishes.grammar)
        return Options(**asked) if asked or not max_tokens else None

    def _processor(self, name: str, arguments: dict[str, Any]) -> Processor:
        if name not in (installed := self.limits.abilities.processors):
            message = (
                f"no logit processor `{name:.100}` is installed: there are {', '.join(installed) or 'none'}"
            )
            raise ApiError(message, "logits_processors")
        return Processor(name, msgspec.json.encode(arguments).decode())
