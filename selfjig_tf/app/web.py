"""The app's HTTP routes. An image is requested by its index, so no request can name a file."""

import io
import json
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from PIL import Image
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ..concurrency import CPU_COUNT
from ..data.label_table import Annotation
from ..errors import SelfJigError
from ..images.convert import convert_to_pixels, read_source
from ..images.validation import SampleFormat
from ..labeling.templates import render_template
from .actions import Actions
from .store import ConflictError, Edit
from .views import Views
from .worker import Worker

_LOOPBACK_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; "
    "script-src 'self'; connect-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_IMAGE_SIDES = {"thumbnail": 256, "full": 2048}
_MAX_PAGE_ITEMS, _MAX_BODY_BYTES = 500, 32 * 2**20
_LONG_POLL_SECONDS, _PROGRESS_POLL_SECONDS = 1.0, 0.3
_Handler = Callable[[Request, Any], Response | dict[str, Any]]


class Routes:
    """Each handler runs in a thread, and gets the request and its JSON body."""

    def __init__(self, worker: Worker, actions: Actions) -> None:
        self._worker, self._store, self._actions = worker, worker.store, actions

    def get_page(self, request: Request, _: Any) -> Response:
        html = render_template("app/page.html", commands=self._actions.list_commands())
        return Response(html.encode(errors="replace"), media_type="text/html")

    def get_script(self, request: Request, _: Any) -> Response:
        name = request.url.path.rpartition("/")[2]
        return Response((Path(__file__).parent / "static" / name).read_bytes(), media_type="text/javascript")

    def get_summary(self, request: Request, _: Any) -> dict[str, Any]:
        """Waits a moment for a revision after the given one."""
        worker, known_revision, table_error = self._worker, int(request.query_params.get("revision", -1)), ""
        with self._store.changed:
            timeout = _PROGRESS_POLL_SECONDS if worker.progress else _LONG_POLL_SECONDS
            self._store.changed.wait_for(lambda: self._store.revision + worker.update_count != known_revision, timeout)
        try:
            self._store.reload_table()
        except (SelfJigError, OSError) as error:
            table_error = f"{error} No label is saved until the file is corrected."
        summary = Views(worker).build_summary()
        return summary | {"error": summary["error"] or table_error}

    def get_items(self, request: Request, _: Any) -> dict[str, Any]:
        query = request.query_params
        offset, limit = max(0, int(query.get("offset", 0))), min(int(query.get("limit", 100)), _MAX_PAGE_ITEMS)
        pinned = (
            (self._parse_index(int(query["pinned"])), max(0, int(query["position"]))) if "pinned" in query else None
        )
        return Views(self._worker).build_page(
            query["view"], query.get("name", ""), "reversed" in query, offset, limit, pinned
        )

    def get_image(self, request: Request, _: Any) -> Response:
        index, kind = self._parse_index(request.path_params["index"]), request.path_params["kind"]
        extractor = getattr(self._worker, "extractor", None)
        sample_format = extractor.backbone.sample_format if extractor else SampleFormat()
        side = _IMAGE_SIDES["thumbnail" if kind == "map" else kind]
        image = Image.fromarray(
            convert_to_pixels(read_source(self._store.paths[index]), lambda: sample_format, side, side)
        )
        image.thumbnail((side, side))
        buffer = io.BytesIO()
        (self._draw_activation_map(index, image) if kind == "map" else image).save(buffer, "JPEG", quality=88)
        caching = "private, max-age=3600" if extractor and kind != "map" else "no-store"
        return Response(buffer.getvalue(), headers={"Cache-Control": caching}, media_type="image/jpeg")

    def post_edits(self, request: Request, body: Any) -> dict[str, Any]:
        edits = [
            Edit(self._parse_index(edit["index"]), *map(_parse_annotation, (edit["before"], edit["after"])))
            for edit in body["edits"]
        ]
        return {"edits": list(map(asdict, self._store.apply_edits(edits)))}

    def post_rename(self, request: Request, body: Any) -> dict[str, Any]:
        return {"edits": list(map(asdict, self._store.rename_class(str(body["old_name"]), str(body["new_name"]))))}

    def post_action(self, request: Request, body: Any) -> dict[str, Any]:
        return {"message": self._actions.run_action(body["name"])}

    def _parse_index(self, index: object) -> int:
        if type(index) is not int or not 0 <= index < len(self._store.paths):
            raise SelfJigError(f"There is no image {index!r}.")
        return index

    def _draw_activation_map(self, index: int, image: Image.Image) -> Image.Image:
        snapshot = self._worker.snapshot
        if not snapshot or not snapshot.preview.result or snapshot.get_row(index) < 0:
            raise SelfJigError("There is no model yet.")
        from ..images.loading import load_pixels
        from ..labeling import plots

        backbone, label = self._worker.extractor.backbone, snapshot.preview.predicted[snapshot.get_row(index)]
        pixels = load_pixels(self._store.paths[index], backbone.decode_spec)[None]
        heatmap = Image.fromarray(plots.compute_activation_maps(backbone, snapshot.preview.result, pixels, label)[0])
        return Image.fromarray(plots.overlay_heatmap(np.asarray(image), np.asarray(heatmap.resize(image.size))))


