"""A gRPC client for a selfjig model on any TF-Serving. It imports no TensorFlow."""

import itertools
import json
import math
import random
import socket
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
from grpc import StatusCode

from ..config import ClientSettings
from ..errors import ImageError, SelfJigError
from ..images.validation import PER_IMAGE_EXTREMES, SampleFormat, parse_decode_error
from . import messages
from .batching import BatchPredictor
from .predictor import Prediction, parse_outputs

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.2, 5.0
_MESSAGE_TOO_LARGE = "larger than max"
_REPLICA_RETRY_SECONDS = 5.0
_FAILOVER_CODES = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)
_CHANNEL_OPTIONS = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.max_receive_message_length", -1),
    # gRPC's default reconnection backoff would outlast the retries.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class _UnknownSignatureError(SelfJigError):
    pass


@dataclass
class _Replica:
    """One address. gRPC itself balances over the addresses that a DNS name has."""

    channel: grpc.Channel
    call: Any
    failure_time: float = -math.inf


class Client(BatchPredictor):
    """`address` is HOST:PORT, or several separated by commas. `settings` are the fields of `ClientSettings`."""

    def __init__(self, address: str, **settings: Any) -> None:
        self.address, self.settings = address, ClientSettings(**settings)
        targets = (
            [address] if address.startswith(("ipv4:", "ipv6:")) else [target.strip() for target in address.split(",")]
        )
        if not all(targets):
            raise SelfJigError(f"The address must be HOST:PORT, or several separated by commas. Received: {address!r}")
        in_flight = self.settings.in_flight * sum(map(_count_addresses, targets))
        super().__init__(self.settings.batch_images, self.settings.batch_bytes, in_flight)
        self._sample_formats: dict[int | None, SampleFormat] = {}
        self._last_version: int | None = None
        self._replicas, self._request_counter = list(map(self._connect_replica, targets)), itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def classes_(self) -> np.ndarray:
        """The classes of the version that is being served. Each access sends a request."""
        return np.array(next(self.stream_or_raise([np.zeros((8, 8, 3), np.uint8)])).classes)

    def close(self) -> None:
        for replica in self._replicas:
            replica.channel.close()

    def get_sample_format(self, version: int | None = None) -> SampleFormat:
        version = self._last_version if version is None else version
        if version not in self._sample_formats:
            try:
                outputs, version = self._send_request([b""], messages.SAMPLE_FORMAT_SIGNATURE)
                sample_format = SampleFormat.parse(**json.loads(outputs["json"][0]))
            except _UnknownSignatureError:
                sample_format = PER_IMAGE_EXTREMES
            self._sample_formats[version] = sample_format
        return self._sample_formats[version]

    def predict_batch(self, files: list[bytes]) -> tuple[list[Prediction], int]:
        outputs, version = self._send_request(files)
        if not {"classes", "probabilities", "unknown"} <= outputs.keys():
            raise SelfJigError(f"The model {self.settings.name!r} at {self.address} was not exported by selfjig.")
        return parse_outputs(outputs, [name.decode() for name in outputs["classes"][0]]), version

    def _connect_replica(self, target: str) -> _Replica:
        if self.settings.tls or self.settings.ca_file:
            roots = Path(self.settings.ca_file).read_bytes() if self.settings.ca_file else None
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS)
        else:
            channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        return _Replica(
            channel, channel.unary_unary(messages.PREDICT_METHOD, response_deserializer=messages.decode_response)
        )

    def _call_replicas(self, request: bytes) -> tuple[dict[str, np.ndarray], int]:
        """Tries each replica in turn until one answers. Those that failed recently come last."""
        first, cutoff = next(self._request_counter) % len(self._replicas), time.monotonic() - _REPLICA_RETRY_SECONDS
        *others, last = sorted(
            self._replicas[first:] + self._replicas[:first], key=lambda replica: replica.failure_time > cutoff
        )
        for replica in others:
            try:
                return replica.call(request, timeout=self.settings.timeout)
            except grpc.RpcError as error:
                if error.code() not in _FAILOVER_CODES and not _is_overloaded(error):
                    raise
                replica.failure_time = time.monotonic()
        return last.call(request, timeout=self.settings.timeout)

    def _send_request(self, files: list[bytes], signature_name: str = "") -> tuple[dict[str, np.ndarray], int]:
        request = messages.encode_request(self.settings.name, self.settings.version, files, signature_name)
        deadline, attempt = time.monotonic() + self.settings.timeout, 0
        while True:
            try:
                outputs, version = self._call_replicas(request)
                self._last_version = version
                return outputs, version
            except grpc.RpcError as error:
                if not self._should_retry(error, len(files), attempt, deadline):
                    raise self._translate_error(error, len(files)) from error
            time.sleep(min(_INITIAL_BACKOFF_SECONDS * 2**attempt, _MAX_BACKOFF_SECONDS) * random.uniform(0.7, 1.3))
            attempt += 1

    def _should_retry(self, error: grpc.RpcError, image_count: int, attempt: int, deadline: float) -> bool:
        if _is_overloaded(error):  # the server is alive, so the timeout applies instead of the retry count
            return self.settings.retries > 0 and time.monotonic() < deadline
        if error.code() == StatusCode.INVALID_ARGUMENT and image_count == 1:
            # A server that merges requests fails them together, so the error may be that of another request.
            return attempt < min(self.settings.retries, 1)
        return error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) and attempt < self.settings.retries

    def _translate_error(self, error: grpc.RpcError, image_count: int) -> SelfJigError:
        code, details, server = error.code(), error.details() or "", f"The server at {self.address}"
        if _is_overloaded(error):
            return SelfJigError(f"{server} is overloaded ({code.name}). Try again later.")
        if code in (StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED):
            if (reason := parse_decode_error(details)) or image_count > 1:  # ImageError makes the caller bisect
                return ImageError(reason or details)
            if _MESSAGE_TOO_LARGE in details:
                return ImageError("the file is larger than the server accepts")
        if code == StatusCode.UNAVAILABLE:
            return SelfJigError(f"{server} is not available. Is it running? ({details.rpartition('last error: ')[2]})")
        if code == StatusCode.DEADLINE_EXCEEDED:
            return SelfJigError(f"{server} did not answer within {self.settings.timeout:g} seconds.")
        error_type = _UnknownSignatureError if code == StatusCode.FAILED_PRECONDITION else SelfJigError
        return error_type(f"{server} answered {code.name}: {details}")


def _count_addresses(target: str) -> int:
    """How many servers `target` stands for. A host's IPv4 and IPv6 addresses count once."""
    try:
        addresses = socket.getaddrinfo(target.rpartition("/")[2].rpartition(":")[0], None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:  # gRPC has other forms of target, and reports a wrong one itself
        return 1
    return max(Counter(family for family, _ in {(entry[0], entry[4]) for entry in addresses}).values())


def _is_overloaded(error: grpc.RpcError) -> bool:
    """RESOURCE_EXHAUSTED means too many calls, unless it names a message size or a failed allocation."""
    details = error.details() or ""
    if error.code() == StatusCode.RESOURCE_EXHAUSTED:
        return _MESSAGE_TOO_LARGE not in details and not parse_decode_error(details)
    return error.code() == StatusCode.UNAVAILABLE and "queue" in details
