"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from selfjig_tf.config import BASE_DIRECTORY, BEST_EXTRACTOR, CLASSIFIERS, DEFAULT_EXTRACTOR, PRESET_NAMES, UNKNOWN_RATE
from selfjig_tf.training.recipes import ARCHITECTURES, RECIPES

POSITIVE = click.IntRange(min=1)
COUNT = click.IntRange(min=0)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


class IntegerList(click.ParamType):
    """Comma-separated non-negative integers."""

    name = "N,N..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        parts: list[Any] = str(value).split(",")
        return tuple(COUNT.convert(click.INT.convert(part, param, ctx), param, ctx) for part in parts)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that adds all of `options`, in order."""

    def add(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def format_arguments(command: click.Command, values: dict[str, Any]) -> list[str]:
    """The arguments that give the options of `command` these parsed `values`. None is left out."""
    arguments = []
    for option in command.params:
        if isinstance(value := values.get(str(option.name)), bool):
            arguments += (option.opts if value else option.secondary_opts)[:1]
        elif value is not None:
            for item in value if option.multiple else [value]:
                arguments.append(f"{option.opts[0]}={','.join(map(str, item)) if isinstance(item, tuple) else item}")
    return arguments


def _parse_class_list(ctx: click.Context, param: click.Parameter, spec: str | None) -> list[str] | None:
    if spec is None:
        return None
    from selfjig_tf.data.class_list import read_class_list

    ctx.meta["classes"] = spec
    return read_class_list(spec)


def _parse_value_range(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    return tuple(click.FLOAT(part, param, ctx) for part in text.split(",")) if text else None


data = click.argument("data", nargs=-1)
sample_format = combine_options(
    click.option(
        "--value-range",
        metavar="LOW,HIGH",
        callback=_parse_value_range,
        help="The values of black and white in images of more than 8 bits.  [default: estimated]",
    ),
    click.option("--bands", type=IntegerList(), help="The one or three bands to use of a multi-band image, from 1."),
)
table_columns = combine_options(
    click.option("--path-column", metavar="NAME", help="A table's column of image paths.  [default: inferred]"),
    click.option("--label-column", metavar="NAME", help="A table's column of labels.  [default: inferred]"),
)
input_format = combine_options(table_columns, sample_format)
cache = click.option(
    "--cache/--no-cache", default=True, help="Keep features and adapted extractors on disk for the next run."
)
seed = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", default=0, help="The same seed gives the same result."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
size = click.option("--size", type=POSITIVE, metavar="PX", help="The side of the square that the network sees.")
classes = click.option(
    "--classes",
    metavar="FILE",
    callback=_parse_class_list,
    help="Use only these classes: one on each line, or FILE.json:KEY.",
)
labeled = click.option(
    "--labeled",
    "--labelled",
    "labeled",
    metavar="DATA",
    multiple=True,
    help="What is labeled already. May be repeated.",
)
unlabeled = click.option(
    "--unlabeled",
    "--unlabelled",
    "unlabeled",
    metavar="POOL",
    multiple=True,
    help="Unlabeled images: a directory or a file. May be repeated.",
)
extractor = combine_options(
    click.option(
        "--preset",
        type=click.Choice(PRESET_NAMES),
        default="default",
        help=f"best is the most accurate: {BEST_EXTRACTOR} (1.6 GB, four times as slow), class names and --adapt.",
    ),
    click.option(
        "--extractor",
        metavar="E",
        help="dinov2-small, dinov2-small-registers, dinov2-base, siglip2-base, siglip-base, resnet18, resnet50, "
        "hf://NAME[@REVISION], a directory of published weights, or the --out of adapt or train-base. "
        "A+B joins several.  "
        f"[default: {BASE_DIRECTORY} for images like its own, else {DEFAULT_EXTRACTOR}; "
        "for the built-in digits, resnet18]",
    ),
    size,
    click.option(
        "--adapt",
        is_flag=True,
        help="Fine-tune the extractor on the pool, where that is likely to help. Takes minutes, once.",
    ),
    cache,
)
class_names = combine_options(
    click.option(
        "--class-names/--no-class-names",
        default=True,
        help="Use the classes' names as a prior, if the extractor has a text tower.",
    ),
    click.option(
        "--descriptions",
        metavar="FILE.csv",
        help="A table with `label` and `description`, for classes whose names say little.",
    ),
)
head = combine_options(
    click.option(
        "--classifier", type=click.Choice(CLASSIFIERS), help="The head.  [default: ridge for selfjig-graph, else lr]"
    ),
    click.option(
        "--jigsaws",
        type=COUNT,
        metavar="N",
        help="For each labeled image and round.  [default: 0 for selfjig-graph; else 10, or fewer in large classes]",
    ),
    click.option(
        "--max-blocks",
        type=click.IntRange(1, 9),
        metavar="M",
        help="The most blocks that a jigsaw swaps.  [default: 6 for selfjig-iterated, else 2]",
    ),
)
training = combine_options(
    click.option(
        "--recipe",
        type=click.Choice(list(RECIPES)),
        help="Sets every default below.  [default: short; with --init, fine-tune]",
    ),
    click.option("--arch", type=click.Choice(list(ARCHITECTURES))),
    size,
    click.option("--epochs", type=COUNT, metavar="N", help="Of stage 1, on plain images."),
    click.option("--robust-epochs", type=COUNT, metavar="N", help="Of stage 2, on plain images and jigsaws."),
)
unknown_rate = click.option(
    "--unknown-rate",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="FRACTION",
    default=UNKNOWN_RATE,
    help="The fraction of known-class images to flag as unknown.",
)
