"""How many workers and routers a service is set to, and who says so.

Invariant: one owner sets a size. Under `scaling: auto` that is the autoscaler, whose last word is kept in an
annotation beside `replicas`. Under `external`, a pool's `replicas` is only held within its bounds.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tandem.config.service import ServiceSpec
from tandem_operator.autoscaler import Flip, PoolName, goal_of
from tandem_operator.kubernetes.objects import REPLICAS, Event, Object
from tandem_operator.kubernetes.observed import Observed
from tandem_operator.plan import replicas_within

Sizes = dict[PoolName, int]


@dataclass(frozen=True)
class Advice:
    """A decision of the autoscaler that changes something. It is void once its basis has changed."""

    generation: int
    before: Sizes
    after: Sizes
    reasons: list[str]
    flips: list[Flip] = field(default_factory=list)


def sizes_of(spec: ServiceSpec, observed: Observed) -> Sizes:
    scaled, sizes = _scaled(observed), Sizes()
    if spec.scaling == "auto":
        for name, limits in goal_of(spec).pools.items():
            size = _own_size(scaled[name]) if name in scaled else limits.least
            sizes[name] = min(max(size, limits.least), limits.most)
        return sizes
    for role, pool in spec.pools().items():
        former = scaled[role]["spec"] if role in scaled else {"replicas": 0, "minReplicas": 0}
        sizes[role] = replicas_within(pool, former["replicas"], former["minReplicas"])
    return sizes | {"router": spec.router.fewest()}


def undone_edits(spec: ServiceSpec, observed: Observed) -> Iterator[Event]:
    for child in _scaled(observed).values():
        if spec.scaling == "auto" and (edited := child["spec"]["replicas"]) != (own := _own_size(child)):
            yield Event(
                "EditUndone",
                f"{child['metadata']['name']} was scaled to {edited} from outside, and is set back to {own}: "
                "change its bounds in the InferenceService, or set `scaling: external` to size pools",
                warning=True,
            )


def _scaled(observed: Observed) -> Mapping[PoolName, Object]:
    scaled: dict[PoolName, Object] = {role: pool for role, pool in observed.pools().items()}  # noqa: C416
    if deployment := observed.deployment():
        scaled["router"] = deployment
    return scaled


def _own_size(child: Object) -> int:
    mark = child["metadata"].get("annotations", {}).get(REPLICAS, "")
    return int(mark) if mark.isdecimal() and len(mark) < 6 else child["spec"]["replicas"]
