import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from selfjig_tf import Client, SelfJigError
from selfjig_tf.images.validation import PNG_MAGIC
from selfjig_tf.serving import messages
from tests.factories import COMMAND, encode_image


class Stub(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Gives each file's last byte as its label, after `before` has had its turn."""

    def __init__(self):
        self.batches, self.before = [], lambda context: None

    def Predict(self, request, context):
        files = request.inputs["images"].string_val
        self.batches.append(files)
        self.before(context)
        outputs = {
            "classes": [[b"0", b"1"]] * len(files),
            "probabilities": np.eye(2, dtype="f")[[file[-1] for file in files]],
            "unknown": [False] * len(files),
        }
        return predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(value) for name, value in outputs.items()}
        )


def start_stub():
    servicer, server = Stub(), grpc.server(ThreadPoolExecutor(8))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    servicer.address, servicer.server = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", server
    server.start()
    return servicer


@pytest.fixture
def stub():
    servicer = start_stub()
    yield servicer
    servicer.server.stop(0)


def create_labeled_file(label, length=0):
    return PNG_MAGIC + bytes(length) + bytes([label])


@pytest.mark.parametrize("version", [None, 0, 7])
def test_a_request_is_the_official_message_byte_for_byte(version):
    official = predict_pb2.PredictRequest(
        model_spec={"name": "m"}, inputs={"images": tf.make_tensor_proto([b"a\0", b"bc"])}
    )
    if version is not None:
        official.model_spec.version.value = version
    assert messages.encode_request("m", version, [b"a\0", b"bc"]) == official.SerializeToString()


@pytest.mark.parametrize("packed", [False, True], ids=["repeated fields", "tensor_content"])
def test_an_official_response_is_read_in_both_encodings(packed):
    values = {"classes": [["café".encode(), b"x" * 300]], "probabilities": [[0.25, 0.75]], "unknown": [True]}
    if packed:
        outputs = {
            name: TensorProto.FromString(tf.io.serialize_tensor(value).numpy()) for name, value in values.items()
        }
    else:
        outputs = {name: tf.make_tensor_proto(value) for name, value in values.items()}
        outputs["probabilities"].ClearField("tensor_content")
        outputs["probabilities"].float_val[:] = [0.25, 0.75]
    results = messages.decode_response(predict_pb2.PredictResponse(outputs=outputs).SerializeToString())[0]
    assert {name: value.tolist() for name, value in results.items()} == values


def test_batches_are_bounded_in_bytes_and_answers_keep_their_order(stub):
    labels = np.random.default_rng(0).integers(2, size=30).tolist()
    stub.before = lambda _: time.sleep(0.02 * (len(stub.batches) % 3))
    assert Client(stub.address, batch_bytes=3500).predict(
        [create_labeled_file(label, 1000) for label in labels]
    ).tolist() == list(map(str, labels))
    assert set(map(len, stub.batches)) == {3}


def test_several_requests_are_in_flight(stub):
    barrier = threading.Barrier(3, timeout=20)
    stub.before = lambda _: barrier.wait()
    assert len(Client(stub.address, batch_images=1).predict([create_labeled_file(0)] * 3)) == 3


def test_unavailable_is_retried_and_then_reported(stub):
    stub.before = lambda context: len(stub.batches) < 3 and context.abort(grpc.StatusCode.UNAVAILABLE, "busy")
    assert Client(stub.address).predict([create_labeled_file(1)]).tolist() == ["1"]
    stub.batches.clear()
    with pytest.raises(SelfJigError, match=f"{stub.address} is not available"):
        Client(stub.address, retries=1).predict([create_labeled_file(1)])


