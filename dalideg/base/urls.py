"""Recognize URLs, and keep credentials out of stored settings and messages."""

import os
import re

from dalideg.base.errors import InputError

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/@:\s]*:(?!\d+(?:[/\s]|$))[^@\s]*@")  # not host:port
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|KEY|CONNECTION_STRING")
_MIN_SECRET_LENGTH = 8


def is_url(name: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(name)))


def redact_credentials(text: str) -> str:
    """Replace passwords and query strings in URLs, and the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE.search(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1?***", _USER_AND_PASSWORD.sub("***@", text))


def has_credentials(url: str) -> bool:
    """Return whether `url` has a password, or a query string, which may be a signature."""
    return bool(_USER_AND_PASSWORD.search(url) or _QUERY.search(url))


def check_no_credentials(url: str) -> None:
    if has_credentials(url):
        raise InputError(
            f"{redact_credentials(url)} has a password or a query string, which runs and reports would "
            "store; remove it, and set credentials in the environment"
        )
