"""The one reconcile: look at a service, make the changes that are due, and write its status.

It does not matter why it runs or how often. When nothing has changed, it sends no write.
"""

import logging
from datetime import UTC, datetime

from pydantic import ValidationError

from tandem.config.service import ServiceSpec
from tandem_operator.kubernetes.changes import Change, changes, wanted_pools
from tandem_operator.kubernetes.client import ApiError, Client
from tandem_operator.kubernetes.objects import CHILD_KINDS, SERVICE, Object, digest, is_deleting, stem
from tandem_operator.kubernetes.observed import Observed
from tandem_operator.kubernetes.pods import Images
from tandem_operator.kubernetes.problem import Problem, find_problem
from tandem_operator.kubernetes.status import invalid_status, pool_status, service_status

log = logging.getLogger(__name__)

# These say that our look is out of date or that the server is busy, not that the spec is wrong.
_PASSING = {0, 404, 409, 429, 502, 503, 504}


class NameTaken(Exception):
    """A child's name belongs to an object that is not the service's."""


class Reconciler:
    def __init__(self, client: Client, images: Images) -> None:
        self._client = client
        self._images = images
        # For each service, digests of (what we applied, what that gave). The server fills in defaults and
        # rewrites quantities, so comparing a child with its builder's output would find changes for ever.
        # Losing these costs one apply for each child, which changes nothing.
        self._settled: dict[tuple[str, str], set[str]] = {}

    def reconcile(self, namespace: str, name: str) -> bool:
        """Returns whether the service exists. Calls for one service must not overlap."""
        service = self._client.get("InferenceService", namespace, name)
        if service is None or is_deleting(service):
            self._settled.pop((namespace, name), None)
            return False
        observed = self._observe(service)
        try:
            spec = ServiceSpec.model_validate(service["spec"])
        except ValidationError as error:
            self._set_status(service, invalid_status(observed, _invalid(error)))
            return True

        wrote, refusal = self._carry_out(changes(spec, observed, self._images), observed)
        pools = wanted_pools(spec, observed, self._images)
        problem = refusal or find_problem(observed)
        self._set_status(service, service_status(spec, observed, pools, problem, wrote))
        if not wrote:  # otherwise the events of our writes bring a newer look
            for role, pool in observed.pools().items():
                self._set_status(pool, pool_status(observed, role, pools))
        return True

    def _observe(self, service: Object) -> Observed:
        namespace, selector = (
            service["metadata"]["namespace"],
            f"{SERVICE}={stem(service['metadata']['name'])}",
        )
        children = [
            child
            for kind in CHILD_KINDS
            for child in self._client.find(kind, namespace, label_selector=selector)
            # Users may put our label on objects of their own. Those are not ours to delete.
            if kind == "Pod" or _owners(child) == [service["metadata"]["uid"]]
        ]
        return Observed(service, children, datetime.now(UTC))

    def _carry_out(self, due: list[Change], observed: Observed) -> tuple[bool, Problem | None]:
        """Returns whether anything changed, and the first refusal. A refused child holds up no other."""
        key = (observed.service["metadata"]["namespace"], observed.service["metadata"]["name"])
        existing = {(child["kind"], child["metadata"]["name"]): child for child in observed.children}
        settled, wrote, refusal = set(), False, None
        for change in due:
            kind, name = change.obj["kind"], change.obj["metadata"]["name"]
            before = existing.get((kind, name))
            if change.verb == "apply" and before and _pair(change.obj, before) in self._settled.get(key, ()):
                settled.add(_pair(change.obj, before))
                continue
            try:
                after = self._write(change, before, observed.service)
            except (ApiError, NameTaken) as error:
                if isinstance(error, ApiError) and error.status in _PASSING:
                    raise
                refusal = refusal or Problem("ChildRefused", f"cannot {change.verb} {kind} {name}: {error}")
                continue
            if after:
                settled.add(_pair(change.obj, after))
            if not (before and after and _content(before) == _content(after)):
                wrote = True
                log.info(
                    "%s/%s: %s %s %s%s", *key, change.verb, kind, name, change.reason and f": {change.reason}"
                )
        self._settled[key] = settled
        return wrote, refusal

    def _write(self, change: Change, before: Object | None, service: Object) -> Object | None:
        if change.verb == "delete":
            self._client.delete(change.obj)
            return None
        if before is None:
            self._check_name_is_free(change.obj, service)
        return self._client.create(change.obj) if change.verb == "create" else self._client.apply(change.obj)

    def _check_name_is_free(self, child: Object, service: Object) -> None:
        """A forced apply takes over anything of that name. Allow that only for our own, or its orphan."""
        holder = self._client.get(child["kind"], child["metadata"]["namespace"], child["metadata"]["name"])
        if holder is None:
            return
        owners, annotations = _owners(holder), holder["metadata"].get("annotations", {})
        orphan = not owners and annotations.get(SERVICE) == service["metadata"]["name"]
        if child["kind"] == "Pod" or not (orphan or owners == [service["metadata"]["uid"]]):
            raise NameTaken("another object has that name: delete it, or rename the InferenceService")

    def _set_status(self, obj: Object, status: Object) -> None:
        if obj.get("status") != status:
            self._client.set_status(obj, status)


def _owners(obj: Object) -> list[str]:
    return [owner["uid"] for owner in obj["metadata"].get("ownerReferences", []) if owner.get("controller")]


def _content(obj: Object) -> list[object]:
    """The parts of a child that we set."""
    metadata = obj["metadata"]
    name = metadata.get("annotations", {}).get(SERVICE)
    return [obj["kind"], metadata["name"], metadata.get("labels"), name, _owners(obj), obj["spec"]]


def _pair(applied: Object, stored: Object) -> str:
    return digest([_content(applied), _content(stored)])


def _invalid(error: ValidationError) -> Problem:
    causes = (
        f"{'.'.join(['spec', *map(str, cause['loc'])])}: {cause['msg'].removeprefix('Value error, ')}"
        for cause in error.errors()
    )
    return Problem("InvalidSpec", "; ".join(causes))
