import base64
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from PIL import Image
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from selfjig_tf import Client, SelfJigError
from selfjig_tf.config import ServerSettings
from selfjig_tf.serving.messages import PREDICT_METHOD
from selfjig_tf.serving.saved_model import Session
from selfjig_tf.serving.server import Server
from selfjig_tf.serving.watcher import VersionWatcher
from tests.factories import COMMAND, encode_image

SPEC = {"name": "selfjig"}


def predict(address, images, **fields):
    request = predict_pb2.PredictRequest(
        **{"model_spec": SPEC, "inputs": {"images": tf.make_tensor_proto(images)}, **fields}
    )
    with grpc.insecure_channel(address) as channel:
        return PredictionServiceStub(channel).Predict(request, timeout=60)


def get_error_code(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as failure:
        call(*arguments, **fields)
    return failure.value.code().name


def get_version_states(server):
    response = ModelServiceStub(grpc.insecure_channel(server.address)).GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec=SPEC)
    )
    return {
        each.version: (each.State.Name(each.state), bool(each.status.error_code))
        for each in response.model_version_status
    }


def get_health_status(address):
    return (
        health_pb2_grpc.HealthStub(grpc.insecure_channel(address))
        .Check(health_pb2.HealthCheckRequest(), timeout=10)
        .status
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def add_version(models, number, broken=False):
    staging = shutil.copytree(models / "1", models / "staging")
    if broken:
        (staging / "saved_model.pb").write_bytes(b"corrupt")
    staging.rename(models / str(number))


def test_it_listens_on_loopback_and_answers_in_the_repeated_fields(server, red_png):
    response = predict(server.address, [red_png] * 40, output_filter=["label", "probabilities"])
    assert server.address.startswith("127.0.0.1:")
    assert (response.model_spec.version.value, sorted(response.outputs)) == (1, ["label", "probabilities"])
    assert response.outputs["label"].string_val == [b"red"] * 40
    assert len(response.outputs["probabilities"].float_val) == 120


def test_pixels_are_taken_and_an_empty_batch_is_refused(server):
    pixels = np.full((2, 20, 30, 3), (200, 40, 40), np.uint8)
    assert (
        predict(server.address, pixels, model_spec={**SPEC, "signature_name": "predict_pixels"})
        .outputs["label"]
        .string_val
        == [b"red"] * 2
    )
    nothing = {"images": {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 0}]}}}
    assert get_error_code(predict, server.address, [b""], inputs=nothing) == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"model_spec": {"name": "other"}}, "NOT_FOUND"),
        ({"model_spec": {**SPEC, "version": {"value": 9}}}, "NOT_FOUND"),
        ({"model_spec": {**SPEC, "version_label": "stable"}}, "INVALID_ARGUMENT"),
        ({"model_spec": None}, "INVALID_ARGUMENT"),
        ({"model_spec": {**SPEC, "signature_name": "other"}}, "FAILED_PRECONDITION"),
        ({"inputs": {}}, "INVALID_ARGUMENT"),
        ({"inputs": {"pictures": tf.make_tensor_proto([b"x"])}}, "INVALID_ARGUMENT"),
        ({"inputs": {"images": tf.make_tensor_proto([1.0])}}, "INVALID_ARGUMENT"),
        ({"inputs": {"images": tf.make_tensor_proto(b"scalar")}}, "INVALID_ARGUMENT"),
        ({"inputs": {"images": tf.make_tensor_proto([b"not an image"])}}, "INVALID_ARGUMENT"),
        (
            {"inputs": {"images": tf.make_tensor_proto([encode_image(np.zeros((4, 4), np.uint8), "BMP")])}},
            "INVALID_ARGUMENT",
        ),
        (
            {
                "model_spec": {**SPEC, "signature_name": "predict_pixels"},
                "inputs": {
                    "images": {
                        "dtype": "DT_UINT8",
                        "int_val": [1],
                        "tensor_shape": tf.TensorShape([9, 99999, 99999, 3]).as_proto(),
                    }
                },
            },
            "INVALID_ARGUMENT",
        ),
        ({"output_filter": ["other"]}, "INVALID_ARGUMENT"),
        ({"output_filter": ["label", "label"]}, "INVALID_ARGUMENT"),
    ],
)
def test_wrong_requests_get_the_stock_servers_codes(server, red_png, fields, code):
    assert get_error_code(predict, server.address, [red_png], **fields) == code


def test_metadata_status_health_and_reflection(server):
    channel = grpc.insecure_channel(server.address)
    metadata, ask = PredictionServiceStub(channel).GetModelMetadata, get_model_metadata_pb2.GetModelMetadataRequest
    signatures = get_model_metadata_pb2.SignatureDefMap()
    metadata(ask(model_spec=SPEC, metadata_field=["signature_def"])).metadata["signature_def"].Unpack(signatures)
    assert {"serving_default", "predict_pixels", "embed"} <= set(signatures.signature_def)
    assert get_error_code(metadata, ask(model_spec=SPEC)) == "INVALID_ARGUMENT"
    assert get_version_states(server) == {1: ("AVAILABLE", False)}
    assert get_health_status(server.address) == health_pb2.HealthCheckResponse.SERVING
    assert ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol("tensorflow.serving.PredictionService")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl on PATH")
