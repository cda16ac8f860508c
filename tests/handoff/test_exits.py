import sys

import pytest

OPENING = """
import atexit, multiprocessing, multiprocessing.util, sys
from sys import exit as bye
from rdzv.handoff.exits import exit_watch

def work():
    exit_watch().begin()
    multiprocessing.util.Finalize(None, lambda: print(exit_watch().failure() is not None), exitpriority=0)
    {ending}

if __name__ == "__main__":
    {start}
"""
ENDINGS = {
    "pass": False,
    "sys.exit()": False,
    "sys.exit(0)": False,
    "import contextlib\n    with contextlib.suppress(SystemExit): sys.exit(2)": False,
    "sys.exit(3)": True,
    "sys.exit('no data')": True,
    "raise KeyError": True,
    "raise SystemExit(1)": True,
    "raise SystemExit(0)": False,
    "exit(1)": True,
    "bye(1)": True,
    "sys.exit(256)": False,
    "type('App', (), dict(stop=sys.exit))().stop()": False,
    "import code; code.InteractiveInterpreter().runsource('1 / 0')": False,
    "try: sys.exit(2)\n    except SystemExit as caught: assert caught.code == 2": False,
}
STARTS = {"main": "work()", "with": "with open(__file__): work()"}
STARTS |= {name: f"multiprocessing.get_context({name!r}).Process(target=work).start()" for name in ("fork", "spawn")}


@pytest.mark.parametrize("start", STARTS)
def test_an_exit_handler_learns_whether_the_program_has_failed(processes, tmp_path, start):
    children = {}
    for number, ending in enumerate(ENDINGS):
        (script := tmp_path / f"script{number}.py").write_text(OPENING.format(ending=ending, start=STARTS[start]))
        children[ending] = processes.start(sys.executable, script)
    for child in children.values():
        child.wait()
    assert {ending: child.stdout for ending, child in children.items()} == {k: f"{v}\n" for k, v in ENDINGS.items()}


@pytest.mark.parametrize("code", [0, 2])
def test_it_learns_what_the_main_function_has_returned(processes, code):
    child = processes.python(OPENING.format(ending=f"return {code}", start="sys.exit(work())"))
    assert (child.wait(), child.stdout) == (code, f"{bool(code)}\n")


def test_an_exit_with_a_message_is_the_cause_and_one_with_a_code_gives_way_to_the_exception(processes):
    def cause(status):
        ending = f"try: int('x')\n    except ValueError: sys.exit({status!r})"
        source = OPENING.replace("exit_watch().failure() is not None", "type(exit_watch().failure()).__name__")
        (child := processes.python(source.format(ending=ending, start="work()"))).wait()
        return child.stdout

    assert [cause("no data"), cause(1)] == ["SystemExit\n", "ValueError\n"]
