"""`selfjig label`."""

import threading
import webbrowser
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from selfjig_tf.config import MODEL_DIRECTORY

from . import options, terminal


@click.command()
@click.argument("pool", nargs=-1, required=True)
@options.labeled
@click.option(
    "--output",
    type=options.OUTPUT_FILE,
    metavar="FILE.csv",
    default="labels.csv",
    help="Each label is saved here. An existing file is resumed.",
)
@options.input_format
@options.extractor
@options.class_names
@options.unknown_rate
@click.option("--out", metavar="DIR", default=MODEL_DIRECTORY, help="The model is exported here, as the next version.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=0, help="On 127.0.0.1. 0 takes a free one.")
@click.option("--browser/--no-browser", default=True, help="Open the page.")
@options.seed
def label(
    pool: tuple[str, ...], labeled: tuple[str, ...], output: Path, out: str, port: int, browser: bool, **settings: Any
) -> None:
    """Label images in the browser, with a model that follows each label.

    The first line of the output has the URL. Ctrl-C stops the app.
    """
    from selfjig_tf.app.launch import run_app
    from selfjig_tf.data.tables import TableColumns

    context, columns = (
        click.get_current_context(),
        TableColumns(settings.pop("path_column"), settings.pop("label_column")),
    )
    given = {
        name: value
        for name, value in settings.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    with (
        run_app(
            pool, labeled, columns, output, out, port, settings, options.format_arguments(context.command, given)
        ) as url,
        terminal.wait_for_stop_signal(),
    ):
        click.echo(url)
        click.echo(terminal.escape_control_characters(f"Labels are saved in {output}. Ctrl-C stops the app."), err=True)
        if browser:
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
