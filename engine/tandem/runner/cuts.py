"""Whether a model can be cut as the settings ask. It is built on the "meta" device, so no weight is read."""

from collections.abc import Callable

from tandem.config.errors import SetupError
from tandem.config.sharding import Sharding
from tandem.layers.parts import Parts
from tandem.layers.share import ShardingError
from tandem.parallel.ranks import Ranks, make_ranks

Measure = Callable[[Ranks], tuple[object, Parts]]  # the model as that rank would have it
LARGEST_TRIED = 64


def measure_rank(measure: Measure, ranks: Ranks, model: object, whole: Parts) -> Parts:
    """This rank's parts. `model` and `whole` are those of a worker with one rank."""
    sharding = ranks.sharding
    if not sharding.splits_model:
        return whole
    if not getattr(model, "splits", False):
        raise SetupError(
            "this model runs on one rank only: leave `engine.tp`, `pp` and `ep` out. `engine.dp` works"
        )
    if sharding.ep > 1 and not whole.mixtures:
        raise SetupError("the model has no experts to spread: leave `engine.ep` (--ep) out")
    if (layers := len(whole.attentions)) < sharding.pp:
        raise SetupError(
            f"{layers} layers cannot fill {sharding.pp} stages: set `engine.pp` (--pp) to {layers} or less"
        )
    try:
        return measure(make_ranks(sharding, ranks.rank))[1]
    except ShardingError as error:
        sizes = [str(tp) for tp in range(1, LARGEST_TRIED + 1) if _works(measure, sharding, tp)]
        raise SetupError(
            f"the model cannot be cut for tp {sharding.tp}, as {error}: "
            f"the sizes of `engine.tp` (--tp) that work are {', '.join(sizes) or 'none, with these settings'}"
        ) from None


def _works(measure: Measure, sharding: Sharding, tp: int) -> bool:
    tried = sharding._replace(tp=tp, pp=1, ep=1 if sharding.ep == 1 else tp * sharding.dp)
    try:
        for rank in {0, tp - 1}:
            measure(make_ranks(tried, rank))
    except ShardingError:
        return False
    return True
