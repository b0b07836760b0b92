"""The one reconcile: look at a service, make the changes that are due, and write its status.

It does not matter why it runs or how often. When nothing has changed, it makes no call at all.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from pydantic import ValidationError

from tandem.config.service import ServiceSpec
from tandem_operator.kubernetes import children
from tandem_operator.kubernetes.cache import Cache
from tandem_operator.kubernetes.changes import MAKING_ROOM, Change, changes
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.groups import pods_of
from tandem_operator.kubernetes.keys import Keys
from tandem_operator.kubernetes.objects import (
    OPTIONAL_KIND,
    REPLICAS,
    ROLE,
    SERVICE,
    WEIGHTS,
    Event,
    Key,
    Object,
    condition,
    digest,
    is_deleting,
    key_of,
    owner_reference,
    owners,
    timestamp,
)
from tandem_operator.kubernetes.observed import Observed, is_ready
from tandem_operator.kubernetes.pods import Images, worker_key_secret
from tandem_operator.kubernetes.problem import Problem, find_problem
from tandem_operator.kubernetes.rollout import Target, target_of
from tandem_operator.kubernetes.scaler import Scaler
from tandem_operator.kubernetes.sizes import Advice, undone_edits
from tandem_operator.kubernetes.status import invalid_status, pool_status, service_status

log = logging.getLogger(__name__)

RESYNC_S = 30.0  # covers what no event tells, such as a quota that now has room
ROLLOUT_RESYNC_S = 2.0  # a rollout has waits that end by the clock


class Refused(Exception):
    """A child cannot be made, for a reason that the API server's own answer does not give."""


@dataclass
class _Known:
    """What saves calls for one service. Losing it costs one write for each child, which changes nothing."""

    uid: str
    has_key: bool = False
    # Digests of (what we applied, what that gave). The server fills in defaults and rewrites quantities, so
    # comparing a child with its builder's output would find changes for ever.
    settled: set[str] = field(default_factory=set)


