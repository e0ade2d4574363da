"""TF-Serving's Prometheus metrics."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

_PREFIX = ":tensorflow:serving:"
_MICROSECOND_BUCKETS = [10 * 1.8**exponent for exponent in range(33)]


class ServerMetrics:
    def __init__(self, model_name: str) -> None:
        self._model_name, self._registry = model_name, CollectorRegistry()
        self._counts = Counter(f"{_PREFIX}request_count", "", ["model_name", "status"], registry=self._registry)
        self._request_latency, self._runtime_latency = (
            Histogram(
                _PREFIX + name, "", ["model_name", "API", label], registry=self._registry, buckets=_MICROSECOND_BUCKETS
            )
            for name, label in [("request_latency", "entrypoint"), ("runtime_latency", "runtime")]
        )

    @contextmanager
    def record_request(self, context: Any, api: str, entrypoint: str) -> Iterator[None]:
        """Counts a call by the status code that its `context` ends with."""
        try:
            with _observe_success(self._request_latency.labels(self._model_name, api, entrypoint)):
                yield
        except Exception:
            self._counts.labels(self._model_name, context.code().name if context.code() else "UNKNOWN").inc()
            raise
        self._counts.labels(self._model_name, "OK").inc()

    def record_runtime(self) -> Any:
        return _observe_success(self._runtime_latency.labels(self._model_name, "Predict", "TF1"))

    def format_text(self) -> str:
        """The stock server has no HELP lines, no creation times, and no suffix on its counter."""
        text = (
            generate_latest(self._registry).decode().replace(f"{_PREFIX}request_count_total", f"{_PREFIX}request_count")
        )
        return re.sub(rf"(?m)^(# HELP |(# TYPE )?{_PREFIX}\w+_created\b).*\n", "", text)


@contextmanager
def _observe_success(histogram: Histogram) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    histogram.observe((time.perf_counter() - start_time) * 1e6)
