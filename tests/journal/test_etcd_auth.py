"""Logins to etcd and its refusals, on two releases that word them differently."""

import asyncio
import signal
import urllib.error
from contextlib import asynccontextmanager
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import rdzv
import rendezvous
from rdzv.host import free_port
from rendezvous.journal.etcd_errors import NoAnswer, Refused, error_for_message
from rendezvous.journal.etcd_gateway import Gateway, encoded
from rendezvous.journal.etcd_login import Credentials
from tests.support.certificates import Certificates
from tests.support.etcd import NO_GATEWAY, PROGRAMS, Etcd
from tests.support.processes import BIN, Processes
from tests.support.service import Service, is_active
from tests.support.waiting import PATIENCE, in_background, wait_until

PASSWORD = ' s3cret: "pä$$" '
QUICK = ("--bcrypt-cost=4", "--heartbeat-interval=20", "--election-timeout=200")
READ = ("kv/range", {"key": encoded("/rdzv/key")})

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=PROGRAMS)
def program(request):
    return PROGRAMS[request.param]


@pytest.fixture
def new_etcd(processes, program):
    return lambda *flags, members=1, **options: Etcd(processes, members, *QUICK, *flags, program=program, **options)


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory, program):
    with Processes(tmp_path_factory.mktemp("etcd")) as processes:
        etcd = with_auth(Etcd(processes, 1, *QUICK, program=program))
        etcd.add_user("reader", PASSWORD, "/rdzv", "READ")
        yield etcd


@pytest.fixture
def password_file(tmp_path):
    (path := tmp_path / "password").write_bytes(f"{PASSWORD}\r\n".encode())
    return path


@pytest.fixture
def login(password_file):
    return "--etcd-user=rdzv", f"--etcd-password-file={password_file}"


@pytest.fixture
def small_journal(monkeypatch):
    monkeypatch.setattr("rendezvous.journal.journal._GARBAGE_BYTES_MIN", 0)


def with_auth(etcd):
    etcd.add_user("rdzv", PASSWORD, "/rdzv")
    etcd.enable_auth()
    return etcd


