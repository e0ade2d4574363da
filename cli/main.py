"""The `selfjig` command. Each sub-command imports the library only once its arguments are validated."""

import gc
import os
import sys
from typing import Any

import click

from selfjig_tf.errors import SelfJigError

from . import terminal
from .adapt import adapt
from .cache import cache
from .evaluate import evaluate
from .export import export
from .fewshot import fewshot
from .inspect_model import inspect
from .label import label
from .predict import predict
from .serve import serve
from .study import study
from .suggest import suggest
from .train_base import train_base


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with terminal.display_progress():
                return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise
        except Exception as error:
            if terminal.DEBUG:
                raise
            raise click.ClickException(terminal.escape_control_characters(_format_error(error))) from error


def _format_error(error: Exception) -> str:
    if isinstance(error, SelfJigError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line} (run with SELFJIG_DEBUG=1 for the details)"


@click.group(
    cls=_CommandGroup,
    commands=[label, fewshot, adapt, predict, serve, inspect, export, suggest, evaluate, train_base, study, cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(package_name="selfjig-tf")
def selfjig() -> None:
    """From one labeled image per class and a directory of unlabeled ones to a classifier for TF-Serving.

    Try it on the built-in digits: selfjig fewshot --shots 1
    """


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make millions of objects, and scanning them again is slow
    if not terminal.DEBUG:
        terminal.silence_libraries()
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        selfjig()
    except SystemExit as stop:
        if "tensorflow" not in sys.modules or "TF_CONFIG" in os.environ or not isinstance(stop.code, int):
            raise
        # Everything is written and closed, and finalizing TensorFlow would cost another second.
        from selfjig_tf.storage import remove_temporary_cache

        remove_temporary_cache()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(stop.code)