def test_grpcurl_gets_a_prediction(server, red_png):
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": 1}]},
        "string_val": [base64.b64encode(red_png).decode()],
    }
    body = json.dumps({"model_spec": SPEC, "inputs": {"images": tensor}})
    output = subprocess.check_output(
        ["grpcurl", "-plaintext", "-d", body, server.address, "tensorflow.serving.PredictionService/Predict"]
    )
    assert base64.b64decode(json.loads(output)["outputs"]["label"]["string_val"][0]) == b"red"


def test_versions_change_under_load_and_no_good_request_fails(models, red_png):
    done = threading.Event()

    def ask_until_done(_):
        seen = set()
        while not done.is_set():
            seen.add(predict(server.address, [red_png]).model_spec.version.value)
            assert get_error_code(predict, server.address, [red_png[:50]]) == "INVALID_ARGUMENT"
        return seen | {predict(server.address, [red_png]).model_spec.version.value}

    with Server(models, ServerSettings(port=0, poll_seconds=0.05)) as server, ThreadPoolExecutor(3) as pool:
        clients = pool.map(ask_until_done, range(3))
        try:
            add_version(models, 2, broken=True)
            wait_until(lambda: get_version_states(server) == {1: ("AVAILABLE", False), 2: ("END", True)})
            add_version(models, 3)
            wait_until(lambda: get_version_states(server).get(3) == ("AVAILABLE", False))
        finally:
            done.set()
        assert set().union(*clients) == {1, 3}


def test_a_version_that_was_caught_half_copied_is_tried_again(models):
    (models / "2").mkdir()
    with Server(models, ServerSettings(port=0, poll_seconds=0.05)) as server:
        assert server.watcher.served.version == 1
        shutil.copytree(models / "1", models / "2", dirs_exist_ok=True)
        wait_until(lambda: server.watcher.served.version == 2)


def test_a_pinned_version_is_served_and_a_taken_port_is_refused(models, red_png):
    add_version(models, 2)
    with Server(models, ServerSettings(port=0, version=1)) as server:
        assert predict(server.address, [red_png]).model_spec.version.value == 1
        with (
            pytest.raises(SelfJigError, match="Cannot listen"),
            Server(models, ServerSettings(port=int(server.address.split(":")[1]))),
        ):
            pass


def test_the_queue_and_messages_are_bounded_and_stopping_finishes_running_requests(models, red_png, monkeypatch):
    entered, release, stream_chunks = threading.Event(), threading.Event(), Session.stream_chunks
    with ThreadPoolExecutor(1) as pool:
        with Server(models, ServerSettings(port=0, queue=1, max_message_mb=1)) as server:
            assert get_error_code(predict, server.address, [bytes(2**21)]) == "RESOURCE_EXHAUSTED"
            monkeypatch.setattr(
                Session,
                "stream_chunks",
                lambda *arguments: (entered.set(), release.wait(60), stream_chunks(*arguments))[-1],
            )
            running = pool.submit(predict, server.address, [red_png])
            entered.wait(60)
            assert get_error_code(predict, server.address, [red_png]) == "UNAVAILABLE"
            assert get_health_status(server.address) == health_pb2.HealthCheckResponse.SERVING
            threading.Timer(0.5, release.set).start()
        assert running.result().outputs["label"].string_val == [b"red"]


def test_the_command_serves_quietly_and_ends_cleanly_on_sigterm(exported_version, red_png):
    with subprocess.Popen(
        [*COMMAND, "serve", exported_version, "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                assert client.predict([red_png]).tolist() == ["red"]
        finally:
            process.send_signal(signal.SIGTERM)
        assert [line.split()[0] for line in process.stderr] == ["Device:", "Serving", "Next:"]
    assert process.returncode == 0


def test_a_version_that_is_made_anew_is_reloaded_and_a_removed_one_rolls_back(models):
    watcher = VersionWatcher(models, pinned_version=None)
    watcher.poll_versions()
    first = watcher.served
    (models / "1/saved_model.pb").touch()
    watcher.poll_versions()
    assert watcher.served.session is not first.session
    add_version(models, 2)
    watcher.poll_versions()
    shutil.rmtree(models / "2")
    watcher.poll_versions()
    assert watcher.served.version == 1


def test_a_stalled_upload_does_not_block_other_requests(models, red_png):
    release = threading.Event()

    def stall():
        release.wait(60)
        yield b""

    with Server(models, ServerSettings(port=0, upload_timeout_seconds=0.3)) as server:
        call = grpc.insecure_channel(server.address).stream_unary(PREDICT_METHOD)
        stalled_calls = [call.future(stall()) for _ in range(5)]
        time.sleep(0.2)
        assert predict(server.address, [red_png]).outputs["label"].string_val == [b"red"]
        assert any(stalled_call.done() for stalled_call in stalled_calls)
        release.set()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_bounded_under_huge_images_and_large_requests(exported_version, red_png):
    huge_png = encode_image(Image.new("1", (14_200, 14_200)), "PNG")
    requests = [[huge_png]] * 4 + [[red_png + bytes(100 * 2**20)]] * 12
    command = [*COMMAND, "serve", exported_version, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(16) as executor:
        try:
            client = Client(process.stdout.readline().split()[-1])
            assert len(list(executor.map(client.predict, requests))) == 16
            (peak_kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        finally:
            process.terminate()
    assert int(peak_kilobytes) * 1024 < 4e9
