"""Each alert fires on its own trouble, and none on a healthy or a sleeping service. promtool judges."""

import json

import prometheus
import pytest
from kube import run

pytestmark = pytest.mark.beside_others

SERVICE = 'namespace="ai",inferenceservice="chat"'
OK, REFUSED = (f'tandem_router_requests_total{{{SERVICE},status="{code}"}}' for code in (200, 429))
WAITING = f"tandem_router_waiting_requests{{{SERVICE}}}"
READY = f'tandem_router_workers{{{SERVICE},state="ready"}}'
TRANSFERS = f"tandem_worker_failed_transfers_total{{{SERVICE}}}"
DEATHS = f'tandem_router_recoveries_total{{{SERVICE},cause="died"}}'
UP = f'up{{{SERVICE},pod="chat-mixed-0"}}'
ONCE = "0x15 1x15"
HEALTHY = {
    OK: "0+1000x30",
    REFUSED: "0+5x30",
    WAITING: "9x30",
    READY: "1x30",
    TRANSFERS: ONCE,
    DEATHS: ONCE,
    UP: "1x30",
}
CASES = {
    "healthy": HEALTHY,
    "asleep": {OK: "5x30", REFUSED: "0x30", WAITING: "0x30", UP: "1x30"},
    "TandemRequestsFail": HEALTHY | {REFUSED: "0+20x30"},
    "TandemNoWorker": {WAITING: "1x30"},
    "TandemQueueStaysLong": HEALTHY | {WAITING: "11x30"},
    "TandemTransfersFail": HEALTHY | {TRANSFERS: "0+1x30"},
    "TandemWorkersDie": HEALTHY | {DEATHS: "0+1x30"},
    "TandemPodUnreadable": HEALTHY | {UP: "0x30"},
}


def test_every_alert_has_a_case():
    (group,) = prometheus.shipped("alerts.yaml")["groups"]
    assert {rule["alert"] for rule in group["rules"]} == CASES.keys() - {"healthy", "asleep"}


@pytest.mark.parametrize("case", CASES)
def test_only_the_right_alert_fires(case, tmp_path):
    fired = [{"labels": f'{{alertname="{case}"}}', "value": 1}] if case.startswith("Tandem") else []
    firing = 'count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[30m]))'
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in CASES[case].items()],
        "promql_expr_test": [{"expr": firing, "eval_time": "30m", "exp_samples": fired}],
    }
    (tmp_path / "alerts.json").write_text(json.dumps(prometheus.shipped("alerts.yaml")))
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": ["alerts.json"], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.json")
