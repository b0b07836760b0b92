"""A transformers model with our weights, products, norms and attention in the place of its own."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tandem.layers.attention import Batch
from tandem.layers.linear import Linear
from tandem.layers.parts import Parts
from tandem.models.fallback.bridge import SERVED, attending, skeleton, trunk_of
from tandem.models.fallback.names import Sources, find_sources
from tandem.models.fallback.trace import Trace
from tandem_kernels.matmul import Product
from tandem_kernels.norm import Norm, rms_norm_reference
from tandem_kernels.rope import Rotary


class Adapted:
    def __init__(
        self, kind: Any, config: Any, trace: Trace, parts: Parts, stored: Iterable[str], experts: str
    ) -> None:
        """`stored` has the names in the checkpoint. `experts` is one of transformers' ways to run them."""
        self.vocab_size, self.width, self._dtype = trace.vocab_size, trace.width, parts.dtype
        self.module = model = skeleton(kind, config, parts.dtype, parts.device, SERVED, experts)
        sources = find_sources(model, stored)
        with parts.within(lambda name: sources.names.get(name, name)):
            _furnish(model, trace.products, sources, parts)

        # The model turns its own queries and keys, so ours are turned by one angle, which is zero.
        unturned = torch.tensor([[1.0, 0.0]], device=parts.device)
        still = Rotary(unturned.repeat_interleave(trace.shape.head_dim // 2, dim=1))
        self._attentions = [
            parts.attention(
                trace.shape,
                still,
                None,
                softmax._replace(sinks=model.get_parameter(sinks) if sinks else None),
            )
            for softmax, sinks in trace.calls
        ]
        self._attentions[0].token_values = trace.token_values
        # The head is the whole model with a trunk that hands back what `body` gave.
        trunk = trunk_of(model)
        self._trunk, self._given = trunk.forward, torch.empty(0)
        trunk.forward = lambda *_, **__: trace.output(last_hidden_state=self._given)

    def body(self, batch: Batch, **more: Any) -> tuple[Tensor, ...]:
        tokens, positions = (
            column[:, None].long() for column in (batch.inputs.tokens, batch.inputs.positions)
        )
        batch = batch._replace(
            inputs=batch.inputs._replace(positions=torch.zeros_like(batch.inputs.positions))
        )
        layers = iter(self._attentions)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
            qkv = torch.cat([q[:, :, 0], k[:, :, 0], v[:, :, 0]], dim=1).to(self._dtype).contiguous()
            return next(layers)(qkv, batch).view(len(q), 1, q.shape[1], -1).to(q.dtype)

        with attending(attend):
            return (self._trunk(input_ids=tokens, position_ids=positions, use_cache=False, **more)[0][:, 0],)

    def head(self, *state: Tensor, out: Tensor | None = None) -> Tensor:
        self._given = state[0][:, None]
        unread = state[0].new_empty(len(state[0]), 1, dtype=torch.long)
        with torch.no_grad():
            logits = self.module(input_ids=unread, use_cache=False).logits[:, 0]
        return logits.to(self._dtype).contiguous() if out is None else out.copy_(logits)

    def hidden(self, *state: Tensor) -> Tensor:
        return state[0]


class _Product(nn.Module):
    def __init__(self, linear: Linear, parts: Parts) -> None:
        super().__init__()
        self._linear, (self.out_features, self.in_features) = linear, linear.product.weight.shape
        # Models ask a weight for its type. Its values may be packed, so they are not to be had.
        self.weight = SimpleNamespace(dtype=parts.dtype, device=parts.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        return self._linear(rows).view(*x.shape[:-1], self.out_features)


class _Norm(nn.Module):
    def __init__(self, norm: Norm, parts: Parts) -> None:
        super().__init__()
        self.weight, self._norm, self._kernel = norm.weight, norm, parts.kernels.rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self._kernel(x.reshape(-1, len(self.weight)).contiguous(), self._norm).view(x.shape)


def _furnish(model: Any, products: set[str], sources: Sources, parts: Parts) -> None:
    """Give every weight its place in `parts`."""
    weights, sharing = model.state_dict(keep_vars=True), defaultdict(list)
    for name, weight in weights.items():
        sharing[id(weight)].append(name)
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    head, made = model.get_output_embeddings(), dict[str, Tensor]()

    def place(name: str) -> Tensor:
        """Tied weights are one, unless the checkpoint has each."""
        like, tied = weights[name], sharing[id(weights[name])]
        if name not in sources.names:
            name = next((other for other in tied if other in sources.names), tied[0])
        if name not in made:
            read = sources.readers.get(name)
            if like.is_floating_point():
                wide = like.dtype == torch.float32 or any(part in name for part in exact)
                made[name] = parts.empty(*like.shape).to(torch.float32 if wide else parts.dtype)
            else:
                made[name], read = torch.zeros_like(like, device=parts.device), itemgetter(name)
            parts.want(name, made[name], read)
        return made[name]

    for at, module in list(model.named_modules(remove_duplicate=False)):
        prefix = f"{at}." if at else ""
        if at in products and not any(part in at for part in exact):
            biased, names = module.bias is not None, (f"{at}.weight", f"{at}.bias")
            if not isinstance(module, nn.Linear):  # GPT-2's, whose matrices are stored the other way round
                weight = parts.want(names[0], parts.empty(*module.weight.shape[::-1]).t()).t()
                linear = parts.linear_of(Product(weight, place(names[1])))
            elif len(sharing[id(module.weight)]) > 1 or names[0] in sources.readers:
                linear = parts.linear_of(Product(place(names[0]), place(names[1]) if biased else None))
            else:
                linear = parts.linear({at: module.out_features}, module.in_features, biased)
            if module is head:
                parts.head = linear
            model.set_submodule(at, _Product(linear, parts))
        elif form := _rms_form(module):
            model.set_submodule(at, _Norm(Norm(place(f"{at}.weight"), *form), parts))
        else:
            for table in (module._parameters, module._buffers):
                for name in [name for name in table if prefix + name in weights]:
                    table[name] = nn.Parameter(place(prefix + name), requires_grad=False)


def _rms_form(module: nn.Module) -> tuple[float, float] | None:
    """The epsilon and the offset with which our one kernel does what `module` does in many, if it can."""
    eps, weights = getattr(module, "variance_epsilon", getattr(module, "eps", None)), module.state_dict()
    if (
        not type(module).__name__.endswith("RMSNorm")
        or not isinstance(eps, float)
        or list(weights) != ["weight"]
    ):
        return None
    if weights["weight"].dim() != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    values = torch.randn(3, len(weights["weight"]), generator=torch.Generator().manual_seed(0))
    twin, x = copy.deepcopy(module), values[1:] * torch.tensor([[1], [eps**0.5]])
    twin.weight = nn.Parameter(values[0], requires_grad=False)
    for offset in (0.0, 1.0):
        if torch.allclose(twin(x), rms_norm_reference(x, Norm(values[0], eps, offset)), atol=1e-5):
            return eps, offset
    return None
