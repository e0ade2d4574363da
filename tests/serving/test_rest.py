import base64
import gzip
import json
import re
import socket
from dataclasses import replace

import httpx
import numpy as np
import pytest

from selfjig_tf import Client
from selfjig_tf.config import ServerSettings
from selfjig_tf.serving.server import Server

MODEL = "/v1/models/selfjig"
SETTINGS = ServerSettings(port=0, rest_port=0)


def connect_to(server):
    return httpx.Client(base_url=f"http://{server.rest_server.address}", trust_env=False, timeout=30)


def encode_file(data):
    return {"b64": base64.b64encode(data).decode()}


@pytest.fixture
def http(server):
    with connect_to(server) as client:
        yield client


def test_rows_and_columns_give_the_grpc_result(http, server, red_png):
    with Client(server.address) as client:
        (expected,) = client.stream([red_png])
    file = encode_file(red_png)
    for instances in ([file, file], [{"images": file}] * 2):
        first, second = http.post(f"{MODEL}/versions/1:predict?x=1", json={"instances": instances}).json()[
            "predictions"
        ]
        assert first == second
        assert (first["label"], first["unknown"], first["classes"]) == ("red", expected.unknown, expected.classes)
        np.testing.assert_allclose(first["probabilities"], expected.probabilities, atol=1e-6)
    body = gzip.compress(json.dumps({"inputs": {"images": [file]}}).encode())
    assert http.post(f"{MODEL}:predict", content=body, headers={"Content-Encoding": "gzip"}).json()["outputs"][
        "label"
    ] == ["red"]
    (features,) = http.post(f"{MODEL}:predict", json={"signature_name": "embed", "instances": [file]}).json()[
        "predictions"
    ]
    assert np.linalg.norm(features) == pytest.approx(1, abs=1e-4)
    pixels = {"signature_name": "predict_pixels", "inputs": np.full((1, 5, 7, 3), [200, 40, 40]).tolist()}
    assert http.post(f"{MODEL}:predict", json=pixels).json()["outputs"]["label"] == ["red"]


def test_status_and_metadata_have_the_stock_form(http):
    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert http.get(MODEL).json() == {"model_version_status": [status]}
    metadata = http.get(f"{MODEL}/metadata").json()
    assert metadata["model_spec"] == {"name": "selfjig", "signature_name": "", "version": "1"}
    assert metadata["metadata"]["signature_def"]["signature_def"]["embed"]["inputs"]["images"]["dtype"] == "DT_STRING"
    assert http.options(MODEL, headers={"Origin": "http://example.test"}).status_code == 200
    assert http.get("/other").status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (f"{MODEL}:predict", "{", 400, "Invalid JSON"),
        (f"{MODEL}:predict", "[" * 100_000, 400, "Invalid JSON"),
        (f"{MODEL}:predict", '{"instances": [], "inputs": []}', 400, "exactly one"),
        (f"{MODEL}:predict", '{"instances": []}', 400, "non-empty"),
        (f"{MODEL}:predict", '{"inputs": []}', 400, "1 to 1000"),
        (f"{MODEL}:predict", '{"instances": [{"b64": "*"}]}', 400, "base64"),
        (f"{MODEL}:predict", '{"instances": [{"b64": "AAAA"}]}', 400, "JPEG and PNG"),
        (f"{MODEL}:predict", '{"instances": [{"other": "x"}]}', 400, "inputs must be"),
        (f"{MODEL}:predict", '{"instances": [[1], [1, 2]]}', 400, "equally long"),
        (f"{MODEL}:predict", '{"signature_name": "predict_pixels", "inputs": [[[[1, 2, 256]]]]}', 400, "0 to 255"),
        (f"{MODEL}:predict", '{"signature_name": "x", "instances": ["x"]}', 400, "not found"),
        (f"{MODEL}/labels/a:predict", '{"instances": ["x"]}', 400, "version label"),
        (f"{MODEL}/versions/9:predict", '{"instances": ["x"]}', 404, "Specific(selfjig, 9)"),
        ("/v1/models/other:predict", '{"instances": ["x"]}', 404, "Latest(other)"),
        (f"{MODEL}:classify", "{}", 400, "tf.Examples"),
        (MODEL, "{}", 400, f"Malformed request: POST {MODEL}"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_the_stock_status_and_its_cause(http, path, body, status, cause):
    response = http.post(path, content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_rest_shares_the_limits_and_the_metrics_with_grpc(exported_version, red_png):
    with (
        Server(exported_version.parent, replace(SETTINGS, max_message_mb=1, queue=1)) as server,
        connect_to(server) as http,
    ):
        request = {"instances": [encode_file(red_png)]}
        assert http.post(f"{MODEL}:predict", json=request).status_code == 200
        Client(server.address).predict([red_png])
        assert http.post(f"{MODEL}:predict", content=bytes(2**20 + 1)).status_code == 429
        assert (
            http.post(
                f"{MODEL}:predict", content=gzip.compress(bytes(2**26)), headers={"Content-Encoding": "gzip"}
            ).status_code
            == 429
        )
        text = http.get("/monitoring/prometheus/metrics").text
        with socket.create_connection(("127.0.0.1", server.rest_server.port)) as stalled:
            stalled.sendall(
                f"POST {MODEL}:predict HTTP/1.1\r\nHost:x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode()
            )
            assert b"100 Continue" in stalled.recv(100)  # it has been admitted
            assert http.post(f"{MODEL}:predict", json=request).status_code == 503
            assert http.get(MODEL).status_code == 200
    values = dict(re.findall(r"(?m)^:tensorflow:serving:(\S+) (\S+)$", text))
    assert values['request_count{model_name="selfjig",status="OK"}'] == "2.0"
    assert values['request_count{model_name="selfjig",status="RESOURCE_EXHAUSTED"}'] == "2.0"
    assert values['request_latency_count{API="predict",entrypoint="REST",model_name="selfjig"}'] == "1.0"
    assert values['runtime_latency_count{API="Predict",model_name="selfjig",runtime="TF1"}'] == "2.0"
    assert "# TYPE :tensorflow:serving:request_count counter\n" in text
    assert "HELP" not in text
    assert "_created" not in text
