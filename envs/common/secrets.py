"""Secrets among a task's options, such as api_key=... . They live in the environment, and never in the settings.

The settings hold HIDDEN in a secret's place, so nothing that stores or sends them can leak it.
Only the task's __init__ is given the secret. Where a message would quote one, it is masked.
"""

import functools
import os
import re
from typing import Any

from .task import UserError

FROM_ENVIRONMENT = "env:"
PLAIN = r"(?:api|access|secret|private|auth)[_-]?(?:key|token)s?|passw(?:or)?d|passphrase|secret"
SECRET_NAME = rf"(?:\A|[_-])(?:{PLAIN})\Z"
SECRET_INSIDE = rf"://[^/:@\s]*:[^/\s]+@|://\S*[?&](?:{PLAIN}|key|token|sig|signature)="  # a URL
HIDDEN = "<secret>"
SURE = r"(?:api|access|secret|private)[_-]?(?:key|token)|passw(?:or)?d|passphrase|bearer"
LIKELY = r"key|token|secret|credentials?|auth|authorization|cookie"  # key=red may be a game's
ORDINARY = r"answer|question|prompt|label|text|image|input|output|target|sort|stop|end|eos|bos|pad"  # as in answer_key
RANDOM = r"(?=[\w.+/-]{0,99}\d)(?=[\w.+/-]{0,99}[a-zA-Z])\w[\w.+/-]{11,}"  # a long word of letters and digits

# A name is the option's own, or one inside its value: in a URL, in JSON or in a header.
START = r"""(?:\A|[?&;,="'\n] ?)"""
REST = r"(?![\w-]*(?:file|path|dir|env|var|url)\b)s?(?![a-z])[\w-]*"  # api_key_file only says where the secret is
EQUALS = r"""["']?\s*[=:][\s"'\[]*(?:(?:bearer|basic|token) )?"""
FORMS = [  # in each, the group is the secret
    rf"""{START}[\w.-]*?(?:{SURE}){REST}{EQUALS}([^"'&]+)""",
    rf"""{START}(?!(?:{ORDINARY})[_-])[\w.-]*?(?:{LIKELY})(?:_?\d+)?{EQUALS}([^"'&\s]{{8,}})""",
    rf"(?:(?:{LIKELY}){REST}{EQUALS}|\bbearer )({RANDOM})",
    r"://[^/:@\s]*:([^/\s]+)@",  # a URL's password
    r"\b((?:sk-|hf_|ghp_)[\w-]{16,})",
]


def secrets_in(name: str, value: Any) -> list[str]:
    """What is secret in an option: all of its value, or a part of it."""
    found = [secret for form in FORMS for secret in re.findall(form, f"{name}={value}", re.IGNORECASE)]
    others = re.findall(RANDOM, str(value)) if found and "," in str(value) else []  # as in a list of keys
    return [secret for secret in found + others if secret != HIDDEN]


def variable(name: str) -> str:
    return f"TASK_OPTION_{name.upper()}"


def hide(name: str, value: Any, replace: bool = False) -> Any:
    """An option's value as the settings may hold it. A secret moves to the environment, unless one is there."""
    if not secrets_in(name, value):
        return value
    if replace or variable(name) not in os.environ:
        os.environ[variable(name)] = str(value)
        known.cache_clear()
    return HIDDEN


def reveal(name: str, value: Any) -> Any:
    if value == HIDDEN and variable(name) not in os.environ:
        raise UserError(f"the option {name} is a secret, and was not stored; give it again, or set {variable(name)}")
    return os.environ[variable(name)] if value == HIDDEN else value


@functools.cache
def known() -> list[str]:
    """All secrets in the environment, such as OPENAI_API_KEY too. A very short one could be any word."""
    found = {secret for name, value in os.environ.items() for secret in secrets_in(name, value) if len(secret) >= 6}
    return sorted(found, key=len, reverse=True)


def masked(text: str) -> str:
    for secret in known():
        text = text.replace(secret, HIDDEN)
    return text


def is_secret(name: str, value: Any) -> bool:
    """Whether an option plainly holds a key or a password, as typed."""
    if not isinstance(value, str) or not value or value.startswith(FROM_ENVIRONMENT):
        return False
    return bool(re.search(SECRET_NAME, name, re.IGNORECASE) or re.search(SECRET_INSIDE, value, re.IGNORECASE))


def check(options: dict[str, Any]) -> None:
    """Refuse a secret before it can be stored. The message never repeats it."""
    for name, value in options.items():
        if is_secret(name, value):
            advice = f"put it in an environment variable, and give --task-option {name}=env:VARIABLE"
            raise UserError(f"the option {name} holds a key or a password, which a run would store; {advice}")
