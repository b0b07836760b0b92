"""Multi-head latent attention, as a model sees it. A token caches one short vector, which all heads share.

Each head's key and value are linear in that latent, but for a few values that carry the position. Ranks of a
tensor group share the heads, and each keeps the whole latent.
"""

from typing import NamedTuple

from torch import Tensor

from tandem.layers.attention import Attention, Batch, HeadShape
from tandem.layers.parts import Parts
from tandem.layers.share import ShardingError, Share
from tandem_kernels.attention import Softmax
from tandem_kernels.norm import Norm
from tandem_kernels.rope import Rotary


class LatentShape(NamedTuple):
    heads: int
    rank: int  # values of the latent
    plain: int  # values of a key that come from the latent
    turned: int  # values of a key that carry the position, and are cached after the latent
    value: int


class Expansion(NamedTuple):
    """What a latent backend takes where the others take a `Softmax`."""

    weight: Tensor  # [heads, plain + value, rank]: from a latent to each head's key and value
    softmax: Softmax


class LatentAttention(Attention):
    def __init__(
        self, parts: Parts, expansion: str, shape: LatentShape, rotary: Rotary, norm: Norm, scale: float
    ) -> None:
        """The next attention layer of `parts`. `expansion` names the matrix, and `norm` is the latent's."""
        if shape.heads < parts.ranks.tensor.size:
            raise ShardingError(f"{shape.heads} heads are too few for {parts.ranks.tensor.size} ranks")
        own, (_, rank, plain, turned, value) = parts.share(shape.heads), shape
        heads, each = len(own), plain + value
        super().__init__(
            len(parts.attentions),
            HeadShape(heads, 1, rank + turned),
            rotary,
            None,
            Softmax(scale),
            parts.kernels,
        )
        self.cache_shape = (1, 1, rank + turned)
        self.latent_shape, self._norm = shape._replace(heads=heads), norm
        # A query, its absorbed form and its result. As many expanded keys as tokens fit there too.
        self.token_values = heads * (plain + turned + rank + turned + value)
        share = Share(
            expansion, (shape.heads * each, rank), (range(own.start * each, own.stop * each),), range(rank)
        )
        self._expansion = Expansion(parts.format.dense(parts, share).view(heads, each, rank), self.softmax)
        parts.attentions.append(self)

    def attend(self, q: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads * (plain + turned)] and [tokens, rank + turned] -> [tokens, heads * value]."""
        q, cache, inputs = q.view(len(q), self.shape.heads, -1), batch.caches[self._index], batch.inputs
        self._kernels.store_latent(
            q, latent, cache, self._rotary, inputs.positions, inputs.slots[0], self._norm
        )
        return batch.attend(q, cache, self._expansion).flatten(1)
