"""Choose a command, and print a user's mistake as one line without a traceback."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from aircraft_torch import __version__
from aircraft_torch.cli import baseline, data, detection, score
from aircraft_torch.cli.streams import TolerantStream
from aircraft_torch.errors import DatasetError, InputError, MissingExtraError
from aircraft_torch.rendering.table import printable


class _StoreOnce(argparse.Action):
    """Replaces argparse's default action, which keeps only the last value of a repeated option."""

    given = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        if self.given:
            if self.nargs not in (argparse.ONE_OR_MORE, argparse.ZERO_OR_MORE):
                raise InputError(f"{option} can be given only once")
            values = getattr(namespace, self.dest) + values
        self.given = True
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    """A repeated option is an error, unless it takes a list, which then grows. Subcommands inherit this class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _StoreOnce)
        self.register("action", "store", _StoreOnce)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `aircraft-torch` with some arguments, and return its exit status."""
    # A standard stream is None if the process was started without it.
    stdout = TolerantStream(sys.stdout or io.StringIO())
    stderr = TolerantStream(sys.stderr or io.StringIO())
    with redirect_stdout(stdout), redirect_stderr(stderr):
        return _run_command(argv)


def _run_command(argv: Sequence[str] | None) -> int:
    parser = _Parser("aircraft-torch", description="FGVC-Aircraft, and detection mAP by object size.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for module in (baseline, data, score, detection):
        module.add_commands(commands)
    options = argparse.Namespace()
    try:
        _, options.rest = parser.parse_known_args(argv, options)
        if options.rest and options.command != "train":
            parser.error(f"unrecognized arguments: {' '.join(options.rest)}")
        return int(options.run(options) or 0)
    except (InputError, DatasetError, MissingExtraError, OSError) as error:
        print(f"aircraft-torch {options.command}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