class Reconciler:
    def __init__(
        self, client: Client, cache: Cache, images: Images, keys: Keys, scaler: Scaler, home: str
    ) -> None:
        self._client, self._cache, self._images, self._keys = client, cache, images, keys
        self._scaler, self._home = scaler, home
        self._known: dict[Key, _Known] = {}

    def reconcile(self, key: Key) -> float | None:
        """Returns when to look again, if the service exists. Calls for one service must not overlap."""
        observed = self._cache.look(key)
        if observed is None or is_deleting(observed.service):
            self._known.pop(key, None)
            return None
        service = observed.service
        if key not in self._known or self._known[key].uid != service["metadata"]["uid"]:
            self._known[key] = _Known(service["metadata"]["uid"])
        try:
            spec = ServiceSpec.model_validate(service["spec"])
        except ValidationError as error:
            self._report(observed, invalid_status(observed, _invalid(error)), [])
            return RESYNC_S

        found = self._scaler.take(key)
        advice, events = found.advice, found.events
        marks = {uid: {"annotations": {WEIGHTS: mark or None}} for uid, mark in found.weights.items()}
        observed = self._edit_pods(marks, observed)
        target = target_of(spec, observed, self._images)
        decided: list[str] = []
        if advice and (advice.generation, advice.before) == (service["metadata"]["generation"], target.sizes):
            observed = self._flip(advice, observed)
            target, decided = replace(target, sizes=advice.after), advice.reasons

        problem = find_problem(observed)
        observed = self._make_pools(target, observed)
        due = changes(target, observed, found.drain_cost, self._home)
        no_key = self._give_key(service, problem, any(change.verb == "create" for change in due))
        done, refusal = self._carry_out(due, observed)
        flipped = bool(advice and advice.flips)
        if done:
            events += undone_edits(spec, observed)
        elif not flipped:  # the write was refused or has to wait, and the same advice will come again
            decided = []
        events += [Event("RoleChanged" if flipped else "Scaled", reason) for reason in decided]
        for change in done:
            if change.reason == MAKING_ROOM:
                target = target.noting(room_made_at=timestamp(observed.now))
                events.append(Event("MakingRoom", f"{change.obj['metadata']['name']} stops: {MAKING_ROOM}"))
        # The events of our writes bring a newer look, for which a first status and those of pools can wait.
        if "status" in service or not done or events:
            status = service_status(target, observed, no_key or refusal or problem, bool(done), decided)
            self._report(observed, status, events)
        if not done:
            for role, pool in observed.pools().items():
                self._set_status(pool, pool_status(observed, role, target.pools))
        rolling = any(is_ready(pod) and not target.has(pod) for pod in observed.workers())
        return ROLLOUT_RESYNC_S if rolling and not refusal else RESYNC_S

    def _make_pools(self, target: Target, observed: Observed) -> Observed:
        """A pod names its pool's uid. So new pools come first, and their pods in the same pass."""
        if not (missing := target.templates.keys() - observed.pools().keys()):
            return observed
        known, made = self._known[key_of(observed.service)], []
        for change in changes(target, observed, {}, self._home):
            if change.obj["kind"] == "WorkerPool" and change.obj["spec"]["role"] in missing:
                with suppress(ApiError, Refused):  # it is tried again with the others, and reported there
                    if pool := self._write(change, None, observed.service):
                        self._cache.put(pool)
                        known.settled.add(_pair(change.obj, pool))
                        made.append(pool)
                        log.info("%s/%s: apply WorkerPool %s", *key_of(observed.service), key_of(pool)[1])
        return replace(observed, children=observed.children + made)

    def _flip(self, advice: Advice, observed: Observed) -> Observed:
        """The workers have their new roles already. This moves their pods to the pools of those roles."""
        workers, pools = {each["metadata"]["name"]: each for each in observed.workers()}, observed.pools()
        edits = {
            pod["metadata"]["uid"]: {
                "labels": {ROLE: flip.role},
                "ownerReferences": [owner_reference(pools[flip.role])],
            }
            for flip in advice.flips
            if flip.worker in workers and flip.role in pools
            for pod in pods_of(workers[flip.worker])
        }
        return self._edit_pods(edits, observed)

    def _edit_pods(self, metadata: Mapping[str, Object], observed: Observed) -> Observed:
        """`metadata` has a patch for some of the pods, by uid."""
        after = []
        for child in observed.children:
            if (uid := child["metadata"]["uid"]) in metadata:
                child = self._client.patch(child, {"metadata": metadata[uid] | {"uid": uid}})
                self._cache.put(child)
            after.append(child)
        return replace(observed, children=after)

    def _give_key(self, service: Object, problem: Problem | None, new_pod: bool) -> Problem | None:
        """We may not read Secrets, so we offer it again for a new worker, or a pod that misses it."""
        known, name = self._known[key_of(service)], worker_key_secret(service["metadata"]["name"]).name
        if known.has_key and not new_pod and not (problem and name in problem.message):
            return None
        try:
            self._client.create(children.worker_key(service, self._keys.of(key_of(service))))
        except ApiError as error:
            if not _is_passing(error):
                return Problem("ChildRefused", f"cannot create Secret {name}: {error}")
            if error.status != HTTPStatus.CONFLICT:
                raise
        known.has_key = True
        return None

    def _carry_out(self, due: list[Change], observed: Observed) -> tuple[list[Change], Problem | None]:
        """Returns those that changed something, and the first refusal. A refused child holds up no other."""
        key = key_of(observed.service)
        known = self._known[key]
        existing = {(child["kind"], child["metadata"]["name"]): child for child in observed.children}
        settled, done, refusal = set(), [], None
        for change in due:
            kind, name = change.obj["kind"], change.obj["metadata"]["name"]
            before = existing.get((kind, name))
            if change.verb == "apply" and before and (pair := _pair(change.obj, before)) in known.settled:
                settled.add(pair)
                continue
            try:
                after = self._write(change, before, observed.service)
            except (ApiError, Refused) as error:
                if isinstance(error, ApiError) and _is_passing(error):
                    raise
                refusal = refusal or Problem("ChildRefused", f"cannot {change.verb} {kind} {name}: {error}")
                continue
            if after:
                self._cache.put(after)
                settled.add(_pair(change.obj, after))
            if not (before and after and _content(before) == _content(after)):
                done.append(change)
                log.info(
                    "%s/%s: %s %s %s%s", *key, change.verb, kind, name, change.reason and f": {change.reason}"
                )
        known.settled = settled
        return done, refusal

    def _write(self, change: Change, before: Object | None, service: Object) -> Object | None:
        obj = change.obj
        if change.verb == "delete":
            self._delete(obj)
            return None
        if before:
            return self._client.apply(obj)
        try:
            if change.verb == "create":
                return self._client.create(obj)
            # A forced apply would take over anything of that name. With a version that no object has, it
            # can only create.
            return self._client.apply(obj | {"metadata": obj["metadata"] | {"resourceVersion": "1"}})
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and obj["kind"] == OPTIONAL_KIND:
                raise Refused("the cluster has no Gateway API: install its CRDs, or use `ingress`") from None
            if error.status != HTTPStatus.CONFLICT:
                raise
            holder = self._client.get(obj["kind"], *key_of(obj))
            if holder is None or (obj["kind"] == "Pod" and _is_marked(holder, service)):
                raise
        orphan = not owners(holder) and _is_marked(holder, service)
        if obj["kind"] == "Pod" or not (orphan or owners(holder) == [service["metadata"]["uid"]]):
            raise Refused("another object has that name: delete it, or rename the InferenceService")
        return self._client.apply(obj)

    def _delete(self, obj: Object) -> None:
        try:
            left = self._client.delete(obj)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            if is_deleting(left):
                return self._cache.put(left)
        self._cache.remove(obj)

    def _report(self, observed: Observed, status: Object, events: list[Event]) -> None:
        self._set_status(observed.service, status)
        for event in [*events, *_news(observed.service, status)]:
            log.info("%s/%s: %s: %s", *key_of(observed.service), event.reason, event.message)
            try:
                self._client.create(children.event(observed.service, event, observed.now))
            except ApiError as error:
                log.warning("cannot record an Event: %s", error)

    def _set_status(self, obj: Object, status: Object) -> None:
        if obj.get("status") != status:
            self._cache.put(self._client.set_status(obj, status))


