"""`selfjig evaluate`."""

from dataclasses import asdict
from typing import Any

import click

from selfjig_tf.config import COMPARED_METHODS, METHOD_NAMES, POOL_KINDS, EpisodeSettings

from . import options, terminal


def _parse_methods(ctx: click.Context, param: click.Parameter, names: str) -> list[str]:
    return [click.Choice(METHOD_NAMES).convert(name.strip(), param, ctx) for name in names.split(",")]


@click.command()
@options.data
@options.classes
@options.input_format
@click.option("--test", metavar="DATA", multiple=True, help="Take all of these images as the queries.")
@options.extractor
@options.class_names
@click.option(
    "--method",
    "methods",
    metavar="M,M...",
    default=",".join(COMPARED_METHODS),
    callback=_parse_methods,
    help=f"{', '.join(METHOD_NAMES)}.",
)
@options.head
@click.option(
    "--ways", type=options.COUNT, metavar="N", default=EpisodeSettings.ways, help="Classes in an episode; 0 takes all."
)
@click.option(
    "--shots",
    type=options.IntegerList(),
    default=EpisodeSettings.shots,
    help="Labeled images per class. 20,1 gives one class 20 and the rest 1.",
)
@click.option(
    "--queries", type=options.POSITIVE, metavar="N", default=EpisodeSettings.queries, help="Test images per class."
)
@click.option(
    "--pool-size",
    type=options.COUNT,
    metavar="N",
    default=EpisodeSettings.pool_size,
    help="Unlabeled images per class, in an even pool.",
)
@click.option("--pool", type=click.Choice(POOL_KINDS), default=EpisodeSettings.pool)
@click.option("--episodes", type=options.POSITIVE, metavar="N", default=EpisodeSettings.episodes)
@options.seed
@options.as_json
def evaluate(data: tuple[str, ...], shots: tuple[int, ...], as_json: bool, **settings: Any) -> None:
    """Compare methods on random few-label tasks drawn from labeled images.

    The jigsaws of `selfjig` go through the network in every episode. For a quick look, lower --episodes.
    """
    if settings["ways"] == 1 or 0 in shots:
        raise click.UsageError("An episode needs at least two ways and one shot.")
    import selfjig_tf

    terminal.print_devices()
    evaluation = selfjig_tf.evaluate(data, shots=shots[0] if len(shots) == 1 else shots, **settings)
    used_settings = evaluation.settings
    if as_json:
        terminal.print_json(
            {"results": {name: asdict(result) for name, result in evaluation.results.items()}, **used_settings}
        )
        return
    click.echo(
        f"{used_settings['ways']}-way {','.join(map(str, shots))}-shot, pool {used_settings['pool']}, "
        f"{used_settings['episodes']} episodes; % with 95% intervals.\n"
    )
    extra_columns = (
        {"at the pool's mix": "weighted_accuracy"} if used_settings["pool"] in ("skewed", "dominant") else {}
    )
    extra_columns |= {"top-5": "top5"} if used_settings["ways"] > 5 else {}
    table = [["method", "accuracy", "from baseline", *extra_columns]]
    for name, result in evaluation.results.items():
        difference = (
            "" if name == "baseline" else f"{100 * result.difference:+.1f} ± {100 * result.difference_ci95:.1f}"
        )
        extra_cells = [f"{100 * getattr(result, field):.1f}" for field in extra_columns.values()]
        table.append([name, f"{100 * result.accuracy:.1f} ± {100 * result.ci95:.1f}", difference, *extra_cells])
    terminal.print_table(table)
