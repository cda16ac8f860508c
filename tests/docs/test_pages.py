"""The pages keep up with the code, and no snippet on them is left without a test."""

import ast
import inspect
import re

import pytest

import rdzv
from rdzv.protocol.messages import RankAssignment
from rdzv.protocol.operations import OPERATIONS
from rendezvous.cli.control import abort, cordon, restart, token
from rendezvous.cli.doctor import doctor
from rendezvous.cli.logs import logs
from rendezvous.cli.page import page as page_command
from rendezvous.cli.run import run as run_command
from rendezvous.cli.scripts import barrier, kv
from rendezvous.cli.server import main as server_command
from rendezvous.cli.sidecar import sidecar
from rendezvous.cli.status import hostfile, stacks, status
from tests.support import manual
from tests.support.processes import ROOT


def page(name):
    return (ROOT / name).read_text()


def requested_snippets():
    """Read from the tests' source, since no single run of pytest has the long tests and all the environments."""
    for path in (ROOT / "tests").rglob("test_*.py"):
        if "import shown" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "shown":
                    yield manual.shown(*map(ast.literal_eval, node.args))


def test_every_snippet_has_a_test():
    requested = set(requested_snippets())
    untested = [each for name in manual.PAGES for each in manual.snippets(name) if each not in requested]
    assert not untested, "run each of these in a test, with tests.support.manual.shown"


def test_no_command_hides_in_a_block_with_no_language():
    diagrams = [text for name in manual.PAGES for language, text in manual.blocks(name) if not language]
    assert [text for text in diagrams if not re.search("[─│▶]", text)] == []


def test_output_may_differ_from_the_page_only_in_what_changes_between_runs():
    snippet = manual.Snippet("", "sh", "", "rank 2 (pid 42) at /src/a.py:10 for 5 s, ...\n...\n")
    assert not snippet.missing_from("first\nrank 2 (pid 7)  at /tmp/x/a.py:10 for 0.3 s, and more")
    assert snippet.missing_from("rank 3 (pid 7) at /tmp/x/a.py:10 for 0.3 s, and more")
    assert snippet.missing_from("rank 2 (pid 7) at /tmp/x/a.py:11 for 0.3 s, and more")


@pytest.mark.parametrize("name", manual.PAGES)
def test_commands_in_the_prose_have_real_targets_and_flags(name):
    text = manual.PAGES[name].read_text()
    targets = re.findall(r"^([\w-]+):", page("Makefile"), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    commands = {f"rdzv {each.name}": each for each in (abort, cordon, doctor, restart, run_command, stacks, status)}
    for command, rest in re.findall(r"`(rdzv \w+|rdzv-server) ([^`]*)`", text):
        if found := (commands | {"rdzv-server": server_command}).get(command):
            assert set(re.findall(r"--[\w-]+", rest)) <= {flag for each in found.params for flag in each.opts}


def test_the_protocol_page_has_every_operation_with_its_arguments():
    text = page("docs/protocol.md")
    for_agents = " ".join(rdzv.protocol.__doc__.split())
    for name, rules in OPERATIONS.items():
        arguments = ", ".join(rules)
        row = rf"^\|[^|]*`{name}`[^|]*\| {f'`{arguments}` ' * bool(rules)}\|"
        assert re.search(row, text, re.MULTILINE) or f"- {name}({arguments}):" in for_agents, name
    assert f"[{', '.join(RankAssignment._fields)}]" in text.replace("\n", " ")


def test_the_api_page_has_every_public_name():
    names = {*rdzv.__all__, *inspect.signature(rdzv.join).parameters, *dir(rdzv.Group), *dir(rdzv.Store)}
    text = page("docs/api.md")
    assert not {name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}[`(]", text)}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (server_command, "docs/server.md"),
        (run_command, "docs/run.md"),
        (sidecar, "docs/kubernetes.md"),
        (hostfile, "docs/backends.md"),
        (token, "docs/security.md"),
        *(
            (each, "docs/operating.md")
            for each in (
                status,
                logs,
                page_command,
                stacks,
                doctor,
                cordon,
                restart,
                abort,
                barrier,
                kv.commands["get"],
            )
        ),
    ],
)
def test_a_commands_page_has_every_flag(command, name):
    text = page(name) + page("docs/torchrun.md") * (command is run_command)
    flags = {option.opts[0] for option in command.params if option.param_type_name == "option"} - {"--version"}
    assert not {flag for flag in flags if not re.search(rf"^\|[^|]*`{flag}`", text, re.MULTILINE)}


@pytest.mark.parametrize("path", manual.PAGES.values(), ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_pytorch_page_has_every_key_of_rdzv_conf():
    from rendezvous.agent.plan.synonyms import KEYS

    assert not {key for key in KEYS if f"`{key}`" not in page("docs/pytorch.md")}


def test_the_backends_page_has_every_type_of_oneccl():
    from rdzv.handoff.oneccl import DATA_TYPES, REDUCTIONS

    assert not {name for name in (*DATA_TYPES, *REDUCTIONS) if f"`{name}`" not in page("docs/backends.md")}


def test_each_promise_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    names = re.findall(r"`(test_\w+)`", page("tests/proof/__init__.py"))
    assert names
    assert not [name for name in names if f"def {name}(" not in sources]


def source_text():
    return "".join(path.read_text() for folder in ("client", "rendezvous") for path in (ROOT / folder).rglob("*.py"))


def test_each_message_in_troubleshooting_is_in_the_source():
    messages = re.findall(
        r"^\| `([^`]+)` \|", page("docs/troubleshooting.md").partition("## Variables")[0], re.MULTILINE
    )
    source = source_text()
    assert (len(messages) > 10, [each for each in messages if each not in source]) == (True, [])


def test_each_variable_is_listed():
    listed = page("docs/troubleshooting.md") + page("docs/run.md") + page("docs/kubernetes.md")
    names = set(re.findall(r"\bRDZV_(?!PROBE|STANDBY|SERVER)[A-Z_]+", source_text()))
    assert {name for name in names if f"`{name}`" not in listed} == set()
