"""Every environment variable that is read, declared once, in the module of its area.

The areas that every program needs are re-exported here, as in `settings.INSTANCE`.
"""

import importlib
import pkgutil

from localneuron.settings.compiler import *  # noqa: F403
from localneuron.settings.declare import ALL, Setting
from localneuron.settings.declare import temporarily as temporarily
from localneuron.settings.launchers import *  # noqa: F403
from localneuron.settings.own import *  # noqa: F403
from localneuron.settings.runtime import *  # noqa: F403
from localneuron.settings.torch_xla import *  # noqa: F403


def declared() -> list[Setting]:
    """Every variable, by name. `ALL` alone lacks those of the areas that nothing has imported yet."""
    for area in pkgutil.iter_modules(__path__, f"{__name__}."):  # noqa: F405
        importlib.import_module(area.name)
    return sorted(ALL, key=lambda setting: setting.name)
