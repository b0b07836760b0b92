"""POST /v1/completions."""

from typing import Any

from starlette.responses import Response

from tandem.api.grammar.output import output_grammar
from tandem.api.prepare import Preparer, Wishes
from tandem.api.routes.call import PARSE_INLINE_BYTES, TOKENIZE_INLINE_BYTES, Call
from tandem.api.schema.base import batch
from tandem.api.schema.generation import CompletionRequest
from tandem.api.shapes.completion import CompletionShape
from tandem.api.tokenizer import Tokenizer

DEFAULT_TOKENS = 16  # OpenAI's


async def completions(call: Call) -> Response:
    served, request = call.served, await call.parse(CompletionRequest)
    prompts, preparer = batch(request.prompt, "prompt"), await call.preparer()
    only_ids = len(prompts) == 1 and isinstance(prompts[0], list) and not (request.echo or request.ebnf)
    inline_bytes = (
        PARSE_INLINE_BYTES if only_ids and not request.structured_outputs else TOKENIZE_INLINE_BYTES
    )
    echoes = await call.work(
        _prepare, request, prompts, preparer, served.tokenizer, inline_bytes=inline_bytes
    )
    await call.check_grammars(preparer)
    return call.answer(
        CompletionShape(call.model, served.tokenizer, request, preparer.choices, echoes), request.stream
    )


def _prepare(
    request: CompletionRequest, prompts: list[str | list[Any]], preparer: Preparer, tokenizer: Tokenizer
) -> list[str]:
    """Returns the prompts' texts, if they are to be echoed."""
    wishes = Wishes("prompt", DEFAULT_TOKENS, continues_text=True, scores_prompt=request.echo)
    wishes.grammar = output_grammar(request, tokenizer)
    if request.logprobs is not None:
        wishes.reports_tokens = True
        wishes.rows = dict.fromkeys(["logprobs", "prompt_logprobs"][: 1 + request.echo], request.logprobs)
    for prompt in prompts:
        preparer.add(request, preparer.tokens(prompt, request.add_special_tokens), wishes)
    if not request.echo:
        return []
    return [p if isinstance(p, str) else tokenizer.decode(p, request.skip_special_tokens) for p in prompts]
