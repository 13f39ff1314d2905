"""The command line's entry, and its exit statuses."""

import signal
import sys
from collections.abc import Sequence

from configs.errors import InputError
from detection.arguments import build_parser
from detection.errors import Interrupted, TrainingError


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)

    from detection import commands, terminal

    terminal.show_messages()
    try:
        getattr(commands, f"run_{args.command}")(args)
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
