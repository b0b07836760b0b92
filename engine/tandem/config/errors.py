"""The failure that a restart does not cure."""

import sys

SETUP_EXIT_CODE = 78  # EX_CONFIG of sysexits.h
SETUP_PREFIX = "tandem: error: "


class SetupError(Exception):
    """The settings, the model or the machine cannot work. The message names the cause and the way out.

    A command ends on it with `SETUP_EXIT_CODE`, and with the message as the last thing on standard error.
    That is where `tandem serve` and the operator (through the pod's termination message) find it.
    """

    def report(self) -> int:
        print(f"{SETUP_PREFIX}{self}", file=sys.stderr, flush=True)
        return SETUP_EXIT_CODE
