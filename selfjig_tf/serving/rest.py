"""TF-Serving's REST API, as an adapter to the gRPC handlers and their admission control."""

import json
import re
import zlib
from typing import Any, NoReturn

import anyio
from google.protobuf import json_format
from grpc import StatusCode
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2, predict_pb2

from ..config import ServerSettings
from .admission import Admission
from .metrics import ServerMetrics
from .rest_messages import format_predict_json, parse_predict_json
from .services import ModelService, PredictionService

_MODEL_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>/metadata|:predict|:classify|:regress)?"
)
_HTTP_CODES = dict.fromkeys(["INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"], 400)
_HTTP_CODES |= {"NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 429, "CANCELLED": 499, "UNIMPLEMENTED": 501}
_HTTP_CODES |= {"UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504}
_CANCELLATION_POLL_SECONDS = 0.5


class _AbortedError(Exception):
    pass


class _CallContext:
    """The part of `grpc.ServicerContext` that the handlers use. Its methods run in a worker thread."""

    def __init__(self, request: Request, max_body_bytes: int) -> None:
        self._request, self._max_body_bytes = request, max_body_bytes
        self._code: StatusCode | None = None
        self._is_cancelled = False

    def abort(self, code: StatusCode, message: str) -> NoReturn:
        self._code = code
        raise _AbortedError(message)

    def code(self) -> StatusCode | None:
        return self._code

    def cancel(self) -> None:
        self._is_cancelled = True

    def is_active(self) -> bool:
        return not anyio.from_thread.run(self._request.is_disconnected)

    def receive_body(self) -> bytes:
        body = anyio.from_thread.run(self._receive_chunks)
        if self._request.headers.get("content-encoding", "").lower() == "gzip":
            try:
                body = zlib.decompressobj(wbits=31).decompress(body, self._max_body_bytes + 1)
            except zlib.error as error:
                self.abort(StatusCode.INVALID_ARGUMENT, f"The body is not valid gzip: {error}")
        self._check_length(len(body))
        return body

    async def _receive_chunks(self) -> bytes:
        self._check_length(int(self._request.headers.get("content-length", 0)))
        body, message = bytearray(), {"more_body": True}
        while message.get("more_body"):
            with anyio.move_on_after(_CANCELLATION_POLL_SECONDS):
                message = dict(await self._request.receive())
                body += message.pop("body", b"")  # type: ignore[arg-type]
            self._check_length(len(body))
            if self._is_cancelled or message.get("type") == "http.disconnect":
                self.abort(StatusCode.CANCELLED, "The upload was interrupted or too slow.")
        return bytes(body)

    def _check_length(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            self.abort(StatusCode.RESOURCE_EXHAUSTED, f"The request is larger than max ({self._max_body_bytes} bytes).")


def create_rest_app(
    predictions: PredictionService,
    models: ModelService,
    admission: Admission,
    metrics: ServerMetrics,
    settings: ServerSettings,
    thread_count: int,
) -> Starlette:
    limiter = anyio.CapacityLimiter(thread_count)

    def predict(spec: Any, context: Any) -> dict[str, Any]:
        request = predict_pb2.PredictRequest(model_spec=spec)

        def parse_body(body: bytes) -> bool:
            try:
                return parse_predict_json(body, request)
            except (ValueError, TypeError, RecursionError) as error:
                context.abort(StatusCode.INVALID_ARGUMENT, f"Invalid JSON request: {str(error)[:500]}")
                raise

        with admission.admit_request(context, context.receive_body, parse_body) as is_row_format:
            return format_predict_json(predictions.Predict(request, context), is_row_format)

    def get_metadata(spec: Any, context: Any) -> dict[str, Any]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        content = _convert_to_json(predictions.GetModelMetadata(request, context))
        del content["metadata"]["signature_def"]["@type"]
        return content

    def get_status(spec: Any, context: Any) -> dict[str, Any]:
        return _convert_to_json(
            models.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec=spec), context)
        )

    def refuse_examples(spec: Any, context: Any) -> Any:
        return predictions.Classify(predict_pb2.PredictRequest(model_spec=spec), context)

    handlers: dict[tuple[str, str | None], Any] = {
        ("POST", ":predict"): predict,
        ("GET", "/metadata"): get_metadata,
        ("GET", None): get_status,
    }
    handlers |= {("POST", ":classify"): refuse_examples, ("POST", ":regress"): refuse_examples}

    def handle_call(request: Request) -> Response:
        context, path = _CallContext(request, settings.max_message_mb * 2**20), request.scope["path"]
        match = _MODEL_PATH.fullmatch(path)
        handler = match and handlers.get((request.method, match["action"]))
        try:
            with metrics.record_request(context, "predict" * (handler is predict), "REST"):
                if not match or not handler:
                    context.abort(StatusCode.INVALID_ARGUMENT, f"Malformed request: {request.method} {path}")
                version = match["version"] and {"value": int(match["version"])}
                spec = model_pb2.ModelSpec(name=match["name"], version=version, version_label=match["label"])
                content, status = handler(spec, context), 200
        except _AbortedError as error:
            content, status = {"error": str(error)}, _HTTP_CODES.get(getattr(context.code(), "name", ""), 500)
        return Response(json.dumps(content), status, {"X-Content-Type-Options": "nosniff"}, "application/json")

    async def handle_request(request: Request) -> Response:
        if request.method == "OPTIONS" and request.headers.get("origin", "").startswith(("http://", "https://")):
            return Response()
        return await anyio.to_thread.run_sync(handle_call, request, limiter=limiter)

    methods = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
    metrics_route = Route("/monitoring/prometheus/metrics", lambda _: PlainTextResponse(metrics.format_text()))
    return Starlette(routes=[Route("/v1/{path:path}", handle_request, methods=methods), metrics_route])


def _convert_to_json(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
