"""The log handler behind `--verbose`."""

import logging
import platform

from facecli import __version__
from facecli.cli.console import print_message


class _ConsoleHandler(logging.Handler):
    """Prints records like other messages: escaped, and above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record), "dim")


def enable_debug_logging() -> None:
    """Print facecli's debug records on standard error. Other libraries' loggers are unchanged."""
    handler = _ConsoleHandler()
    handler.setFormatter(logging.Formatter("%(relativeCreated)6d ms %(name)s: %(message)s"))
    logger = logging.getLogger("facecli")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.debug(
        "Version %s, Python %s, %s %s",
        __version__,
        platform.python_version(),
        platform.system(),
        platform.machine(),
    )
