"""The alert rules, under promtool and against what a server really serves."""

import re
import urllib.request

import pytest
import yaml

from rdzv.host import free_port
from tests.support.processes import ROOT
from tests.support.programs import need

RULES = ROOT / "deploy/prometheus/alerts.yaml"
ALERTS = {rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}

# A pair in good health, a sample a minute for 20 minutes. Spares, resizes and other programs are no trouble.
HEALTHY = {
    'up{job="rdzv",instance="a"}': "1x20",
    'up{job="rdzv",instance="b"}': "1x20",
    'rdzv_active{job="rdzv",instance="a"}': "1x20",
    'rdzv_active{job="rdzv",instance="b"}': "0x20",
    'rdzv_standby{job="rdzv",instance="a"}': "0x20",
    'rdzv_standby{job="rdzv",instance="b"}': "1x20",
    'rdzv_stalled_seconds_total{job="rdzv"}': "0+1x20",
    'rdzv_held_bytes{job="rdzv"}': "70x20",
    'rdzv_held_bytes_limit{job="rdzv"}': "100x20",
    'process_open_fds{job="rdzv"}': "70x20",
    'process_max_fds{job="rdzv"}': "100x20",
    'process_open_fds{job="other"}': "99x20",
    'process_max_fds{job="other"}': "100x20",
    'rdzv_longest_barrier_wait_seconds{job="rdzv"}': "200x20",
    'rdzv_longest_hang_seconds{job="rdzv"}': "200x20",
    'rdzv_longest_join_wait_seconds{job="rdzv"}': "200x20",
    'rdzv_hosts{job="rdzv",state="benched"}': "0x20",
    'rdzv_hosts{job="rdzv",state="cordoned"}': "1x20",
    'rdzv_generations_failed_total{job="rdzv",kind="died"}': "0x10 1x10",
    'rdzv_generations_failed_total{job="rdzv",kind="resize"}': "0+1x20",
    'rdzv_jobs_closed_total{job="rdzv",outcome="finished"}': "0+1x20",
    'rdzv_jobs_closed_total{job="rdzv",outcome="failed"}': "3x20",
}


def without(text):
    return {series: values for series, values in HEALTHY.items() if text not in series}


def but(changed, values):
    (series,) = (series for series in HEALTHY if re.match(changed, series))
    return HEALTHY | {series: values}


CASES = [
    (None, HEALTHY),
    (None, without('instance="b"')),
    (None, but('rdzv_active.*"a"', "1x18 0 1")),
    ("RdzvNoActiveServer", but('rdzv_active.*"a"', "1x10 0x10")),
    ("RdzvNoActiveServer", {'up{job="rdzv"}': "0x20"}),
    ("RdzvNoActiveServer", {'up{job="other"}': "1x20"}),
    ("RdzvNoStandby", but('rdzv_standby.*"b"', "1 stale")),
    ("RdzvServerStalling", but("rdzv_stalled", "0+20x20")),
    ("RdzvMemoryQuotaNearlyFull", but("rdzv_held_bytes{", "90x20")),
    ("RdzvDescriptorsNearlySpent", but('process_open_fds.*"rdzv"', "90x20")),
    ("RdzvJobHung", but("rdzv_longest_hang", "0+60x20")),
    ("RdzvBarrierStuck", but("rdzv_longest_barrier", "0+60x20")),
    ("RdzvJobNotForming", but("rdzv_longest_join", "0+60x20")),
    ("RdzvBadHost", but("rdzv_hosts.*benched", "1x20")),
    ("RdzvFrequentRestarts", but("rdzv_generations.*died", "0+1x20")),
    ("RdzvJobFailed", but("rdzv_jobs_closed.*failed", "0x15 1x5")),
]


@pytest.fixture
def promtool(processes):
    need("promtool")
    return lambda *arguments: processes.start("promtool", *arguments).succeeds()


def test_the_rules_are_valid(promtool):
    assert f"{len(ALERTS)} rules found" in promtool("check", "rules", "--lint-fatal", RULES)


def test_each_trouble_fires_its_alert_and_no_other(promtool, tmp_path):
    assert {alert for alert, _ in CASES} == {None, *ALERTS}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": values} for series, values in samples.items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, samples in CASES
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yaml")


def test_a_new_server_serves_every_series_that_the_rules_use(processes):
    """Also those still at 0, or `increase` would miss the first failure."""
    processes.server("--insecure", "--http-port", port := free_port())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        served = {line.rpartition(" ")[0] for line in reply.read().decode().splitlines()}
    expressions = " ".join(rule["expr"] for rule in ALERTS.values())
    used = set()
    for name, label, values in re.findall(r'\b((?:rdzv|process)_\w+)(?:\{(?!job)(\w+)=~?"(.*?)"\})?', expressions):
        used |= {f'{name}{{{label}="{value}"}}' for value in values.split("|")} if label else {name}
    assert 'rdzv_generations_failed_total{kind="raised"}' in used
    assert not used - served
