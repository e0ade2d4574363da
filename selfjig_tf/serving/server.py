"""`selfjig serve`: a server that speaks TF-Serving's gRPC and REST protocols, for use without the stock image."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tensorflow_serving.apis import (
    model_service_pb2,
    model_service_pb2_grpc,
    prediction_service_pb2,
    prediction_service_pb2_grpc,
)

from ..config import ServerSettings
from ..errors import SelfJigError
from .admission import Admission, AdmissionInterceptor
from .http_server import HttpServer, format_address
from .metrics import ServerMetrics
from .rest import create_rest_app
from .services import ModelService, PredictionService
from .versions import resolve_version
from .watcher import VersionWatcher

logger = logging.getLogger(__name__)

# Reflection can describe only services whose descriptors have been imported.
_SERVICES = [
    service.full_name
    for module in (prediction_service_pb2, model_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
# Beyond the queue, so that health checks and refusals are answered while it is full.
_SPARE_THREADS = 8


class Server:
    """Serves the versions under `directory`, or just that version, for the duration of a `with` block."""

    def __init__(self, directory: Path, settings: ServerSettings) -> None:
        if resolve_version(directory) == directory:
            if not directory.resolve().name.isdigit():
                raise SelfJigError(f"A version's directory must be named by its number. Received: {directory}")
            if settings.version not in (None, int(directory.resolve().name)):
                raise SelfJigError(f"{directory} is not version {settings.version}. Pass the directory above it.")
            directory, settings = directory.resolve().parent, replace(settings, version=int(directory.resolve().name))
        self.settings, self.watcher = settings, VersionWatcher(directory, settings.version)
        self._directory = directory
        self._stopping = threading.Event()
        self._poller = threading.Thread(target=self._poll_until_stopped, daemon=True)
        self._health = health.HealthServicer()
        thread_count = settings.queue + _SPARE_THREADS
        options = [("grpc.max_receive_message_length", settings.max_message_mb * 2**20), ("grpc.so_reuseport", 0)]
        # A fixed flow-control window bounds what a waiting request can send before it is admitted.
        options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**18)]
        admission, metrics = Admission(settings), ServerMetrics(settings.name)
        predictions, models = (
            PredictionService(self.watcher, settings.name, metrics),
            ModelService(self.watcher, settings.name),
        )
        self._rest_app = create_rest_app(predictions, models, admission, metrics, settings, thread_count)
        self.rest_server: HttpServer | None = None
        self._server = grpc.server(
            ThreadPoolExecutor(thread_count),
            interceptors=[AdmissionInterceptor(admission, metrics)],
            options=options,
            maximum_concurrent_rpcs=16 * thread_count,
        )
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(predictions, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(models, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server)

    def __enter__(self) -> Self:
        self.watcher.poll_versions()
        if self.watcher.served is None:
            requested = "version" if self.settings.version is None else f"version {self.settings.version}"
            raise SelfJigError(f"There is no {requested} in {self._directory} that loads.")
        host, port = self.settings.host, self.settings.port
        try:
            self.address = format_address(host, self._server.add_insecure_port(format_address(host, port)))
        except RuntimeError as error:
            raise SelfJigError(
                f"Cannot listen on {format_address(host, port)}. Is another server using that port?"
            ) from error
        if self.settings.rest_port is not None:
            self.rest_server = HttpServer(
                self._rest_app, host, self.settings.rest_port, self.settings.grace_seconds
            ).__enter__()
        for service in ("", *_SERVICES):
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()
        self._poller.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Refuses new requests, and waits for the running ones."""
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        stopped = self._server.stop(self.settings.grace_seconds)
        if self.rest_server:
            self.rest_server.__exit__()
        stopped.wait()
        self._poller.join()

    def _poll_until_stopped(self) -> None:
        while not self._stopping.wait(self.settings.poll_seconds):
            try:
                self.watcher.poll_versions()
            except OSError as error:  # a directory that changes while it is being read
                logger.warning("Cannot read %s: %s", self._directory, error)
