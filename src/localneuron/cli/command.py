"""What every command does with an error: one clear message, a status, and no traceback."""

import io
import os
import sys
import warnings
from collections.abc import Callable

from localneuron.errors import LocalNeuronError

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def run_command(action: Callable[[], int]) -> int:
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of a user's name.
    try:
        status = action()
        sys.stdout.flush()
        return status
    except LocalNeuronError as error:
        print(error, file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
