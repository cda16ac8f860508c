"""Intel's libraries have an environment of their own, since their MPI has the same file names as MPICH."""

import pytest


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    for name, value in {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "CCL_KVS_IFACE": "lo"}.items():
        monkeypatch.setenv(name, value)
