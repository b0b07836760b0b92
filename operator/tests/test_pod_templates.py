"""What a spec turns into inside worker and router pods."""

import argparse
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.config.engine import EngineSettings
from tandem.config.flags import add_flags, from_flags
from tandem.config.service import ServiceSpec
from tandem_operator.kubernetes.objects import REVISION, ROLE, SERVICE, stem
from tandem_operator.kubernetes.pods import GPU, router_template, worker_template


def spec_of(**fields):
    return ServiceSpec.model_validate({"model": "org/name"} | fields)


def worker(role="mixed", **fields):
    return worker_template("chat", spec_of(**fields), role, "worker:1")


def container(template):
    return template["spec"]["containers"][0]


def engine_of(template):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser, EngineSettings, "engine")
    return from_flags(EngineSettings, parser.parse_known_args(container(template)["args"])[0])


def test_a_pool_overrides_only_the_settings_that_it_names_even_back_to_a_default():
    engine = {"dtype": "float16", "maxRunning": 8, "device": "cpu"}
    template = worker("decode", engine=engine, decode={"engine": {"dtype": "auto", "kernelCache": "/mine"}})
    assert engine_of(template) == EngineSettings(max_running=8, device="cpu", kernel_cache="/mine")


def test_workers_use_the_kernels_in_the_image():
    assert engine_of(worker()).kernel_cache == "/opt/tandem/kernels"


def test_only_a_cpu_worker_asks_for_no_gpu():
    assert container(worker())["resources"]["limits"] == {GPU: "1"}
    assert GPU not in str(worker(engine={"device": "cpu"}))


def test_the_revision_follows_the_pod_and_not_its_role_or_the_pools_size():
    def revision(role="mixed", **fields):
        return worker(role, **fields)["metadata"]["labels"][REVISION]

    assert revision() == revision("decode", decode={"minReplicas": 3}, router={"replicas": 2})
    changed = [
        revision(model="org/other"),
        revision(engine={"maxRunning": 2}),
        revision(mixed={"podTemplate": {"metadata": {"annotations": {"restart": "1"}}}}),
    ]
    assert len({revision(), *changed}) == 4


def test_a_patch_merges_by_name_and_cannot_take_our_labels():
    patch = {
        "metadata": {"labels": {"team": "a", ROLE: "decode", SERVICE: "other"}},
        "spec": {
            "tolerations": [{"operator": "Exists"}],
            "volumes": [{"name": "tmp", "hostPath": {"path": "/scratch"}}],
            "containers": [
                {"name": "sidecar", "image": "sidecar:1"},
                {
                    "name": "worker",
                    "env": [{"name": "POD_IP", "value": "10.0.0.1"}],
                    "resources": {"limits": {"memory": "8Gi"}},
                    "livenessProbe": None,
                },
            ],
        },
    }
    template = worker(mixed={"podTemplate": patch})
    assert template["metadata"]["labels"].items() >= {"team": "a", ROLE: "mixed", SERVICE: "chat"}.items()
    assert template["spec"]["tolerations"] == [{"operator": "Exists"}]
    assert {"name": "tmp", "hostPath": {"path": "/scratch"}} in template["spec"]["volumes"]
    ours, sidecar = template["spec"]["containers"]
    assert sidecar == {"name": "sidecar", "image": "sidecar:1"}
    assert ours["resources"]["limits"] == {GPU: "1", "memory": "8Gi"}
    assert {"name": "POD_IP", "value": "10.0.0.1"} in ours["env"]
    assert len(ours["env"]) == len(container(worker())["env"])
    assert "livenessProbe" not in ours


@pytest.mark.parametrize("containers", ["worker", ["worker"], [{"name": ["worker"]}]])
def test_a_malformed_patch_is_passed_on_for_the_api_server_to_refuse(containers):
    template = worker(mixed={"podTemplate": {"spec": {"containers": containers}}})
    assert template["spec"]["containers"][-1] == containers[-1]


