"""Starting and stopping the app."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..data.datasets import read_data
from ..data.directories import read_pool
from ..data.label_table import Annotation, read_marks
from ..data.tables import TableColumns
from ..errors import SelfJigError
from ..serving.http_server import HttpServer
from ..storage import is_writable
from .actions import Actions
from .store import LabelStore
from .web import Routes, create_app
from .worker import Worker

_GRACE_SECONDS = 2


@contextmanager
def run_app(
    pool: Sequence[str],
    labeled: Sequence[str],
    columns: TableColumns,
    output: Path,
    out: str,
    port: int,
    settings: dict[str, Any],
    arguments: Sequence[str],
) -> Iterator[str]:
    """Yields the app's URL. The labels in `labeled` are copied into `output`, unless it has a row for their image."""
    if output.suffix.lower() != ".csv" or output.is_dir() or not is_writable(output.parent):
        raise SelfJigError(f"The output must be a .csv file in a writable directory. Received: {output}")
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(output.resolve().with_name(f".{output.resolve().name}.lock"), timeout=0))
        except Timeout as error:
            raise SelfJigError(
                f"Another `selfjig label` is writing {output}. Use its page, or choose another --output."
            ) from error
        data = read_data(labeled, min_class_count=0, excluded=pool, columns=columns) if labeled else None
        imported = (
            {path: Annotation(label) for path, label in zip(data.paths, data.labels, strict=True)} if data else {}
        )
        store = LabelStore(output, read_pool(pool), read_marks(labeled) | imported)
        worker, token = Worker(store, settings), secrets.token_urlsafe(24)
        app = create_app(Routes(worker, Actions(worker, pool, out, arguments)), token)
        server = stack.enter_context(HttpServer(app, "127.0.0.1", port, _GRACE_SECONDS))
        worker.start()
        stack.callback(setattr, worker, "is_stopping", True)
        yield f"http://{server.address}/{token}/"