def jwt_flag(folder, ttl="10m"):
    key = ec.generate_private_key(ec.SECP256R1())
    pem, public = serialization.Encoding.PEM, key.public_key()
    private = key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    (folder / "jwt.key").write_bytes(private)
    (folder / "jwt.pub").write_bytes(public.public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return f"--auth-token=jwt,priv-key={folder}/jwt.key,pub-key={folder}/jwt.pub,sign-method=ES256,ttl={ttl}"


def serve(etcd, **settings):
    """In this process, which is much quicker to start."""
    return rendezvous.serve(etcd=",".join(etcd.urls), **settings)


def refusal(etcd, urls=None, **settings):
    with rendezvous.serve(etcd=urls or ",".join(etcd.urls), **settings) as server:
        failure = server.server.role.failure
        wait_until(failure.done)
    assert isinstance(failure.result(), rendezvous.BadState)
    return str(failure.result())


def add(server):
    with rdzv.Store("job", endpoint=server.endpoint) as store:
        return store.add("count")


@asynccontextmanager
async def gateway_to(urls):
    gateway = Gateway(urls, None, Credentials("rdzv", PASSWORD))
    try:
        yield gateway
    finally:
        await gateway.close()


def is_compacted(etcd):
    try:
        etcd.ask("kv/range", key=b"any", revision=1)
    except urllib.error.HTTPError as error:
        return b"has been compacted" in error.read()


async def read_many_at_once(gateway):
    await asyncio.gather(*(gateway.ask(*READ, PATIENCE) for _ in range(20)))


def test_a_role_on_the_prefix_is_enough_to_compact(new_etcd, small_journal, caplog):
    etcd = with_auth(new_etcd())
    with serve(etcd, etcd_user="rdzv", etcd_password=PASSWORD) as server:
        wait_until(lambda: add(server) and is_compacted(etcd))
    assert "refuses" not in caplog.text


def test_a_pair_logs_in_from_a_file_and_a_variable_and_shows_no_password(processes, new_etcd, login):
    etcd = with_auth(new_etcd())
    first = Service(processes, etcd.flag, *login, "--etcd-lease-seconds=60").active()
    variables = {"RDZV_SERVER_ETCD_USER": "rdzv", "RDZV_SERVER_ETCD_PASSWORD": PASSWORD}
    second = processes.server(etcd.flag, env=variables)
    second.expect("it is the standby", "stderr")
    with rdzv.Store("job", endpoint=f"{first.endpoint},{second.endpoint}") as store:
        store.set("key", b"value")
        first.signal(signal.SIGTERM)
        assert store.get("key") == b"value"
    assert first.wait() == 0
    assert "s3cret" not in first.stdout + first.stderr + second.stdout + second.stderr


def test_a_wrong_password_ends_the_server(processes, shared_etcd, login, password_file):
    password_file.write_text("wr0ng\n")
    server = processes.start(BIN / "rdzv-server", "--port=0", shared_etcd.flag, *login)
    assert server.wait() == 1
    assert "etcd refuses the password of the user 'rdzv'" in server.stderr.splitlines()[-1]
    assert not any(words in server.stderr for words in ("wr0ng", "Traceback", "cannot reach"))


def test_a_missing_user_or_permission_is_named(shared_etcd):
    assert "authentication on, and refuses a server with no user: give --etcd-user" in refusal(shared_etcd)
    as_rdzv = {"etcd_user": "rdzv", "etcd_password": PASSWORD}
    assert "--prefix ROLE readwrite /other/`" in refusal(shared_etcd, **as_rdzv, etcd_prefix="/other")
    with serve(shared_etcd, **as_rdzv) as active:
        add(active)
        assert "read and write under /rdzv/" in refusal(shared_etcd, etcd_user="reader", etcd_password=PASSWORD)


def test_a_refusal_counts_while_another_member_is_down(shared_etcd):
    urls = f"127.0.0.1:{free_port()},{shared_etcd.urls[0]}"
    assert "refuses the password" in refusal(shared_etcd, urls, etcd_user="nobody", etcd_password=PASSWORD)


def test_each_refusal_of_tls_is_named(new_etcd, tmp_path):
    files, strangers = Certificates(tmp_path), Certificates(tmp_path / "strangers")
    etcd = new_etcd(tls=files)
    assert "is not trusted (unable to get local issuer certificate): give its CA as --etcd-ca" in refusal(etcd)
    assert "refuses the TLS connection" in refusal(etcd, etcd_ca=files.ca)
    assert "refuses the TLS connection" in refusal(etcd, etcd_ca=files.ca, etcd_cert=strangers.client)
    assert "write https://" in refusal(etcd, etcd.urls[0].replace("https", "http"))
    with serve(etcd, etcd_ca=files.ca, etcd_cert=files.named_client) as server:
        assert add(server) == 1

    with_auth(etcd)
    settings = {"etcd_ca": files.ca, "etcd_user": "rdzv", "etcd_password": PASSWORD}
    assert "has a common name" in refusal(etcd, etcd_ca=files.ca, etcd_cert=files.named_client)
    assert "has a common name" in refusal(etcd, **settings, etcd_cert=files.named_client)
    with serve(etcd, **settings, etcd_cert=files.client) as server:
        assert add(server) == 2


def test_tls_to_an_etcd_without_it_is_named(shared_etcd):
    assert "does not speak TLS" in refusal(shared_etcd, shared_etcd.urls[0].replace("http", "https"))


def test_a_missing_gateway_is_named_and_another_member_may_serve(new_etcd, shared_etcd):
    etcd = new_etcd(NO_GATEWAY)
    assert "--enable-grpc-gateway=true" in refusal(etcd)
    with rendezvous.serve(etcd=f"{etcd.urls[0]},127.0.0.1:{free_port()}") as server:
        role = server.server.role
        wait_until(lambda: "cannot reach etcd" in role.why_not)
        assert "--enable-grpc-gateway=true" in role.why_not
    with rendezvous.serve(etcd=f"{etcd.urls[0]},{shared_etcd.urls[0]}", etcd_user="rdzv", etcd_password=PASSWORD) as it:
        assert add(it)


def test_an_etcd_that_is_away_at_the_start_is_waited_for(new_etcd):
    etcd = with_auth(new_etcd())
    etcd.members[0].signal(signal.SIGTERM)
    etcd.members[0].wait()
    with serve(etcd, etcd_user="rdzv", etcd_password=PASSWORD) as server:
        wait_until(lambda: "cannot reach etcd" in server.server.role.why_not)
        etcd.start(0)
        assert add(server) == 1


def test_authentication_may_be_turned_on_and_off_under_a_server(new_etcd, caplog):
    etcd = new_etcd()
    with serve(etcd, etcd_user="rdzv", etcd_password=PASSWORD, etcd_lease_seconds=60) as server:
        assert add(server) == 1
        assert caplog.text.count("etcd has authentication off, so the user 'rdzv' protects nothing") == 1
        with_auth(etcd)
        assert add(server) == 2
        etcd.disable_auth()
        assert add(server) == 3
    assert caplog.text.count("authentication off") == 2
    assert "not active" not in caplog.text


@pytest.mark.parametrize("kind", ["simple", "jwt"])
async def test_an_expired_token_is_renewed_once(new_etcd, tmp_path, kind):
    etcd = with_auth(new_etcd(jwt_flag(tmp_path, "3s") if kind == "jwt" else "--auth-token-ttl=1"))
    async with gateway_to(etcd.urls) as gateway:
        await read_many_at_once(gateway)
        assert etcd.logins() == 1
        while etcd.logins() == 1:
            # A simple token expires only while it is not used, and etcd gives no other sign of that.
            await asyncio.sleep(2.1 if kind == "simple" else 0.2)
            await read_many_at_once(gateway)
        assert etcd.logins() == 2


async def test_a_change_of_roles_or_of_member_costs_one_login(new_etcd, tmp_path):
    etcd = with_auth(new_etcd(jwt_flag(tmp_path), members=3))
    leader = etcd.leader()
    follower = (leader + 1) % 3
    async with gateway_to([etcd.urls[follower], etcd.urls[leader]]) as gateway:
        await read_many_at_once(gateway)
        etcd.ask("auth/role/add", follower, name="another")
        await read_many_at_once(gateway)
        assert (etcd.logins(follower), etcd.logins(leader)) == (2, 0)
        etcd.members[follower].end()
        await read_many_at_once(gateway)
        assert etcd.logins(leader) == 1


async def test_a_login_outlasts_an_impatient_request(shared_etcd):
    before = shared_etcd.logins()
    async with gateway_to(shared_etcd.urls) as gateway:
        shared_etcd.members[0].signal(signal.SIGSTOP)
        try:
            for _ in range(3):
                with pytest.raises(NoAnswer, match="silent"):
                    await gateway.ask(*READ, 0.01)
                gateway.forget_tokens()
        finally:
            shared_etcd.members[0].signal(signal.SIGCONT)
        await gateway.ask(*READ, PATIENCE)
    assert shared_etcd.logins() == before + 1


def test_a_refusal_in_mid_run_only_delays_calls(processes, new_etcd, login, password_file):
    etcd = with_auth(new_etcd())
    server = Service(processes, etcd.flag, *login, "--etcd-lease-seconds=2").active()
    set_password = partial(etcd.ask, "auth/user/changepw", name="rdzv")
    with rdzv.join("job", size=1, endpoint=server.endpoint) as group:
        password_file.write_text("second\n")
        set_password(password="second")
        assert group.store.add("count") == 1
        assert "refuses" not in server.stderr

        set_password(password="third")
        adding = in_background(group.store.add, "count")
        server.expect("not active: etcd refuses the password", "stderr")
        etcd.grant("rdzv", "/rdzv", "READ")
        password_file.write_text("third\n")
        server.expect("not active: etcd refuses --etcd-user the permission", "stderr")
        assert not adding.done()
        etcd.grant("rdzv", "/rdzv", "READWRITE")
        assert adding.result(PATIENCE) == 2
        assert is_active(server)


def test_a_denied_compaction_is_one_warning(processes, small_journal, monkeypatch, caplog):
    """etcd 3.4 lets any user compact, so the denial is put in here."""
    ask, denials = Gateway.ask, []

    async def deny_compaction(self, method, request, patience):
        if method == "kv/compaction":
            denials.append(request)
            raise error_for_message("", "etcdserver: permission denied")
        return await ask(self, method, request, patience)

    monkeypatch.setattr(Gateway, "ask", deny_compaction)
    etcd = Etcd(processes, 1, *QUICK)
    with serve(etcd, etcd_lease_seconds=60) as server:
        wait_until(lambda: add(server) and len(denials) > 1)
    assert caplog.text.count("--auto-compaction-retention") == 1
    assert "not active" not in caplog.text


@asynccontextmanager
async def stand_in(tokens, echo=lambda text: web.Response(status=502, text=text)):
    """A gateway to a server that gives these tokens in turn, and takes only "fresh". After that it echoes a login."""

    async def answer(request):
        if request.match_info["method"] == "auth/authenticate":
            if not tokens:
                return echo(await request.text())
            return web.json_response({"header": {}, "token": tokens.pop(0)})
        if request.headers["Authorization"] == "fresh":
            return web.json_response({"result": {"TTL": "3"}})
        return web.json_response({"error": {"code": 16, "message": "etcdserver: invalid auth token"}}, status=401)

    application = web.Application()
    application.router.add_post("/v3/{method:.*}", answer)
    async with HttpServer(application) as server, gateway_to([f"http://127.0.0.1:{server.port}"]) as gateway:
        yield gateway


async def test_a_keep_alive_renews_its_token_too():
    """etcd 3.4 does not look at the token of a keep-alive."""
    async with stand_in(["expired", "fresh"]) as gateway:
        assert await gateway.ask("lease/keepalive", {"ID": "1"}, PATIENCE) == {"TTL": "3"}


async def test_a_new_token_that_fails_is_a_refusal():
    async with stand_in(["bad", "bad", "fresh"]) as gateway:
        with pytest.raises(Refused, match="--auth-token"):
            await gateway.ask(*READ, PATIENCE)


async def test_a_page_that_repeats_the_password_is_not_quoted():
    async with stand_in([]) as gateway:
        with pytest.raises(NoAnswer, match=r"status 502$"):
            await gateway.ask(*READ, PATIENCE)


@pytest.mark.parametrize(("status", "finding"), [(400, "status 400"), (403, "refuses the request with status 403")])
async def test_a_proxys_json_is_not_quoted_either(status, finding):
    async with stand_in([], lambda text: web.json_response({"message": text}, status=status)) as gateway:
        with pytest.raises(Exception, match=finding) as caught:
            await gateway.ask("lease/keepalive", {"ID": "1"}, 1)
    assert "password" not in str(caught.value)
