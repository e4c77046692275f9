"""The runtime's log, in the device's line shape, since users search logs for its texts."""

import os
import sys
import syslog
import threading
import time
from contextlib import suppress

from localneuron import differences, settings

differences.Harmless("Log lines go to stderr, and to syslog only on request.", "manual")

# Not `%b`, which follows the locale.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_PRIORITIES = {"ERROR": syslog.LOG_ERR, "WARN": syslog.LOG_WARNING, "INFO": syslog.LOG_INFO}


def log(level: str, component: str, function: str, text: str) -> None:
    """Log each line of `text`, if the settings ask for `level` from `component`."""
    if not enabled(level, component):
        return
    origin = f"{os.getpid()}:{threading.get_native_id()} {level:>5} {component:>5}:{function:<40}"
    lines = [f"{origin} {printable(line)}" for line in text.split("\n")]
    location = _location(component)
    if location == "syslog":
        for line in lines:
            syslog.syslog(_PRIORITIES.get(level, syslog.LOG_DEBUG), f"NRT: {line}")
        return
    now = _timestamp()
    block = "".join(f"{now} {line}\n" for line in lines)
    if location != "console":
        try:
            with open(location, "a", encoding="utf-8") as file:
                file.write(block)
            return
        except OSError as error:
            name = settings.RT_COMPONENT_LOG_LOCATION[component].name
            block = f"[localneuron] Cannot write {location} ({name}): {error.strerror}\n{block}"
    # A closed console must not hide the error that is being logged.
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(block)
        sys.stderr.flush()


def enabled(level: str, component: str) -> bool:
    limit = settings.RT_COMPONENT_LOG_LEVEL[component].get() or settings.RT_LOG_LEVEL.get()
    return settings.LOG_LEVELS.index(level) <= settings.LOG_LEVELS.index(limit)


def check_settings() -> None:
    """Raise for a bad logging variable now, and not in place of some later error."""
    for component in settings.LOG_COMPONENTS:
        enabled("ERROR", component)
        _location(component)


def printable(text: str) -> str:
    """Spell out control characters, so that text from elsewhere cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _location(component: str) -> str:
    return settings.RT_COMPONENT_LOG_LOCATION[component].get() or settings.RT_LOG_LOCATION.get()


def _timestamp() -> str:
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    now = time.localtime(seconds)
    return time.strftime(f"%Y-{_MONTHS[now.tm_mon - 1]}-%d %H:%M:%S.{microseconds:06d}", now)
