import socket
import ssl

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rdzv
import rendezvous
from rdzv.protocol.tokens import job_token
from tests.support.certificates import Certificates
from tests.support.etcd import Etcd
from tests.support.http import get, http_port_of
from tests.support.processes import BIN, ROOT
from tests.support.service import Service
from tests.support.waiting import PATIENCE, join_all, on_each, wait_until

SECRET = "s3cret"
ODD_NAME = '../<b>"odd" é/{x="y"}'


@pytest.fixture
def server(monkeypatch):
    with rendezvous.serve(http_port=0, token=SECRET) as running:
        monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
        monkeypatch.setenv("RDZV_TOKEN", SECRET)
        yield running


def metrics(port, token=SECRET):
    families = text_string_to_metric_families(get(port, "/metrics", token).text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def stuck(job):
    groups = join_all(3, job)
    with pytest.raises(rdzv.Timeout):
        groups[0].barrier("step", timeout=0)
    return groups


def test_each_route_needs_the_token_that_the_native_port_would(server):
    own, other = job_token(SECRET, "job"), job_token(SECRET, "other")
    with rdzv.join("job", size=1):
        tokens = (None, "wrong", other, job_token(SECRET, "job", 1), own, SECRET)
        for paths, accepted in [
            (("/healthz", "/readyz", "/", "/page.js"), tokens),
            ([f"/api/v1/{view}" for view in ("job", "members", "barriers", "history", "standing")], (own, SECRET)),
            (("/metrics", "/api/v1/jobs"), (SECRET,)),
        ]:
            for path in paths:
                statuses = [get(server.http_port, path, token, job="job").status for token in tokens]
                assert statuses == [200 if token in accepted else 401 for token in tokens], path
        assert get(server.http_port, "/api/v1/job", own, job="absent").status == 401


def test_the_api_names_who_is_missing_in_pages(server):
    groups = stuck(ODD_NAME)

    def ask(view, **query):
        return get(server.http_port, f"/api/v1/{view}", SECRET, job=ODD_NAME, **query)

    assert [job["job"] for job in ask("jobs").json["items"]] == [ODD_NAME]
    assert ask("job").json["ranks"] == "+??"
    assert [each["name"] for each in ask("barriers").json["items"][0]["absent"]] == ["m1", "m2"]
    first = ask("members", limit=2).json
    second = ask("members", limit=2, offset=first["next"]).json
    assert ([each["rank"] for each in first["items"] + second["items"]], second["next"]) == ([0, 1, 2], None)
    for query, status, told in [
        ({"limit": 0}, 400, "limit: "),
        ({"ofset": 1}, 400, "ofset: "),
        ({"workers": 1}, 404, "job "),
    ]:
        assert (ask("members", **query).status, ask("members", **query).json["error"][: len(told)]) == (status, told)
    assert get(server.http_port, "/api/v1/job", SECRET, job="absent").status == 404
    assert get(server.http_port, "/api/v2/jobs", SECRET).json == {"error": "not found"}
    on_each(groups, rdzv.Group.leave)


def test_metrics_count_what_happens_and_hold_nothing_of_a_clients(server):
    before, groups = metrics(server.http_port), stuck(ODD_NAME)
    during = wait_until(lambda: (now := metrics(server.http_port))["rdzv_longest_barrier_wait_seconds",] and now)
    assert (during["rdzv_jobs", "running"], during["rdzv_members",], during["rdzv_open_barriers",]) == (1, 3, 1)
    groups[1].abort(ODD_NAME, final=True)
    after = metrics(server.http_port)
    assert before.keys() == during.keys() == after.keys()
    manual = (ROOT / "docs/operating.md").read_text()
    assert not [name for name, *_ in after if name.startswith("rdzv") and f"`{name}`" not in manual]
    grown = {name for name in after if name[0].startswith("rdzv") and name[0].endswith("total") and after[name]}
    assert grown - {("rdzv_stalled_seconds_total",)} == {
        ("rdzv_generations_sealed_total",),
        ("rdzv_generations_failed_total", "aborted"),
        ("rdzv_jobs_closed_total", "failed"),
    }
    on_each(groups, rdzv.Group.leave)


def test_tls_and_client_certificates_but_for_the_probes(tmp_path):
    files = Certificates(tmp_path)
    anonymous, known = (ssl.create_default_context(cafile=files.ca) for _ in range(2))
    known.load_cert_chain(files.client)
    with rendezvous.serve(http_port=0, insecure=True, tls_cert=files.server, tls_client_ca=files.ca) as server:
        found = [
            get(server.http_port, path, tls=tls).status
            for path in ("/readyz", "/metrics")
            for tls in (anonymous, known)
        ]
        assert found == [200, 200, 403, 200]
        with pytest.raises(ConnectionError):
            get(server.http_port, "/healthz")


def test_a_server_with_no_token_does_not_answer_under_a_strangers_name():
    with rendezvous.serve(http_port=0, insecure=True) as server:
        hosts = ("localhost:1", "[::1]:1", "127.0.0.1", "site.example")
        assert [get(server.http_port, "/api/v1/jobs", headers={"Host": host}).status for host in hosts] == [
            200,
            200,
            200,
            403,
        ]


def test_a_stalled_or_malformed_request_is_dropped_and_not_logged(processes):
    daemon = processes.server("--http-port=0", "--greeting-seconds=0.5")
    for request in (b"GET /", b"GET / HTTP/1.1\r\nAuthorization: Bearer s3cret\0\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", http_port_of(daemon)), PATIENCE) as connection:
            connection.sendall(request)
            assert b" 200 " not in connection.makefile("rb").read()
    assert daemon.stderr.count("\n") == 1


@pytest.mark.long
def test_readiness_tells_the_active_server_from_a_standby_and_from_one_without_etcd(processes):
    etcd = Etcd(processes, 1)
    service = Service(processes, etcd.flag, "--http-port=0", "--insecure", servers=2)
    active, standby = (http_port_of(each) for each in sorted(service.servers, key=lambda s: s is not service.active()))

    def probes(port):
        return [get(port, "/healthz").status, get(port, "/readyz").status, get(port, "/readyz", standby="ok").status]

    wait_until(lambda: probes(standby) == [200, 503, 200])
    assert probes(active) == [200, 200, 200]
    assert "it is the standby" in get(standby, "/api/v1/jobs").json["error"]
    assert (metrics(standby)["rdzv_active",], metrics(standby)["rdzv_standby",]) == (0, 1)
    etcd.members[0].end()
    wait_until(lambda: probes(active) == probes(standby) == [200, 503, 503])


def test_the_standing_of_hosts_is_in_the_api_and_the_metrics(server, processes):
    with rdzv.join("job", size=1):
        processes.start(BIN / "rdzv", "cordon", "job", "node7", "--reason", ODD_NAME).succeeds()
        (host,) = get(server.http_port, "/api/v1/standing", SECRET, job="job").json["items"]
        assert (host["host"], host["state"], host["reason"]) == ("node7", "cordoned", ODD_NAME)
        counts = metrics(server.http_port)
        assert [counts["rdzv_hosts", state] for state in ("benched", "cordoned", "unfit")] == [0, 1, 0]
