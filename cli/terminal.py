"""Terminal output: results on stdout, progress and notices on stderr, and none of TensorFlow's log."""

import json
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from selfjig_tf import progress

DEBUG = bool(os.environ.get("SELFJIG_DEBUG"))


def silence_libraries() -> None:
    """Native code writes to descriptor 2 whatever its log level says, so Python gets a copy and it gets nothing."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    for name in ("tensorflow", "absl", "huggingface_hub.utils._http"):
        logging.getLogger(name).addFilter(lambda _: False)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(escape_control_characters(record.getMessage()), file=sys.stderr)


def _create_bar(title: str, total: int, unit: str) -> Any:
    from tqdm import tqdm

    # Short steps show nothing. In a log file, a line now and then is enough.
    interval_seconds = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        file=sys.stderr,
        delay=max(1, interval_seconds / 2),
        mininterval=interval_seconds,
        maxinterval=30,
        leave=False,
        dynamic_ncols=True,
        smoothing=0.05,
    )


@contextmanager
def display_progress() -> Iterator[None]:
    """Shows the library's notices and progress."""
    logger, handler = logging.getLogger("selfjig_tf"), _NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with progress.use_bar_factory(_create_bar):
            yield
    finally:
        logger.removeHandler(handler)


def escape_control_characters(text: str) -> str:
    """`text` with control characters escaped, so that a file name cannot inject terminal sequences."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, default=str))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column to the left, and the others to the right."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        click.echo("  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip())


def print_devices() -> None:
    from selfjig_tf.devices import describe_devices

    click.echo(describe_devices(), err=True)


@contextmanager
def wait_for_stop_signal() -> Iterator[None]:
    """Catches Ctrl-C and SIGTERM from the start of the block, and waits for one at its end."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    yield
    while not stop.wait(0.2):  # with no timeout, Windows would not deliver Ctrl-C
        pass