@pytest.mark.parametrize("cache", [{}, {"modelCache": {"claimName": "store"}}])
def test_a_claim_is_mounted_once_and_clients_use_the_specs_name(cache):
    template = router_template("chat", spec_of(model="pvc://store/a b/c", **cache), "workers", "router:1")
    *flags, model = container(template)["args"]
    (volume,) = (v["name"] for v in template["spec"]["volumes"] if "persistentVolumeClaim" in v)
    assert {"name": volume, "mountPath": "/mnt/model", "readOnly": True} in container(template)[
        "volumeMounts"
    ]
    assert model == "/mnt/model/a b/c"
    assert "--served-model-name=pvc://store/a b/c" in flags


def test_a_model_is_neither_expanded_nor_taken_for_a_flag():
    assert container(worker(model="--$(HF_TOKEN)"))["args"][-2:] == ["--", "--$$(HF_TOKEN)"]


names = st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,100}[a-z0-9])?", fullmatch=True)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(names, names)
@example("a.b", "a-b")
@example("x" * 252 + "1", "x" * 252 + "2")
def test_any_service_name_gives_valid_names_of_its_own(name, other):
    longest = f"{stem(name)}-workers-0123456789"
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,62}", longest) and not stem(name).endswith("-")
    assert (stem(name) == stem(other)) == (name == other)


def test_all_pools_share_one_revision_of_pages_and_streams_which_follows_model_image_and_engine():
    def revision(role="prefill", image="worker:1", **fields):
        spec = spec_of(**{"prefill": {}, "decode": {"engine": {"maxRunning": 9}}} | fields)
        args = container(worker_template("chat", spec, role, image))["args"]
        return next(arg for arg in args if arg.startswith("--revision="))

    placed = {"podTemplate": {"spec": {"nodeSelector": {"a": "b"}}}}
    assert revision() == revision("decode") == revision(prefill=placed)
    patched = {"podTemplate": {"spec": {"containers": [{"name": "worker", "image": "mine:1"}]}}}
    changed = [
        revision(model="org/other"),
        revision(image="worker:2"),
        revision(decode={}),
        revision(prefill=patched),
    ]
    assert len({revision(), *changed}) == 5


def test_api_and_admin_keys_reach_only_the_routers():
    keys = {"apiKeySecret": {"name": "keys", "key": "api"}, "adminKeySecret": {"name": "admin"}}
    env = container(router_template("chat", spec_of(**keys), "workers", "router:1"))["env"]
    secrets = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in env if "valueFrom" in each}
    assert secrets["TANDEM_API_KEY"] == {"name": "keys", "key": "api"}
    assert secrets["TANDEM_ADMIN_KEY"] == {"name": "admin", "key": "token"}
    assert worker(**keys) == worker()


@pytest.mark.parametrize(("router", "flags"), [({}, ["900"]), ({"workerWaitSeconds": 5}, ["5"])])
def test_a_router_holds_a_request_for_as_long_as_a_pod_may_take_to_start(router, flags):
    args = container(router_template("chat", spec_of(router=router), "workers", "router:1"))["args"]
    assert [arg.partition("=")[2] for arg in args if arg.startswith("--worker-wait-seconds")] == flags


def test_caches_and_profiles_get_their_memory_and_folders_unless_a_patch_provides_them():
    def added(template):
        paths = {mount["mountPath"] for mount in container(template)["volumeMounts"]}
        usual = {mount["mountPath"] for mount in container(worker())["volumeMounts"]}
        return paths - usual, container(template)["resources"]["requests"]

    engine = {
        "hostCacheGb": 9.5,
        "diskCacheDir": "/data/pages/",
        "diskCacheGb": 10,
        "profileDir": "/database",
    }
    requests = {"cpu": "100m", "memory": "16Gi", "ephemeral-storage": "11Gi"}
    assert added(worker(engine=engine)) == ({"/data/pages", "/database"}, requests)
    own = {
        "name": "worker",
        "volumeMounts": [{"name": "mine", "mountPath": "/data"}],
        "resources": {"limits": {"memory": "64Gi"}},
    }
    patched = worker(engine=engine, mixed={"podTemplate": {"spec": {"containers": [own]}}})
    assert added(patched) == ({"/data", "/database"}, {"cpu": "100m"})
