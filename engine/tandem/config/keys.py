"""API keys. They reach a router through its environment: a command line is there for anyone to read."""

import argparse
import os
import re
from typing import NamedTuple

from tandem.config.errors import SetupError

API_KEY, ADMIN_KEY = "TANDEM_API_KEY", "TANDEM_ADMIN_KEY"


class Keys(NamedTuple):
    api: tuple[str, ...] = ()
    admin: tuple[str, ...] = ()

    def environment(self) -> dict[str, str]:
        return {name: ",".join(keys) for name, keys in ((API_KEY, self.api), (ADMIN_KEY, self.admin)) if keys}

    def __repr__(self) -> str:
        return f"<{len(self.api)} API keys and {len(self.admin)} admin keys>"


def add_key_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("keys").add_argument
    for flag, variable, use in (
        ("api", API_KEY, "that clients must send"),
        ("admin", ADMIN_KEY, "for /admin"),
    ):
        text = f"A key {use}. Repeatable. Default: ${variable}, which other users of the machine cannot read."
        add(f"--{flag}-key", action="append", metavar="KEY", help=text)


def keys_from(args: argparse.Namespace) -> Keys:
    return Keys(_keys(args.api_key, "--api-key", API_KEY), _keys(args.admin_key, "--admin-key", ADMIN_KEY))


def _keys(flags: list[str] | None, flag: str, variable: str) -> tuple[str, ...]:
    text = ",".join(flags) if flags else os.environ.get(variable)
    if text is None:
        return ()
    keys, source = tuple(re.findall(r"[^\s,\ufeff]+", text)), flag if flags else variable
    if not keys:  # an empty Secret must not open the service to everyone
        raise SetupError(f"{source} is empty: give a key, or leave it out to ask for none")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise SetupError(f"{source} holds a character that no HTTP header can carry: use printable ASCII")
    return keys
