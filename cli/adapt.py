"""`selfjig adapt`."""

import shlex
from dataclasses import asdict
from typing import Any

import click

from selfjig_tf.config import ADAPTED_EXTRACTOR_DIRECTORY, DEFAULT_EXTRACTOR

from . import options, terminal


@click.command()
@click.argument("pool", nargs=-1, required=True)
@click.option("--extractor", metavar="E", default=DEFAULT_EXTRACTOR, help="The extractor to start from.")
@click.option(
    "--size",
    type=options.POSITIVE,
    metavar="PX",
    help="The side of the square that the network sees.  [default: 112 if it adapts]",
)
@click.option(
    "--steps", type=options.POSITIVE, metavar="N", help="Train for N steps, even if that is not likely to help."
)
@options.sample_format
@click.option(
    "--out", metavar="DIR", default=ADAPTED_EXTRACTOR_DIRECTORY, help="Pass it to other commands as --extractor."
)
@click.option("--overwrite", is_flag=True, help="Replace the extractor in --out.")
@click.option(
    "--replicas", type=options.POSITIVE, metavar="N", help="How many devices.  [default: every GPU, or one CPU]"
)
@options.cache
@options.seed
@options.as_json
def adapt(pool: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Fine-tune an extractor on unlabeled images, where that is likely to help.

    It helps on images unlike everyday photos. Otherwise --out gets the extractor unchanged.
    """
    import selfjig_tf

    terminal.print_devices()
    result = selfjig_tf.adapt(pool, **settings)
    if as_json:
        terminal.print_json(asdict(result))
        return
    decision = f"Adapted to {result.images} images in {result.seconds:.0f} s" if result.adapted else "Not adapted"
    command = [
        "selfjig",
        "fewshot",
        "DATA",
        *(f"--unlabeled={location}" for location in pool),
        f"--extractor={result.extractor}",
    ]
    click.echo(f"{decision}, because {result.reason}.")
    click.echo(
        terminal.escape_control_characters(
            f"Extractor: {result.extractor} ({result.size} px)\nNext:      {shlex.join(command)}"
        )
    )
