"""Find this machine's C or C++ compiler."""

import shlex
import shutil
from collections.abc import Sequence
from typing import Any

from localneuron.errors import HostError
from localneuron.settings.declare import Setting


def find_compiler(setting: Setting[Any], usual: Sequence[str], need: str) -> list[str]:
    """Return the command that `setting` names, or else the first of `usual` that is installed."""
    named = setting.get()
    for command in [shlex.split(named)] if named else [[name] for name in usual]:
        if command and shutil.which(command[0]):
            return command
    missing = (
        f"{setting.name} is {named!r}, which is no program" if named else f"{usual[0]} is not on the PATH"
    )
    raise HostError(
        f"{need}, and none was found",
        cause=missing,
        fix=f"Install one, as with `apt-get install {usual[1]}`, or name it in {setting.name}.",
    )
