"""The command line's entry, and its exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from configs.errors import InputError
from detection.cli.arguments import build_parser
from detection.errors import ExportError, Interrupted, TrainingError


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)

    from detection import terminal
    from detection.cli import commands

    terminal.show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return getattr(commands, f"run_{args.command}")(args) or 0
    except (InputError, TrainingError, ExportError) as error:
        print(f"Error: {terminal.printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
