"""From the flags and the file of `tandem serve` to a service's spec."""

import re

import pytest

from tandem.config.errors import SetupError
from tandem_operator.local.command import parser, spec_from
from tandem_operator.local.service_file import read_service

SERVICE = """\
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model: models/café   # a folder
  engine:
    maxModelLen: 512
  prefill: {minReplicas: 2, maxReplicas: 4}
  decode:
    engine: {dtype: float16, maxRunning: 8}
  router: {split: always, replicas: 3}
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hub}\n"
AS_ITEM = "- " + SERVICE.replace("\n", "\n  ")


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "service.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def spec_of(*argv):
    return spec_from(parser().parse_args(list(map(str, argv))))


def counts(spec):
    return {role: pool.min_replicas for role, pool in spec.pools().items() if pool.min_replicas}


SAVED = {
    "plain": SERVICE,
    "notepad": SERVICE.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": SERVICE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": SERVICE.encode("utf-16-be"),
    "among others": f"# all of it\n---\n{SECRET}---\n{SERVICE}---\n",
    "joined files": f"\ufeff{SECRET}\ufeff---\n{SERVICE}",
    "kubectl get": f"apiVersion: v1\nkind: List\nitems:\n{AS_ITEM}status: {{new: 1}}\n",
    "tabs between words": SERVICE.replace("   #", "\t#").replace("Len: 512", "Len:\t512\t"),
    "an empty field": SERVICE + "  slo:\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_is_read_however_it_was_saved(save, form):
    spec = read_service(save(SAVED[form])).spec
    assert (spec.model, spec.engine.max_model_len) == ("models/café", 512)
    assert counts(spec) == {"prefill": 2, "decode": 1}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "maxModelLen",
            "maxModelLn",
            "line 7: unknown field spec.engine.maxModelLn: did you mean maxModelLen?",
        ),
        ("maxModelLen", "max_model_len", "did you mean maxModelLen?"),
        ("  model:", "  modle:", "line 5: unknown field spec.modle: did you mean model?"),
        (
            "maxRunning",
            "maxrunning",
            "line 10: unknown field spec.decode.engine.maxrunning: did you mean maxR",
        ),
        (
            "  router:",
            "  dtype: auto\n  router:",
            "line 11: unknown field spec.dtype: did you mean spec.engine.d",
        ),
        ("split", "colour", "line 11: unknown field spec.router.colour: the fields here are servedModelName"),
        ("  model: models/café", "", "line 4: spec.model is required"),
        ("512", "lots", "line 7: spec.engine.maxModelLen: Input should be a valid integer"),
        (
            "maxReplicas: 4",
            "maxReplicas: 1",
            "line 8: spec.prefill: maxReplicas must be at least minReplicas",
        ),
        ("{minReplicas: 2, maxReplicas: 4}", "2", "line 8: spec.prefill must hold fields, not 2"),
        (
            "kind: InferenceService",
            "kind: InferenceServce",
            "line 2: kind: Input should be 'InferenceService'",
        ),
        ("kind: InferenceService", "kind: Deployment", "holds no InferenceService, only: Deployment"),
        ("    maxModelLen", "\tmaxModelLen", "line 7: it has a tab"),
        ("  decode:", "  prefill:", "line 9: 'prefill' is given twice, here and on line 8"),
        ("maxReplicas: 4}", "maxReplicas: 4", "from line 8"),
        ("models/café", "\u201cx\u201d", "line 5: it has curly quotes"),
        ("  decode", "\u00a0\u00a0decode", "line 9: it has a no-break space"),
        ("512", "\x1b512", "line 7: it has a control character"),
        ("512", "!!python/name:os.getpid", "line 7: could not determine a constructor"),
        (
            "replicas: 3}\n",
            f"replicas: 3}}\n---\n{SERVICE}",
            "holds 2 of kind InferenceService, on lines 1 and 13",
        ),
    ],
)
def test_a_mistake_is_named_once_with_its_line(save, old, new, message):
    with pytest.raises(SetupError, match=re.escape(message)) as error:
        read_service(save(SERVICE.replace(old, new, 1)))
    assert "\n" not in str(error.value)


def test_a_file_that_is_not_text_is_refused(save, tmp_path):
    with pytest.raises(SetupError, match="line 5: this is not UTF-8"):
        read_service(save(SERVICE.encode("cp1252")))
    with pytest.raises(SetupError, match="No such file"):
        read_service(tmp_path / "absent.yaml")


def test_flags_choose_the_workers():
    assert counts(spec_of("m")) == {"mixed": 1}
    assert counts(spec_of("m", "--workers=3")) == {"mixed": 3}
    assert counts(spec_of("m", "--prefill=1", "--decode=2")) == {"prefill": 1, "decode": 2}
    assert spec_of("m", "--dtype=float32").engine_of("mixed").dtype == "float32"


def test_flags_override_the_file_and_leave_the_rest(save):
    spec = spec_of("other", "-f", save(SERVICE), "--prefill=6", "--dtype=auto", "--split=auto")
    assert (spec.model, spec.router.split) == ("other", "auto")
    assert counts(spec) == {"prefill": 6, "decode": 1}
    decode = spec.engine_of("decode")
    assert (decode.dtype, decode.max_running, decode.max_model_len) == ("auto", 8, 512)
    assert spec_of("-f", save(SERVICE)).engine_of("decode").dtype == "float16"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a model"),
        ([" "], "MODEL must be a hub id"),
        (["service.yaml"], "put -f before it"),
        (["pvc://models/qwen"], "exists only in a cluster"),
        (["m", "--workers=0"], "has no worker"),
        (["m", "--decode=-1"], "--decode must be from 0"),
        (["m", "--port=70000"], "--port must be from 0"),
        (["m", "--split=always"], "needs a prefill and a decode worker"),
        (["m", "--split=always", "--prefill=2"], "needs a prefill and a decode worker"),
        (["m", "--kv-tokens=100", "--max-model-len=101"], "cannot hold one request"),
        (["m", "--max-running=many"], "--max-running Input should be a valid integer"),
    ],
)
def test_flags_that_cannot_work_are_refused(argv, message):
    with pytest.raises(SetupError, match=message):
        spec_of(*argv)


def test_a_flag_that_contradicts_the_file_is_refused(save):
    assert spec_of("-f", save(SERVICE), "--kv-tokens=512").engine_of("prefill").kv_tokens == 512
    with pytest.raises(SetupError, match=r"--kv-tokens \(511\) cannot hold one request"):
        spec_of("-f", save(SERVICE), "--kv-tokens=511")