def _is_passing(error: ApiError) -> bool:
    """Our look is out of date, or the server is busy or has yet to learn of a new CRD."""
    return error.status in (0, 404, 409, 429, 502, 503, 504) or "cannot find RESTMapping" in str(error)


def _news(service: Object, status: Object) -> Iterator[Event]:
    before, now = condition(service, "Degraded"), condition({"status": status}, "Degraded")
    if now["status"] == "True" and now["reason"] != before.get("reason"):
        yield Event(now["reason"], now["message"], warning=True)


def _is_marked(obj: Object, service: Object) -> bool:
    return obj["metadata"].get("annotations", {}).get(SERVICE) == service["metadata"]["name"]


def _content(obj: Object) -> list[object]:
    """The parts of a child that we set."""
    metadata = obj["metadata"]
    marks = [metadata.get("annotations", {}).get(name) for name in (SERVICE, REPLICAS)]
    return [obj["kind"], metadata["name"], metadata.get("labels"), marks, owners(obj), obj["spec"]]


def _pair(applied: Object, stored: Object) -> str:
    return digest([_content(applied), _content(stored)])


def _invalid(error: ValidationError) -> Problem:
    causes = (
        f"{'.'.join(['spec', *map(str, cause['loc'])])}: {cause['msg'].removeprefix('Value error, ')}"
        for cause in error.errors()
    )
    return Problem("InvalidSpec", "; ".join(causes))
