"""The folder that the sidecar shares with the main container. wrapper.sh, its other end, describes the files."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Literal, NamedTuple

import rdzv.aio
from rdzv.tls import Tls
from rendezvous.agent.watch import probe

NO_LAUNCH = "-"
_POLL_SECONDS = 0.05
# Only the wrapper knows where the main container has mounted the volume.
_PROBE_VARIABLES = """\
if [ -n "${RDZV_DIR-}" ]; then
    [ -n "${PYTHONPATH-}" ] || export RDZV_PROBE_OWNS_PATH=1
    export PYTHONPATH="$RDZV_DIR/probe${PYTHONPATH:+:$PYTHONPATH}" RDZV_PROBE_FILE="$RDZV_DIR/control/probe.json"
    export RDZV_PROBE_DIR="$RDZV_DIR/control/probes" RDZV_PROBE_SITE="$RDZV_DIR/probe"
fi
"""
# Only the sidecar's own user can read the file. A main container of another user needs a token of its own.
_TOKEN_VARIABLE = """\
if [ -r "${RDZV_DIR-/rdzv}/token" ]; then
    read -r RDZV_TOKEN <"${RDZV_DIR-/rdzv}/token" && export RDZV_TOKEN
fi
"""
_SNAPSHOTS_VARIABLE = 'export RDZV_SNAPSHOTS="${RDZV_DIR-/rdzv}/snapshots"\n'
_OPEN_SERVER = "unset RDZV_TOKEN\nexport RDZV_INSECURE=1\n"
_CERTIFICATE = re.compile(r"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----.*?-----END \1-----", re.DOTALL)


class Report(NamedTuple):
    """The wrapper's state."""

    launch: str  # the last one that the wrapper has had an order for
    busy: bool  # whether any process of that launch is left
    pid: int | None  # the command's, in the main container
    code: int | None
    leaving: bool  # whether the wrapper was told to stop


