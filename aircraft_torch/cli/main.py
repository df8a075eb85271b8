"""Choose a command, and turn a user's mistake into one line."""

import argparse
import os
import sys
from collections.abc import Sequence

from aircraft_torch import __version__
from aircraft_torch.cli import baseline, data, detection, score
from aircraft_torch.errors import DatasetError, InputError, MissingExtraError
from aircraft_torch.reports.table import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run `aircraft-torch` with some arguments, and return its exit status."""
    parser = argparse.ArgumentParser("aircraft-torch", description="FGVC-Aircraft, and detection mAP by object size.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for module in (baseline, data, score, detection):
        module.add_commands(commands)
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    try:
        return int(options.run(options) or 0)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, DatasetError, MissingExtraError, OSError) as error:
        print(f"aircraft-torch {options.command}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