def test_a_silent_server_runs_into_the_deadline(stub):
    stub.before = lambda _: time.sleep(1)
    with pytest.raises(SelfJigError, match="did not answer"):
        Client(stub.address, timeout=0.1).predict([create_labeled_file(1)])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_trusts_only_the_given_certificate():
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Stub(), server)
    credentials = grpc.ssl_server_credentials([(Path("key.pem").read_bytes(), Path("cert.pem").read_bytes())])
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    server.start()
    assert Client(address, ca_file="cert.pem").predict([create_labeled_file(1)]).tolist() == ["1"]
    with pytest.raises(SelfJigError, match="not available"):
        Client(address, tls=True, retries=0).predict([create_labeled_file(1)])
    server.stop(0)


def test_a_bad_image_in_a_batch_costs_only_its_own_answer(server, red_png, toy_directory):
    tiff = encode_image(Image.open(toy_directory / "blue/05.png"), "TIFF")
    results = list(Client(server.address).stream([red_png, red_png[:60], tiff, b"text", red_png]))
    assert [prediction.label for prediction in results] == ["red", None, "blue", None, "red"]
    assert results[1].error == "damaged or truncated PNG file"


def test_a_wrong_model_name_is_not_blamed_on_the_images(server, red_png):
    with pytest.raises(SelfJigError, match="NOT_FOUND"):
        list(Client(server.address, name="other").stream([red_png]))


def test_predicting_through_a_server_imports_no_tensorflow(server, toy_directory):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "selfjig_cli",
        "predict",
        toy_directory / "red/05.png",
        "--server",
        server.address,
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, env={**os.environ, "SELFJIG_DEBUG": "1"}
    )
    assert ",red," in result.stdout
    assert "grpc" in result.stderr
    assert "tensorflow" not in result.stderr


@pytest.mark.parametrize("details", ["", "Server Threadpool Exhausted"])
def test_an_overloaded_server_is_retried_with_the_whole_batch(stub, details):
    stub.before = lambda context: len(stub.batches) < 4 and context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
    assert Client(stub.address, retries=1).predict([create_labeled_file(1)] * 4).tolist() == ["1"] * 4
    assert list(map(len, stub.batches)) == [4] * 4
    stub.batches.clear()
    with pytest.raises(SelfJigError, match="overloaded"):
        Client(stub.address, timeout=0.1).predict([create_labeled_file(1)])


def test_a_batch_above_the_servers_message_limit_is_split(stub):
    files = [create_labeled_file(1, 3 * 2**20)] * 2  # gRPC's default limit is 4 MiB
    assert Client(stub.address, batch_bytes=2**23).predict(files).tolist() == ["1"] * 2
    assert list(map(len, stub.batches)) == [1, 1]


@pytest.mark.parametrize("prefix", ["", "ipv4:"], ids=["a list", "one name with several addresses"])
def test_three_servers_share_the_work_and_stopping_one_loses_no_image(prefix):
    stubs, labels = [start_stub() for _ in range(3)], np.random.default_rng(0).integers(2, size=300)
    stubs[0].before = lambda _: len(stubs[0].batches) == 10 and stubs[0].server.stop(0)  # with requests in flight
    for other in stubs[1:]:
        other.before = lambda _: time.sleep(0.005)
    with Client(prefix + ",".join(each.address for each in stubs), batch_images=2) as client:
        assert client.predict(list(map(create_labeled_file, labels))).tolist() == labels.astype(str).tolist()
    assert 10 <= len(stubs[0].batches) < 20 < min(len(each.batches) for each in stubs[1:])
    for each in stubs:
        each.server.stop(0)


def test_killing_one_of_three_server_processes_loses_no_image(exported_version, fitted_classifier, toy_directory):
    command, paths = [*COMMAND, "serve", exported_version.parent, "--port=0"], sorted(toy_directory.glob("*/*.png")) * 5
    with ExitStack() as stack:
        servers = [stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)) for _ in range(3)]
        for process in servers:
            stack.callback(process.kill)
        client = stack.enter_context(Client(",".join(process.stdout.readline().split()[-1] for process in servers)))
        predictions = client.stream(paths)
        labels = [next(predictions).label for _ in range(60)]
        servers[0].kill()
        labels += [prediction.label for prediction in predictions]
    assert labels == fitted_classifier.predict(paths).tolist()
