"""Secrets among a task's options. A run stores its options, so a secret is given as env:NAME."""

import os
import re
from typing import Any

from .task import UserError

PREFIX = "env:"
SURE = r"(api|access|secret|private|auth)[_-]?(key|token)s?|passw(or)?d|passphrase|bearer"
LIKELY = r"key|token|secret|credentials?|auth|authorization|cookie"  # but key=red may be a game's
ORDINARY = r"answer|question|prompt|label|text|image|input|output|target|sort|stop|end|eos|bos|pad"
FORMS = [  # of name=value
    rf"\A[\w-]*({SURE})(?![\w-]*(file|path|dir|env|var|url|length)=)[\w-]*=.",
    rf"\A(?!({ORDINARY})[_-])([\w-]*[_-])?({LIKELY})=\S{{8}}",
    r"://[^/:@\s]*:[^/\s]+@",  # a URL's password
    rf"://\S*[?&][\w-]*({SURE}|{LIKELY}|sig|signature)=",  # its query
    rf"""["']({SURE}|auth|authorization)["']\s*:|authorization: |api-key: """,  # JSON, or a header
    r"\b(sk-|hf_|ghp_)[\w-]{20}",
]


def is_secret(name: str, value: Any) -> bool:
    """Whether an option, as typed, plainly holds a key or a password."""
    if not isinstance(value, str) or value.startswith(PREFIX):
        return False
    return any(re.search(form, f"{name}={value}", re.IGNORECASE) for form in FORMS)


def check(options: dict[str, Any]) -> None:
    """Refuse a secret before it can be stored. The message never repeats it."""
    for name, value in options.items():
        if is_secret(name, value):
            raise UserError(
                f"the option {name} holds a key or a password, which a run would store; put it in "
                f"an environment variable, and give --task-option {name}={PREFIX}VARIABLE"
            )


def reveal(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(PREFIX)):
        return value
    if (variable := value.removeprefix(PREFIX)) not in os.environ:
        raise UserError(f"the option {name} is read from the environment; set {variable}")
    return os.environ[variable]
