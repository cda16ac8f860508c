"""Which token a client or a server uses: an argument, a file, a variable or the user's own secret."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from rdzv.launchers import job_name
from rdzv.own_secret import own_secret_file, secret_of_process
from rdzv.protocol.messages import TOKEN_LENGTH_MAX
from rdzv.protocol.tokens import is_job_token, job_token
from rdzv.session.arguments import given_or_environment, unquoted
from rdzv.session.masking import hide

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Token(NamedTuple):
    text: str
    source: str  # in words, for messages
    is_given: bool = True  # rather than the user's own secret

    def __repr__(self) -> str:
        return f"Token({self.source})"


def choose_token(job: str, token: str | None, insecure: bool) -> Token | None:
    """None is for a server that is open. An argument outranks a variable, and that the user's own secret."""
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    if not isinstance(insecure, bool):
        raise TypeError(f"insecure must be True or False, not {type(insecure).__name__}")
    if token := (token or "").strip():
        if insecure:
            raise ValueError("a token is for a server that is closed, and insecure for one that is open: drop one")
        return _checked(Token(token, "the given token"))
    return None if insecure or _is_insecure_by_variable() else default_token(job)


def default_token(job: str) -> Token:
    if (token := given_or_environment(None, "RDZV_TOKEN")) is None:
        return _own_secret()
    # A worker has its job's token. If that comes from its user's secret, it can reach the user's other jobs too.
    if is_job_token(token) and (its_job := given_or_environment(None, "RDZV_JOB") or job_name()) not in (None, job):
        with suppress(ValueError):
            if job_token((secret := _own_secret()).text, str(its_job)) == token:
                return secret
    return _checked(Token(token, "RDZV_TOKEN"))


def read_token(token_file: str | os.PathLike[str] | None) -> str | None:
    """No flag takes the token itself, as it would show in the process list."""
    return None if token_file is None else token_in_file(token_file)


def token_in_file(path: str | os.PathLike[str]) -> str:
    """The file holds the token alone, or sets RDZV_TOKEN as a shell or systemd would read it."""
    lines = [line for each in secret_in_file(path, "token").splitlines() if (line := each.strip())]
    lines = [re.sub(r"(?<=['\"]);$", "", re.sub(r"\s+#.*", "", line)) for line in lines if not line.startswith("#")]
    settings = (re.fullmatch(r"(?:export\s+)?(?:RDZV_)?TOKEN\s*=\s*(.*)", line) for line in lines)
    tokens = [each[1] for each in settings if each][-1:] or lines or [""]
    if len(tokens) > 1:
        raise ValueError(f"{path} has several lines: it must hold the token alone, or a line RDZV_TOKEN=...")
    if not (token := unquoted(tokens[0])):
        raise ValueError(f"{path} holds no token: a line that starts with # is a comment")
    return token


def secret_in_file(path: str | os.PathLike[str], what: str, strip: str | None = None) -> str:
    """The file's text, stripped of the characters in `strip`, or by default of white space."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            secret = file.read().strip(strip)
    except OSError as error:
        raise ValueError(f"cannot read the {what} file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"cannot read {path} as UTF-8 text") from None
    if not secret:
        raise ValueError(f"{path} holds no {what}")
    return secret


def _own_secret() -> Token:
    if (path := own_secret_file()) is None:
        return _checked(Token(secret_of_process(), "a secret of this process alone, as no folder can hold one", False))
    try:
        if not (secret := token_in_file(path)).isprintable():  # A crash can leave zeros.
            raise ValueError(f"{path} is damaged")
    except ValueError as problem:
        raise ValueError(f"{problem}; delete it, and a new secret is made") from None
    return _checked(Token(secret, f"the secret in {path}", False))


def _is_insecure_by_variable() -> bool:
    text = given_or_environment(None, "RDZV_INSECURE") or "0"
    if (is_insecure := _SWITCH.get(text.lower())) is None:
        raise ValueError(f"RDZV_INSECURE must be 1 or 0, not {text!r}")
    if is_insecure and given_or_environment(None, "RDZV_TOKEN"):
        raise ValueError("RDZV_TOKEN is for a server that is closed, and RDZV_INSECURE for one that is open: unset one")
    return is_insecure


def _checked(token: Token) -> Token:
    if len(token.text) > TOKEN_LENGTH_MAX:
        raise ValueError(f"{token.source} is too long: a token has at most {TOKEN_LENGTH_MAX} characters")
    if token.text.encode(errors="replace").decode() != token.text:
        raise ValueError(f"{token.source} is not UTF-8 text")
    hide(token.text)
    return token
