"""The part of the probe that finds the first thing that went wrong, and describes it within a bound.

An exception is *unwinding* while a `finally`, an `__exit__`, or an `except` that can only raise or exit, cleans up
after it. If that blocks or fails, the exception is still the cause. One that an `except` may get over is not.
"""

import dis
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_CHAIN_LENGTH_MAX, _MESSAGE_LENGTH_MAX = 16, 8000
_RAISING = ("RERAISE", "RAISE_VARARGS", "END_FINALLY", "WITH_EXCEPT_START")
_PLAIN_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def without_middle(text: str, length_max: int) -> str:
    if len(text) <= length_max:
        return text
    return f"{text[: length_max // 2]}\n[... {len(text) - length_max} characters cut ...]\n{text[-length_max // 2 :]}"


def describe_chain(exception: "BaseException | None", text_of: "Any" = str) -> "list[tuple[str, str, str]]":
    """The fields of `Raised` in rdzv/session/symptoms.py, for the exception and for those that led to it."""
    chain: list[tuple[str, str, str]] = []
    while exception is not None and len(chain) < _CHAIN_LENGTH_MAX:
        kind = type(exception)
        try:
            message = without_middle(text_of(exception), _MESSAGE_LENGTH_MAX)
        except Exception:
            message = ""
        chain.append((f"{kind.__module__}.{kind.__qualname__}", (stack_of(exception) or [("", 0, "")])[0][0], message))
        before = exception.__cause__ if exception.__suppress_context__ else exception.__context__
        exception = before or vars(exception).get("rdzv_first_cause")
    return chain


def stack_of(exception: BaseException) -> "list[tuple[str, int, str]]":
    """The innermost frame comes first."""
    stack, traceback = [], exception.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        stack.append((code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return stack[::-1]


def without_groups(exception: "Any") -> BaseException:
    """An ExceptionGroup's own message tells nothing."""
    while isinstance(exception, getattr(sys.modules["builtins"], "BaseExceptionGroup", ())):
        exception = exception.exceptions[0]  # type: ignore[union-attr]
    return exception  # type: ignore[no-any-return]


def first_of(exception: BaseException) -> BaseException:
    """The exception itself, or the one whose clean-up has raised it."""
    for _ in range(_CHAIN_LENGTH_MAX):
        before, traceback = exception.__context__, exception.__traceback__
        if not isinstance(before, Exception) or before.__traceback__ is None:
            break
        frame = before.__traceback__.tb_frame
        while traceback is not None and traceback.tb_frame is not frame:
            traceback = traceback.tb_next
        if traceback is None:
            break
        is_raise = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
        # A `raise` in an `except` puts the error in the program's own words.
        if not (_is_in_finally if is_raise else _goes_on_raising)(frame.f_code, traceback.tb_lasti):
            break
        exception = before
    return exception


def unwinding_in(thread: int) -> "BaseException | None":
    """Before Python 3.10, no other thread can know."""
    handled: object = sys._current_exceptions().get(thread) if hasattr(sys, "_current_exceptions") else None
    exception = handled[1] if isinstance(handled, tuple) else handled
    if not isinstance(exception, Exception) or exception.__traceback__ is None:
        return None
    frame = exception.__traceback__.tb_frame
    return first_of(exception) if _goes_on_raising(frame.f_code, frame.f_lasti) else None


def plain_text(exception: BaseException) -> str:
    """For the probe's thread, where `str` must not run the program's code or read a tensor."""
    is_plain = all(type(each) in (str, int, float, bytes) for each in exception.args)
    return str(exception) if is_plain and not hasattr(type(exception).__str__, "__code__") else ""


_verdicts: "dict[tuple[CodeType, int], bool]" = {}  # of the last question, since a handler may last for days


def _goes_on_raising(code: "CodeType", offset: int) -> bool:
    """Whether the handler that stands at this offset cannot get over its exception."""
    verdict = _verdicts.get((code, offset))
    if verdict is None:
        verdict = _ends_of(list(dis.get_instructions(code)), offset) == {"raises"}
        _verdicts.clear()
        _verdicts[code, offset] = verdict
    return verdict


def _ends_of(steps: "list[dis.Instruction]", offset: int) -> "set[str]":
    """Follows every way on from there."""
    indexes = {each.offset: index for index, each in enumerate(steps)}
    ends, seen, todo = set(), set(), [sum(each.offset <= offset for each in steps) - 1]
    while todo:
        index = todo.pop()
        if index in seen or index >= len(steps):
            continue
        seen.add(index)
        name, value = steps[index].opname, steps[index].argval
        is_exit = "LOAD" in name and value in ("exit", "_exit") and _is_given_a_failure(steps[index + 1 : index + 3])
        if name in _RAISING or is_exit:
            ends.add("raises")
        elif name == "POP_EXCEPT" or name.startswith("RETURN"):
            ends.add("goes on")
        else:
            todo += [indexes[value]] if "JUMP" in name or name == "FOR_ITER" else []
            todo += [] if name.startswith(_PLAIN_JUMPS) else [index + 1]
    return ends


def _is_given_a_failure(steps: "list[dis.Instruction]") -> bool:
    return any(each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and each.argval for each in steps)


def _is_in_finally(code: "CodeType", offset: int) -> bool:
    """Before Python 3.11, nothing marks where a handler starts."""
    names = [each.opname for each in dis.get_instructions(code) if each.offset <= offset]
    starts = [index for index, name in enumerate(names) if name == "PUSH_EXC_INFO"]
    return (
        bool(starts) and names[starts[-1] + 1] != "POP_TOP" and not any("MATCH" in each for each in names[starts[-1] :])
    )