def create_app(routes: Routes, token: str) -> Starlette:
    """Every path starts with `token`. A cookie would also reach other programs on this host."""
    image_limiter = anyio.CapacityLimiter(CPU_COUNT)  # so that thumbnails never delay a label

    def add_access_checks(
        handler: _Handler, limiter: anyio.CapacityLimiter | None = None
    ) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            host = request.headers.get("host", "")
            is_same_origin = request.headers.get("origin", f"http://{host}") == f"http://{host}"
            has_token = secrets.compare_digest(request.path_params["token"].encode(errors="replace"), token.encode())
            if not (_LOOPBACK_HOST.fullmatch(host) and is_same_origin and has_token):
                return PlainTextResponse("Open the URL that `selfjig label` printed.", 403, _HEADERS)
            if request.method == "POST" and not 0 < int(request.headers.get("content-length", 0)) <= _MAX_BODY_BYTES:
                return PlainTextResponse(f"The body must have 1 to {_MAX_BODY_BYTES} bytes.", 413, _HEADERS)
            body = await request.body() if request.method == "POST" else b"null"
            return await anyio.to_thread.run_sync(_run_handler, handler, request, body, limiter=limiter)

        return handle_request

    get_handlers: dict[str, _Handler] = {"": routes.get_page, "summary": routes.get_summary, "items": routes.get_items}
    get_handlers |= {path.name: routes.get_script for path in (Path(__file__).parent / "static").glob("*.js")}
    post_handlers = {"edits": routes.post_edits, "rename": routes.post_rename, "action": routes.post_action}
    table = [Route(f"/{{token}}/{path}", add_access_checks(handler)) for path, handler in get_handlers.items()]
    table += [
        Route(f"/{{token}}/{path}", add_access_checks(handler), methods=["POST"])
        for path, handler in post_handlers.items()
    ]
    return Starlette(
        routes=[*table, Route("/{token}/images/{index:int}/{kind}", add_access_checks(routes.get_image, image_limiter))]
    )


def _run_handler(handler: _Handler, request: Request, body: bytes) -> Response:
    try:
        result, status = handler(request, json.loads(body)), 200
    except (SelfJigError, OSError) as error:
        result, status = {"error": str(error)}, 409 if isinstance(error, ConflictError) else 400
    except (KeyError, TypeError, ValueError) as error:
        result, status = {"error": f"Invalid request: {error!r}"}, 400
    response = (
        result if isinstance(result, Response) else Response(json.dumps(result), status, media_type="application/json")
    )
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _parse_annotation(value: Any) -> Annotation:
    return Annotation(str(value["label"]), bool(value["is_check"]), bool(value["is_junk"]))
