"""Classifies JPEG or PNG files with only tensorflow-serving-api:  python grpc_client.py localhost:8500 photo.jpg"""

import json
import sys
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

address, *paths = sys.argv[1:]
request = predict_pb2.PredictRequest()
request.model_spec.name = "selfjig"
request.inputs["images"].CopyFrom(tf.make_tensor_proto([Path(path).read_bytes() for path in paths], tf.string))

with grpc.insecure_channel(address) as channel:
    outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60).outputs

labels, unknown, probabilities = (tf.make_ndarray(outputs[name]) for name in ("label", "unknown", "probabilities"))
for path, label, flag, row in zip(paths, labels, unknown, probabilities, strict=True):
    print(json.dumps({"path": path, "label": label.decode(), "unknown": bool(flag), "probabilities": row.tolist()}))
