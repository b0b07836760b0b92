"""What a release made public is still there, and the resources that it stored are still read.

Each function below lists one part of today's surface, public or not, in the words of `released/surface.txt`.
"""

import argparse
import copy
import re
from datetime import UTC, datetime, timedelta
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
import yaml
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from tandem.api import app
from tandem.bench.workloads import WORKLOADS
from tandem.config import keys
from tandem.config.service import InferenceService, WorkerPool
from tandem.models.fallback import maker
from tandem.parallel.experts.setup import ExpertLayers
from tandem.protocol import framing
from tandem.router.metrics import Metrics
from tandem.runner.stages import processors
from tandem.scheduler.speculating import SpeculatingScheduler
from tandem.worker.loop import Loop
from tandem_operator.kubernetes import children, objects
from tandem_operator.kubernetes.observed import Observed
from tandem_operator.kubernetes.pods import Images, worker_template
from tandem_operator.kubernetes.rollout import target_of
from tandem_operator.kubernetes.status import pool_status, service_status
from tandem_operator.local.service_file import read_service
from worker_link import tiered

ROOT = Path(__file__).resolve().parents[2]
RELEASED = Path(__file__).with_name("released")


def commands():
    class Parsing(Exception):
        pass

    def stop(parser, *_):
        raise Parsing(parser)

    mains = {entry.name: entry.load().main for entry in entry_points(group="tandem.commands")}
    for name, *mode in [*([name] for name in mains), ["bench", "--one-batch"]]:
        stopped = patch.multiple(argparse.ArgumentParser, parse_args=stop, parse_intermixed_args=stop)
        with stopped, pytest.raises(Parsing) as caught:
            mains[name](mode)
        command = " ".join(["tandem", name, *mode])
        for action in caught.value.args[0]._actions:
            if not action.option_strings:
                yield f"{command} {action.metavar}"
            values = [""] if action.nargs == 0 else ["=", *(f"={each}" for each in action.choices or ())]
            yield from (f"{command} {flag}{value}" for flag in action.option_strings for value in values)
    yield from (f"tandem bench {name}" for name in WORKLOADS)


def routes():
    with patch.object(app, "FastAPI", return_value=(api := FastAPI(openapi_url=None))):
        app._routes(MagicMock(**{"endpoint.return_value": lambda request: None}), False)
    plain = [(route.path, route.methods) for route in api.routes if hasattr(route, "methods")]
    for path, methods in [*plain, *api.openapi()["paths"].items()]:  # the second has the included routers
        yield from (f"route {method.upper()} {re.sub(r'{.*?}', '*', path)}" for method in methods)


def metrics():
    worker = {"id": "w", "role": "mixed", "state": "ready", "pages": 1, "pages_in_use": 0}
    scraped = Metrics(MagicMock(describe=lambda: [worker]), []).render().decode()
    with tiered() as link:
        families = [*text_string_to_metric_families(scraped + link.get("/metrics"))]
        drafting = copy.copy(link.loop.engine)
    # Mocks stand in for workers with drafts, adapters, pictures and spare experts.
    drafting.scheduler = MagicMock(__class__=SpeculatingScheduler)
    families += [*drafting.metrics(), *Loop.metrics(MagicMock())]
    families += ExpertLayers.metrics(MagicMock(_layers=["0"], _load=torch.ones(1, 1)))
    for family in families:
        for sample in family.samples:
            name = sample.name if family.type == "counter" else family.name
            yield from (f"{family.type} {name} {label}".strip() for label in ["", *sample.labels])


def names():
    yield from (f"entry-points {group}" for group in (maker.ENTRY_POINTS, processors.GROUP))
    yield from (f"variable {name}" for name in (keys.API_KEY, keys.ADMIN_KEY, framing.WORKER_KEY))
    yield from (f"label {name}" for name in (objects.ROLE, objects.LEADER))


def helm_values():
    """Those that the chart declares and a template reads."""
    chart = ROOT / "charts" / "tandem"
    values = yaml.safe_load((chart / "values.yaml").read_text())
    for template in chart.glob("templates/*"):
        for path in re.findall(r"\.Values\.([\w.]+)", template.read_text()):
            value = values
            for key in path.split("."):
                value = value[key]
            yield f"helm {path} {type(value).__name__}"


def crd_fields():
    def fields(path, schema):
        yield from (f"{path} {schema['type']} {value}".strip() for value in ["", *schema.get("enum", ())])
        for name, field in schema.get("properties", {}).items():
            yield from fields(f"{path}.{name}", field)
        if "items" in schema:
            yield from fields(f"{path}[]", schema["items"])

    for file in ROOT.glob("crds/*"):
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in (each for each in spec["versions"] if each["served"]):
            kind = f"{version['name']} {spec['names']['kind']}"
            resource = f"{kind} {spec['scope']} {spec['names']['plural']}.{spec['group']}"
            yield from (f"{resource}/{name}" for name in version["subresources"])
            yield from fields(kind, version["schema"]["openAPIV3Schema"])


def expand(line):
    """As a shell does: `a{b,c}` is `ab` and `ac`."""
    if not (braces := re.search(r"{(.*?)}", line)):
        return [line]
    return [each for word in braces[1].split(",") for each in expand(line.replace(braces[0], word, 1))]


def test_nothing_that_was_public_is_gone():
    lines = (RELEASED / "surface.txt").read_text().splitlines()
    promised = {each for line in lines if line and not line.startswith("#") for each in expand(line)}
    gone = promised - {*commands(), *routes(), *metrics(), *names(), *helm_values(), *crd_fields()}
    assert not gone, "users rely on these, so bring them back:\n" + "\n".join(sorted(gone))


def stored(kind):
    return yaml.safe_load((RELEASED / f"{kind.__name__.lower()}-v1alpha1.yaml").read_text())


@pytest.mark.parametrize("kind", [InferenceService, WorkerPool])
def test_a_stored_resource_is_read_whole(kind):
    assert kind.model_validate(stored(kind)).model_dump(by_alias=True, exclude_unset=True) == stored(kind)


def test_an_upgraded_operator_keeps_a_stored_size_and_rolls_back_to_the_stored_last_good():
    service, pool, images = stored(InferenceService), stored(WorkerPool), Images("router:2", "worker:2")
    spec = read_service(RELEASED / "inferenceservice-v1alpha1.yaml").spec
    [stuck] = children.worker_pods(
        service, pool, "decode-0", worker_template("chat", spec, "decode", images.worker)
    )
    stuck["metadata"]["creationTimestamp"] = (start := datetime(2030, 1, 2, tzinfo=UTC)).isoformat()
    observed = Observed(service, [pool, stuck], start + timedelta(days=1))

    target = target_of(spec, observed, images)
    assert target.images.worker == "worker:1"
    assert target.spec == spec.model_copy(update={"model": "org/good", "adapters": []})
    assert target.sizes["decode"] == 3
    assert pool_status(observed, "decode", target.pools)["selector"] == pool["status"]["selector"]
    assert service_status(target, observed, None, False)["decisions"] == service["status"]["decisions"]
