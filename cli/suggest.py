"""`selfjig suggest`."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from selfjig_tf.config import SUGGESTION_COUNT

from . import options, terminal


@click.command()
@click.argument("pool", nargs=-1, required=True)
@options.labeled
@click.option(
    "-n", "count", type=click.IntRange(1, 1000), metavar="N", default=SUGGESTION_COUNT, help="How many images."
)
@options.input_format
@options.extractor
@click.option("--output", type=options.OUTPUT_FILE, metavar="FILE.csv", help="Write here instead of printing CSV.")
@options.seed
@options.as_json
def suggest(
    pool: tuple[str, ...], labeled: tuple[str, ...], output: Path | None, as_json: bool, **settings: Any
) -> None:
    """Choose the images that are most worth labeling.

    Fill in the label column of the result, and it is DATA for fewshot.
    """
    import selfjig_tf
    from selfjig_tf.labeling import output_files

    output_files.check_replaceable(output, labeled)
    terminal.print_devices()
    paths = selfjig_tf.suggest(pool, labeled, **settings)
    if output:
        with output_files.open_output(output) as file:
            output_files.write_suggestions(file, (output_files.make_relative(output, path) for path in paths))
        command = ["selfjig", "fewshot", *labeled, str(output), *(f"--unlabeled={location}" for location in pool)]
        command += options.format_arguments(
            suggest,
            {
                name: value
                for name, value in settings.items()
                if value and name not in ("count", "cache") and value != "default"
            },
        )
        click.echo(f"Fill in the {len(paths)} labels in {output}. Next: {shlex.join(command)}", err=True)
    if as_json:
        terminal.print_json({"paths": paths})
    elif not output:
        output_files.write_suggestions(sys.stdout, paths)
