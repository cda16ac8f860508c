"""Finds where a program has done more than import and define, since a standby's imports come before all of that.

A statement counts if it is a call, or assigns to an attribute or an item: it may patch a module, seed a generator or
change the working directory. Changes to the variables and to `sys.path` do not, since a standby notices those itself.
"""

import ast
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable, Iterator  # noqa: UP035

_NOTICED = ("os.environ", "os.putenv", "os.unsetenv", "sys.path", "print", "load_dotenv", "dotenv.load_dotenv")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_first_lines: "dict[str, dict[str, int]]" = {}  # by file, and then by function


def first_before(frame: "FrameType | None", is_own: "Callable[[str], bool]") -> str:
    """The place of one that has run before this frame got to its present line, or nothing."""
    reached = {}
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(file, str) and is_own(file):
            reached[file, "<module>"] = sys.maxsize
    while frame is not None:
        if is_own(frame.f_code.co_filename):
            reached[frame.f_code.co_filename, frame.f_code.co_name] = frame.f_lineno
        frame = frame.f_back
    for (file, scope), line in reached.items():
        if _first_lines_in(file).get(scope, sys.maxsize) < line:
            return f"{file}:{_first_lines[file][scope]}"
    return ""


def _first_lines_in(file: str) -> "dict[str, int]":
    if file not in _first_lines:
        try:
            with open(file, "rb") as source:
                tree = ast.parse(source.read())
        except (OSError, SyntaxError, ValueError):
            _first_lines[file] = {}
        else:
            scopes = [
                ("<module>", tree),
                *((each.name, each) for each in ast.walk(tree) if isinstance(each, _DEFINITIONS)),
            ]
            lines = sorted((line, name) for name, scope in scopes for line in _effects(scope))
            _first_lines[file] = {name: line for line, name in reversed(lines)}
    return _first_lines[file]


def _effects(node: ast.AST) -> "Iterator[int]":
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr):
            last = child.value.values[-1] if isinstance(child.value, ast.BoolOp) else child.value
            changed = [last.func] if isinstance(last, ast.Call) else []
        else:
            targets = getattr(child, "targets", None) or [getattr(child, "target", None)]
            changed = [each for each in targets if isinstance(each, (ast.Attribute, ast.Subscript))]
        if any(not _dotted(each).startswith(_NOTICED) for each in changed):
            yield getattr(child, "lineno", 0)
        elif not isinstance(child, (ast.expr, *_DEFINITIONS)):
            yield from _effects(child)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return _dotted(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", "")