class Volume:
    def __init__(self, folder: Path, with_probe: bool, tls: Tls | None, token: str | None) -> None:
        """`token` is the job's."""
        self._token, self._token_file = token, folder / "token"
        self.wrapper = folder / "run"
        self._tls, self._ca = tls, folder / "ca.pem"
        self._variables, self._ranks = folder / "env", folder / "ranks.json"
        self._control = folder / "control"
        self._fifo, self._lifeline = self._control / "bell", self._control / "lifeline"
        self._site_folder = folder / "probe" if with_probe else None
        self.probe_file, self.error_file = self._control / "probe.json", self._control / "error.json"
        self.snapshots_socket = folder / "snapshots"
        self.probe_folder = self._control / "probes"

    def prepare(self) -> None:
        """Whatever an earlier sidecar of this pod has left stays, since its wrapper may still be running."""
        # A volume that is mounted is the pod's alone. A folder that is made here may be on a host with other users.
        self._control.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._control.mkdir(exist_ok=True)
        self._control.chmod(0o777)  # The main container may run as any user.
        for fifo in (self._fifo, self._lifeline):
            with suppress(FileExistsError):
                os.mkfifo(fifo)
            fifo.chmod(0o666)
        if not (self._control / "order").exists():
            self.order(NO_LAUNCH, "stop")
        if self._site_folder is not None:
            self._site_folder.mkdir(exist_ok=True)
            self._site_folder.chmod(0o755)
            for module in probe.SITE_FOLDER.glob("*.py"):
                _replace(self._site_folder / module.name, module.read_text("utf-8"))
        if self._token is not None:
            _replace(self._token_file, f"{self._token}\n", 0o600)
        _replace(self.wrapper, resources.files(__package__).joinpath("wrapper.sh").read_text(), 0o755)

    def publish(self, ranks: dict[str, object], variables: dict[str, str], defaults: dict[str, str]) -> None:
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        lines += [f'export {name}="${{{name}-{value}}}"\n' for name, value in defaults.items()]
        if self._site_folder is not None:
            _replace(self.probe_file, "", 0o666)
            shutil.rmtree(self.probe_folder, ignore_errors=True)
            self.probe_folder.mkdir(exist_ok=True)
            self.probe_folder.chmod(0o777)
            lines.append(_PROBE_VARIABLES)
        lines.append(_SNAPSHOTS_VARIABLE)
        lines.append(_OPEN_SERVER if self._token is None else _TOKEN_VARIABLE)
        if self._tls is not None:
            lines.append(self._publish_tls(self._tls))
        _replace(self._variables, "".join(lines))
        _replace(self._ranks, json.dumps(ranks) + "\n")

    def unpublish(self) -> None:
        self._ranks.unlink(missing_ok=True)
        self._variables.unlink(missing_ok=True)

    def order(self, subject: str | int, verb: Literal["start", "hold", "stop", "kill", "exit"]) -> None:
        _replace(self._control / "order", f"{subject} {verb}\n")
        self._write_to_fifo(b"\n")  # This wakes the wrapper.

    def grant_lease(self, launch: str, serial: int, seconds: float) -> None:
        _replace(self._control / "lease", f"{launch} {serial} {max(seconds, 0):.3f}\n")
        self._write_to_fifo(b"\n")

    def hold_lifeline(self) -> int:
        """Returns a descriptor. If that is closed during a launch, the wrapper knows that the sidecar has died."""
        return os.open(self._lifeline, os.O_RDWR | os.O_NONBLOCK)

    def last_order(self) -> tuple[str, str]:
        subject, _, verb = _read(self._control / "order").strip().partition(" ")
        return subject, verb

    def report(self) -> Report | None:
        """None until the first wrapper has started."""
        match _read(self._control / "report").split():
            case [launch, state, code, intent, pid]:
                return Report(launch, state == "busy", _number(pid), _number(code), intent == "leaving")
        return None

    def wrapper_is_alive(self) -> bool:
        return self._write_to_fifo(b"")

    def wrapper_is_ready(self) -> bool:
        return self.wrapper_is_alive() and not self.wrapper_is_leaving()

    def wrapper_is_gone(self) -> bool:
        return self.report() is not None and not self.wrapper_is_alive()

    def wrapper_is_leaving(self) -> bool:
        return (report := self.report()) is not None and report.leaving

    def stderr_tail(self) -> bytes:
        """It is written when the last of the command's processes has gone."""
        with suppress(FileNotFoundError):
            return (self._control / "stderr").read_bytes()
        return b""

    def _publish_tls(self, tls: Tls) -> str:
        """Returns the lines for `env`. Without them, the server would refuse a join in the command."""
        settings = ["RDZV_TLS=1"]
        if tls.server_name:
            settings.append(f"RDZV_TLS_SERVER_NAME={shlex.quote(tls.server_name)}")
        if tls.ca is not None:
            # The file may also hold a private key. If it is missing during a renewal, the last copy stays.
            if certificates := [match[0] for match in _CERTIFICATE.finditer(_read(Path(tls.ca)))]:
                _replace(self._ca, "\n".join([*certificates, ""]))
            settings.append(f'RDZV_TLS_CA="${{RDZV_DIR-/rdzv}}/{self._ca.name}"')
        return f'[ -n "${{RDZV_TLS-}}${{RDZV_TLS_CA-}}" ] || export {" ".join(settings)}\n'

    def _write_to_fifo(self, data: bytes) -> bool:
        """Returns whether the wrapper has it open."""
        try:
            fifo = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # A FIFO with no reader does not open.
            return False
        with suppress(OSError):  # It is full, so the wrapper will wake anyway, or the wrapper has just gone.
            os.write(fifo, data)
        os.close(fifo)
        return True


def describe_ranks(group: rdzv.aio.Group) -> dict[str, object]:
    """What ranks.json holds. The HTTP port serves it too."""
    names = "job name generation restarts rank size worker_ranks world_size master_addr master_port"
    return {name: getattr(group, name) for name in names.split()} | {"worker_ranks": list(group.worker_ranks)}


async def until(condition: Callable[[], object], timeout: float = float("inf")) -> bool:
    """Returns whether it came true in time."""
    clock = asyncio.get_running_loop().time
    give_up_at = clock() + timeout
    while not condition():
        if clock() >= give_up_at:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


def _number(word: str) -> int | None:
    return int(word) if word.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def _replace(path: Path, text: str, mode: int = 0o644) -> None:
    """Atomic: a reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
    draft.replace(path)
