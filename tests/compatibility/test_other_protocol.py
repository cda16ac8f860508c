"""A client and a server with different versions of the protocol say so at once, and name both."""

import pytest

from tests.compatibility.versions import TODAY

pytestmark = pytest.mark.needs_history


@pytest.mark.parametrize("is_client_old", [True, False], ids=["old client", "old server"])
def test_an_agent_is_refused_before_it_starts_a_worker(released, processes, is_client_old):
    client, server = (released, TODAY) if is_client_old else (TODAY, released)
    agent = client.rdzv(
        processes, "run", "--job=job", "--endpoint", server.server(processes).endpoint, "--", "touch", "ran"
    )
    assert (agent.wait(), (processes.folder / "ran").exists()) == (5, False)
    assert f"protocol version {2 - is_client_old}, and the server {1 + is_client_old}" in agent.stderr
