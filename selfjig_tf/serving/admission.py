"""Admission control: bounds the server's queue, and the bytes of the requests that it has received."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import grpc

from ..concurrency import MemoryBudget
from ..config import ServerSettings
from .messages import PREDICT_METHOD
from .metrics import ServerMetrics

_UPLOAD_BYTES = 800 * 2**20
_RECEIVED_BYTES = 300 * 2**20


class Admission:
    """Shared by both protocols. A message's size is unknown until it arrives, so an upload counts as the largest."""

    def __init__(self, settings: ServerSettings) -> None:
        self._upload_timeout = settings.upload_timeout_seconds
        self._queue = threading.Semaphore(settings.queue)
        self._upload_slots = threading.Semaphore(max(2, _UPLOAD_BYTES // (settings.max_message_mb * 2**20)))
        self._upload_start_times: dict[grpc.ServicerContext, float] = {}
        self._received_budget = MemoryBudget(_RECEIVED_BYTES)

    @contextmanager
    def admit_request[Parsed](
        self, context: Any, receive: Callable[[], bytes], parse: Callable[[bytes], Parsed], is_queued: bool = True
    ) -> Iterator[Parsed]:
        """Receives and parses a message when there is room for it, and holds that room until the block ends."""
        with ExitStack() as stack:
            if is_queued:
                if not self._queue.acquire(blocking=False):
                    context.abort(grpc.StatusCode.UNAVAILABLE, "The server's queue is full.")
                stack.callback(self._queue.release)
            with self._acquire_upload_slot(context):
                data = receive()
                del self._upload_start_times[context]
                stack.enter_context(self._received_budget.reserve(len(data)))
                request = parse(data)
                del data
            yield request

    @contextmanager
    def _acquire_upload_slot(self, context: grpc.ServicerContext) -> Iterator[None]:
        while not self._upload_slots.acquire(timeout=self._upload_timeout / 10):
            # A stalled upload is cancelled only while another request is waiting for its slot.
            for other_context, start_time in self._upload_start_times.copy().items():
                if time.monotonic() - start_time > self._upload_timeout:
                    other_context.cancel()
        try:
            self._upload_start_times[context] = time.monotonic()
            yield
        finally:
            self._upload_start_times.pop(context, None)
            self._upload_slots.release()


class AdmissionInterceptor(grpc.ServerInterceptor):
    """Serves each unary method as client-streaming, which is the same on the wire.

    gRPC then receives a message only when the handler asks for it, and flow control leaves the rest with the client.
    """

    def __init__(self, admission: Admission, metrics: ServerMetrics) -> None:
        self._admission, self._metrics = admission, metrics

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or handler.unary_unary is None:
            return handler
        is_predict = handler_call_details.method == PREDICT_METHOD  # health checks are answered while the queue is full

        def handle_call(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with (
                self._metrics.record_request(context, "Predict", "GRPC") if is_predict else nullcontext(),
                self._admission.admit_request(
                    context, lambda: next(messages, b""), handler.request_deserializer, is_predict
                ) as request,
            ):
                return handler.unary_unary(request, context)

        return grpc.stream_unary_rpc_method_handler(handle_call, response_serializer=handler.response_serializer)
