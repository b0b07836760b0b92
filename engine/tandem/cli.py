"""The `tandem` command.

A subcommand is a module named in the `tandem.commands` entry points. The first line of its docstring is
its summary, and `main(argv) -> int` runs it. It imports heavy packages inside `main`, so help is quick.
"""

import sys
from importlib.metadata import entry_points, version

from tandem.config.errors import SetupError


def main() -> int:
    commands = {entry.name: entry for entry in entry_points(group="tandem.commands")}
    name, *argv = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(version("tandem-serve"))
        return 0
    if name in ("-h", "--help"):
        print("usage: tandem COMMAND [--help] ...\n")
        for command, entry in commands.items():
            print(f"  {command:10}{entry.load().__doc__.splitlines()[0]}")
        return 0
    if name not in commands:
        print(f"tandem: no command {name!r}: choose one of {', '.join(commands)}", file=sys.stderr)
        return 2
    try:
        return int(commands[name].load().main(argv))
    except SetupError as error:
        return error.report()
    except KeyboardInterrupt:
        return 130
