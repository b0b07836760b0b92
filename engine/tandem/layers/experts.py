"""A mixture of experts, behind its norm and router, and which of its experts a rank holds.

Without expert parallelism a rank has its slice of every expert. With it, a rank has a few experts whole, and
tokens travel. Either way each rank of a tensor group adds a part of the result, and their sum is the whole.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

from tandem.layers.expert_weights import Experts, ExpertShares, Stack
from tandem.layers.share import ShardingError, Share, even_part
from tandem.parallel.experts.dispatch import Dispatch
from tandem.parallel.experts.placement import Layout
from tandem_kernels.experts import Gate
from tandem_kernels.launch import cdiv
from tandem_kernels.routing import Routed, Router, Routes

if TYPE_CHECKING:
    from tandem.layers.parts import Parts

Shared = Callable[[Tensor, Tensor], None]  # adds this rank's part of its result for the normed input


class Separate(NamedTuple):
    """Each expert's gate, up and down matrices are modules of their own: AT.NUMBER.MATRIX."""

    at: str
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: str = ""  # the module that has the rule's shared experts side by side


class Stacked(NamedTuple):
    """See `Stack`."""

    up: str
    down: str
    layout: Literal["granite", "llama4", "gpt_oss"]


class Mixture:
    """With `weighs_input`, a token has one expert, whose share scales what goes in, not what comes out."""

    def __init__(
        self,
        parts: "Parts",
        index: int,
        router: Router,
        names: Separate | Stacked,
        inner: int,
        activation: Gate,
        shared: Shared | None = None,
        weighs_input: bool = False,
    ) -> None:
        self.index, self.router = index, router  # the index is its layer's
        self.layout = Layout.of(len(router.weight), parts.ranks.experts.size, parts.redundant_experts)
        self.shares = _shares(parts, self.layout, router, names, inner, activation)
        self.experts: Experts = parts.format.experts(parts, self.shares)
        self.load: Tensor | None = None  # [experts]: tokens so far, once `start_experts` has run
        self.dispatch: Dispatch | None = None  # the same, with expert parallelism
        self._parts, self._shared, self._weighs_input = parts, shared, weighs_input
        parts.mixtures.append(self)

    @property
    def spare_bytes(self) -> int:
        """What its spare slots take, which no tensor of the checkpoint fills."""
        spare = self.layout.spare_slots(self._parts.ranks.experts.index)
        return len(spare) * sum(tensor[0].nbytes for tensor in self.experts.tensors)

    @property
    def token_values(self) -> int:
        """About the most activations that one token of a step needs at a time."""
        rule, hidden, ranks = self.router.rule, self.shares.hidden, self.layout.ranks
        products = (rule.chosen + rule.shared) * (hidden + self.shares.inner)
        if ranks == 1:
            return products + 4 * self.shares.slots
        # A rank may be sent twice its even share, and holds those tokens as they go out, come in and return.
        return cdiv(2 * products + 6 * min(ranks, rule.chosen) * hidden, self._parts.ranks.tensor.size)

    def add_to(self, x: Tensor) -> None:
        """x: [tokens, hidden], the residual stream."""
        parts, tokens = self._parts, x.shape[0]
        slots = parts.padding if parts.padding.shape[0] >= tokens else None
        routed = parts.kernels.route(x, self.router, tokens > 1 and self.layout.ranks == 1, slots, self.load)
        if parts.ranks.tensor.index:
            x.zero_()  # every rank has the residual, and the sum must count it once
        add_shared = partial(self._shared, x, routed.x) if self._shared else _nothing
        if self._weighs_input:
            routed = routed._replace(x=(routed.x * routed.routes.shares).to(x.dtype))
            routed.routes.shares.fill_(1)
        if self.layout.ranks > 1:
            self._add_spread(x, routed, add_shared)
        else:
            self._add_own(x, routed)
            add_shared()
        parts.ranks.tensor.sum_(x)

    def _add_own(self, x: Tensor, routed: Routed) -> None:
        if routed.pairs is None:
            self.experts.add_token(x, routed.x, routed.routes)
        else:
            self._parts.kernels.combine(x, self.experts(routed.x, routed.pairs), *routed.routes, True)

    def _add_spread(self, x: Tensor, routed: Routed, meanwhile: Callable[[], None]) -> None:
        """Each rank of a tensor group sends its slice of the tokens.

        All slices must be equally long, so the last ones reach back, and leave out what others send.
        """
        assert self.dispatch, "call start_experts before the first step"
        group, (ids, shares) = self._parts.ranks.tensor, routed.routes
        length = cdiv(len(x), group.size)
        start = min(group.index * length, len(x) - length)
        if start < group.index * length:
            ids[start : group.index * length] = -1
        own = slice(start, start + length)
        self.dispatch.add(x[own], routed.x[own], Routes(ids[own], shares[own]), self.experts, meanwhile)


def _nothing() -> None:
    pass


def _shares(
    parts: "Parts", layout: Layout, router: Router, names: Separate | Stacked, inner: int, activation: Gate
) -> ExpertShares:
    (count, hidden), shared, tensor = router.weight.shape, router.rule.shared, parts.ranks.tensor
    held, sliced = layout.home(parts.ranks.experts.index), layout.ranks == 1
    columns = range(inner)
    if sliced and tensor.size > 1:
        down = names.down if isinstance(names, Stacked) else f"{names.at}.0.{names.matrices[2]}"
        unit = parts.format.unit(parts, down)
        if cdiv(inner, unit) < tensor.size:
            raise ShardingError(f"experts that are {inner} wide are too narrow for {tensor.size} ranks")
        units = even_part(cdiv(inner, unit), tensor.size, tensor.index)
        columns = columns[units.start * unit : units.stop * unit]

    def matrices(at: str, each: Sequence[str], width: int, first: int = 0) -> tuple[Share, Share, Share]:
        own = range(first + columns.start, first + columns.stop)
        gate, up = (Share(f"{at}.{name}", (width, hidden), (own,), range(hidden)) for name in each[:2])
        return gate, up, Share(f"{at}.{each[2]}", (hidden, width), (range(hidden),), own)

    stored: Stack | list[tuple[Share, Share, Share]]
    if isinstance(names, Stacked):
        stored = Stack(*names, count, hidden, inner, held, columns, not (sliced and tensor.index))
    else:
        stored = [matrices(f"{names.at}.{expert}", names.matrices, inner) for expert in held]
        stored += [matrices(names.shared, names.matrices, shared * inner, i * inner) for i in range(shared)]
    return ExpertShares(layout.slots + shared, hidden, len(columns), activation, stored)
