"""`selfjig serve`."""

import shlex
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from selfjig_tf.config import MODEL_DIRECTORY, ServerSettings

from . import options, terminal


@click.command()
@click.argument("directory", metavar="[DIR]", type=Path, default=MODEL_DIRECTORY)
@click.option("--name", default=ServerSettings.name, help="The name that clients ask for.")
@click.option("--host", default=ServerSettings.host, help="Anyone who can reach this address can use the model.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", default=ServerSettings.port, help="0 takes a free one."
)
@click.option(
    "--rest-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Also serve REST and Prometheus metrics on this port.",
)
@click.option(
    "--version", type=options.COUNT, metavar="N", help="Serve only this version.  [default: the newest that loads]"
)
@click.option(
    "--queue",
    type=options.POSITIVE,
    metavar="N",
    default=ServerSettings.queue,
    help="Requests that may run or wait at once.",
)
@click.option(
    "--max-message-mb",
    type=click.IntRange(1, 2047),
    metavar="N",
    default=ServerSettings.max_message_mb,
    help="The largest request.",
)
def serve(directory: Path, **settings: Any) -> None:
    """Serve a model over TF-Serving's gRPC protocol, and optionally its REST API.

    New versions in DIR (saved_models/selfjig by default) are picked up while it runs. Ctrl-C or SIGTERM lets the
    running requests finish.
    """
    from selfjig_tf.serving.server import Server

    terminal.print_devices()
    with Server(directory, ServerSettings(**settings)) as server, terminal.wait_for_stop_signal():
        name = [] if server.settings.name == ServerSettings.name else ["--name", server.settings.name]
        click.echo(f"Listening on {server.address}")
        if server.rest_server:
            click.echo(f"REST on http://{server.rest_server.address}/v1/models/{quote(server.settings.name)}")
        click.echo("Next: " + shlex.join(["selfjig", "predict", "IMAGE", "--server", server.address, *name]), err=True)
