"""Imports point one way."""

import ast

import pytest

from tests.support.processes import ROOT

INPUT_AND_OUTPUT = {"asyncio", "socket", "select", "threading", "time", "pathlib", "sqlite3", "subprocess"}
SERVICE = {f"rendezvous.{layer}" for layer in ("cli", "agent", "server", "web", "journal")}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("client/rdzv/blocking", {"rendezvous", "rdzv.aio"}),
        ("client/rdzv/aio", {"rendezvous", "rdzv.blocking"}),
        ("client/rdzv/handoff/torch", {"rendezvous"}),
        ("client/rdzv/protocol", {*INPUT_AND_OUTPUT, "os", "rdzv.session", "rdzv.host"}),
        ("client/rdzv/session", {*INPUT_AND_OUTPUT - {"socket"}, "rendezvous", "rdzv.aio", "rdzv.blocking"}),
        ("rendezvous/core", {*INPUT_AND_OUTPUT, *SERVICE, "os", "random", "pydantic", "rdzv.session"}),
        ("rendezvous/journal", SERVICE - {"rendezvous.journal"}),
        ("rendezvous/agent", {"rendezvous.cli"}),
        ("rendezvous/web", {"rendezvous.cli", "rendezvous.agent"}),
        ("rendezvous/server", {"rendezvous.cli", "rendezvous.agent"}),
    ],
)
def test_a_layer_imports_nothing_above_it(folder, forbidden):
    names = set(imports_of(folder))
    assert names
    assert not {name for name in names for banned in forbidden if f"{name}.".startswith(f"{banned}.")}


def test_import_rdzv_loads_only_the_standard_library_and_msgpack(processes):
    child = processes.python("""
        import sys
        before = set(sys.modules)
        import rdzv
        assert "asyncio" not in sys.modules
        rdzv.aio.join
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
        print(*sorted(name for name in loaded if "cython" not in name))
    """)
    assert child.succeeds() == "msgpack rdzv\n"
