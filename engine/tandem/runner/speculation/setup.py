"""Adds speculation to a runner that is being built. Without `engine.speculate` it adds nothing."""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.layers.backends.choose import choose_backend
from tandem.models.base import Model
from tandem.models.decoder import Decoder
from tandem.models.draft_heads import DraftHead
from tandem.parallel.experts.setup import start_experts
from tandem.runner.forward import Forward
from tandem.runner.planner import Planner
from tandem.runner.speculation.drafters import Drafter, HeadDrafter, SmallModelDrafter
from tandem.runner.speculation.fitting import FittedHead, FittedModel
from tandem.runner.speculation.load import Draft
from tandem.runner.state import DeviceState

MOST_DRAWS = 512  # a step with more has no time to spare for drafts


def most_draws(rows: int, step_tokens: int, context: int, settings: EngineSettings) -> int:
    """The rows of logits that a step may need, with so many running requests."""
    if not settings.speculate:
        return rows
    drafts = settings.draft_tokens * settings.draft_branches
    if min(step_tokens, context) < drafts + 4:
        raise SetupError(
            f"steps of {step_tokens} tokens and requests of {context} leave no room for drafts of "
            f"{drafts}: lower `engine.draftTokens` (--draft-tokens)"
        )
    return max(rows, min(rows * (1 + drafts), MOST_DRAWS, step_tokens))


class DraftSetup:
    """In two parts, since the pool gets the memory that the first leaves."""

    def __init__(
        self,
        draft: Draft,
        model: Model,
        target: DeviceState,
        page_size: int,
        settings: EngineSettings,
        progress: Callable[[str], None],
    ) -> None:
        parts, step_tokens, tokens = draft.parts, len(target.inputs.tokens), target.rows.tokens
        self.target_model = model  # to run in the model's place
        self._model: FittedHead | FittedModel
        if isinstance(draft.model, DraftHead):
            self._model = FittedHead(draft.model, cast(Decoder, model), parts, step_tokens)
            self.target_model = self._model.target
            tokens = tokens.as_strided(tokens.shape, tokens.stride(), int(tokens.storage_offset()) + 1)
        else:
            self._model = FittedModel(draft.model, model.vocab_size)

        self._parts, self._target, self._page_size = parts, target, page_size
        self._state = state = DeviceState(len(tokens), 1, 1, step_tokens, 1, parts.device, parts.kernels)
        state.rows = state.rows._replace(tokens=tokens, pages=target.rows.pages)
        state.host_pages, parts.padding = target.host_pages, state.inputs.slots[0]
        self._experts = start_experts(parts)
        self._backend = choose_backend(parts, state, page_size, settings, progress)

    def drafter(self, pool: Tensor, step_tokens: int) -> Drafter:
        """pool: [pages, the draft's layers, ...]."""
        model, state, kernels = self._model, self._state, self._parts.kernels
        forward = Forward(model, state, pool.unbind(1))
        planner = Planner(state, self._backend, forward, kernels, self._page_size, self._experts)
        if isinstance(model, FittedHead):
            return HeadDrafter(self._target, planner, model)
        return SmallModelDrafter(self._target, planner, step_tokens)
