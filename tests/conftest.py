import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import rendezvous
from tests import cases
from tests.support import leaks
from tests.support.front_ends import Client
from tests.support.processes import Processes
from tests.support.proxy import Proxy
from tests.support.versions import torch_lacks

# PyTorch's store looks up the name of every address it meets. No test should wait for DNS, or reach it.
os.environ["RES_OPTIONS"] = "attempts:0"

# A shell's background job ignores Ctrl-C and QUIT, and the children that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
    signal.signal(signal.SIGHUP, lambda *_: None)  # It still survives a hang-up, but a program inherits no handler.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def secret_of_the_tests(tmp_path_factory):
    """The tests leave the user's own secret alone."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True)
def no_leaks():
    """Gives the set of what may stay."""
    before = leaks.alive()
    yield before
    if left := leaks.left_since(before):
        pytest.fail(f"the test left behind {', '.join(left)}", pytrace=False)


@pytest.fixture(autouse=True)
def clean_environment(no_leaks, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / os.urandom(4).hex()))
    for name in list(os.environ):
        if name.startswith(("RDZV_", "SLURM", "OMPI_", "PMI", "TORCHELASTIC_", "PET_")) or name in (
            "RANK",
            "WORLD_SIZE",
        ):
            monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # hundreds of children would each compile rdzv
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def server(monkeypatch, caplog):
    """A server in this process, which clients here and in child processes find through the environment."""
    with rendezvous.serve() as running:
        monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
        yield running
        leaks.end_clients_of(running.port)
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def daemon(processes, monkeypatch):
    """A server in a process of its own."""
    running = processes.server()
    monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
    return running


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as running:
        yield running


@pytest.fixture(params=["blocking", "aio"])
async def client(request, server):
    front_end = Client(request.param == "blocking")
    yield front_end
    await front_end.end()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    cases.spread(items, is_whole=not any("[" in each for each in config.args))
    gc.freeze()  # Each full collection would otherwise look at all of PyTorch.


def missing_from_torch(item):
    return [need for marker in item.iter_markers("needs_torch") for need in marker.args if torch_lacks(need)]


def pytest_runtest_setup(item):
    if missing := missing_from_torch(item):
        pytest.skip(f"it needs a newer PyTorch: {', '.join(missing)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every outside program, so there a skip would hide a test that never runs."""
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("needs_history")
    if report.skipped and os.environ.get("CI") and not (may_skip or missing_from_torch(item)):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
