"""Every name, parameter and flag that a release offered still exists. The lists come from the release's own files."""

import ast
import json
import re

import pytest

from tests.compatibility.versions import TODAY

pytestmark = pytest.mark.needs_history

# Their `__all__` is for the server's other packages. What the docs import from them is still checked.
SERVER_INTERNALS = ("rendezvous.core", "rendezvous.journal")
# Users get these objects from a function, and never call the class.
PRIVATE_CONSTRUCTORS = {"Group", "Communicator", "EmbeddedServer"}
# CHANGELOG.md has each of these.
CHANGED_DEFAULTS = ("join: stop_timeout", "join: ttl", "join: reconnect_grace", "run_gang: ttl")
# These were for the agent, and no page showed them.
UNDOCUMENTED = ("Server: workers_store", "Server: runs_in_agent", "Server: the positional parameters have moved")


def describe(version, processes, names):
    return json.loads(version.program(processes, "describe.py", *sorted(names)).succeeds())


def exported_names(root):
    for folder, package in ((root / "client", "rdzv"), (root, "rendezvous")):
        for path in (folder / package).rglob("*.py"):
            module = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            found = re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.MULTILINE | re.DOTALL)
            if found and not module.startswith(SERVER_INTERNALS):
                yield from (f"{module}:{name}" for name in ast.literal_eval(found[1]))


def user_documentation(root):
    paths = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.py")]
    return "\n".join(path.read_text() for path in paths if path.name != "architecture.md")


def documented_names(text):
    """It also finds host names and the like, which do not resolve in the release either."""
    yield from re.findall(r"\b(?:rdzv|rendezvous)(?:\.\w+)+", text)
    for module, names in re.findall(r"^\s*from ((?:rdzv|rendezvous)[\w.]*) import ([\w, ]+)", text, re.MULTILINE):
        yield from (f"{module}.{name.split()[0]}" for name in names.split(","))


def broken_calls(old, new):
    """Ways in which a call that the `old` parameters accepted would now fail, or mean something else."""
    yield from (f"{name} is gone or has changed" for name, *rest in old if [name, *rest] not in new)
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and [name, kind, default] not in old:
            yield f"{name} is now required"
    old_order, new_order = ([name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (old, new))
    if new_order[: len(old_order)] != old_order:
        yield "the positional parameters have moved"


def test_public_names_keep_their_paths_attributes_and_parameters(released, processes):
    documentation, exported = user_documentation(released.root), set(exported_names(released.root))
    old = describe(released, processes, exported | set(documented_names(documentation)))
    assert exported | {"rdzv.handoff.mpi", "rdzv.aio.join"} <= old.keys()
    assert {"store", "rank", "barrier"} <= old["rdzv:Group"]["attributes"].keys()
    new = describe(TODAY, processes, old)
    problems = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in (name for name in new if "parameters" in old[name]):
        if re.split("[.:]", name)[-1] not in PRIVATE_CONSTRUCTORS:
            problems += [f"{name}: {each}" for each in broken_calls(old[name]["parameters"], new[name]["parameters"])]
        for attribute, parameters in old[name]["attributes"].items():
            # The server's classes also have attributes for each other, so only the documented ones count.
            if name.startswith("rendezvous") and not re.search(rf"(`|\bserver\.){attribute}[`(]", documentation):
                continue
            if attribute in new[name]["attributes"]:
                changes = broken_calls(parameters, new[name]["attributes"][attribute])
                problems += [f"{name}.{attribute}: {each}" for each in changes]
            else:
                problems.append(f"{name}.{attribute} is gone")
    assert not [
        each
        for each in problems
        if not each.removesuffix(" is gone or has changed").endswith(CHANGED_DEFAULTS + UNDOCUMENTED)
    ]


def test_entry_points_keep_their_subcommands_and_flags(released, processes):
    def offered(version):
        described = describe(version, processes, version.entry_points.values())
        return {
            (*entry_point, flag)
            for entry_point, target in version.entry_points.items()
            for flag in described[target].get("flags", [""])
        }

    old = offered(released)
    assert {("scripts", "rdzv", "run --nnodes"), ("scripts", "rdzv-server", "--state-dir")} <= old
    assert not old - offered(TODAY)


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        ([["key", "POSITIONAL_OR_KEYWORD", None], ["timeout", "KEYWORD_ONLY", "5"]], False),
        ([["key", "POSITIONAL_OR_KEYWORD", None], ["timeout", "KEYWORD_ONLY", None]], True),
        ([["name", "POSITIONAL_OR_KEYWORD", None]], True),
        ([["key", "KEYWORD_ONLY", None]], True),
        ([["job", "POSITIONAL_OR_KEYWORD", "None"], ["key", "POSITIONAL_OR_KEYWORD", None]], True),
    ],
)
def test_the_comparison_of_parameters_allows_only_additions(new, is_broken):
    assert bool(list(broken_calls([["key", "POSITIONAL_OR_KEYWORD", None]], new))) == is_broken
