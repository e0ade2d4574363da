import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from selfjig_tf import Client

SERVING = Path(__file__).parents[2] / "serving"
# tensorflow-serving-api ships no classes for these two files, so their fields are declared as TF-Serving names them.
UNSHIPPED = """
name: "unshipped.proto" syntax: "proto3" dependency: "google/protobuf/wrappers.proto"
message_type { name: "Batching"
  field { name: "max_batch_size" number: 1 type_name: ".google.protobuf.Int64Value" }
  field { name: "batch_timeout_micros" number: 2 type_name: ".google.protobuf.Int64Value" }
  field { name: "max_enqueued_batches" number: 3 type_name: ".google.protobuf.Int64Value" }
  field { name: "num_batch_threads" number: 4 type_name: ".google.protobuf.Int64Value" } }
message_type { name: "Prometheus"
  field { name: "enable" number: 1 type: TYPE_BOOL }
  field { name: "path" number: 2 type: TYPE_STRING } }
message_type { name: "Monitoring" field { name: "prometheus_config" number: 1 type_name: ".Prometheus" } }
"""


def parse(name, message):
    return text_format.Parse((SERVING / "config" / name).read_text(), message)


def create_unshipped_message(name):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(text_format.Parse(UNSHIPPED, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))()


def run_rest_example(address, image):
    return json.loads(subprocess.check_output([sys.executable, SERVING / "rest_client.py", address, image]))


def test_the_configs_parse_and_match_the_compose_file_and_the_dockerfile():
    (model,) = parse("models.config", ModelServerConfig()).model_config_list.config
    assert (
        parse("batching.config", create_unshipped_message("Batching")).max_batch_size.value
        >= Client("127.0.0.1:1").settings.batch_images
    )
    assert parse("monitoring.config", create_unshipped_message("Monitoring")).prometheus_config.enable
    service = yaml.safe_load((SERVING / "compose.yaml").read_text())["services"]["selfjig"]
    assert any(volume.endswith(f":{model.base_path}:ro") for volume in service["volumes"])
    assert all(port.startswith("${SELFJIG_BIND:-127.0.0.1}:") for port in service["ports"])
    for file in ("compose.yaml", "Dockerfile"):
        names = re.findall(r"/config/([\w.]+)", (SERVING / file).read_text())
        assert names
        assert all((SERVING / "config" / name).exists() for name in names)


def test_the_kubernetes_manifest_matches_the_images_ports_and_configs():
    deployment, *others = yaml.safe_load_all((SERVING / "kubernetes.yaml").read_text())
    pod, dockerfile = deployment["spec"]["template"], (SERVING / "Dockerfile").read_text()
    (container,), (model,) = (
        pod["spec"]["containers"],
        parse("models.config", ModelServerConfig()).model_config_list.config,
    )
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert f'"--port={ports["grpc"]}", "--rest_api_port={ports["rest"]}"' in dockerfile
    for probe_type in ("startup", "readiness"):
        assert container[f"{probe_type}Probe"]["httpGet"] == {
            "path": f"/v1/models/{model.name}/metadata",
            "port": "rest",
        }
    monitoring = parse("monitoring.config", create_unshipped_message("Monitoring")).prometheus_config
    assert pod["metadata"]["annotations"]["prometheus.io/path"] == monitoring.path
    assert pod["spec"]["terminationGracePeriodSeconds"] > int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    for service in (resource["spec"] for resource in others if resource["kind"] == "Service"):
        assert service["selector"] == pod["metadata"]["labels"]
        assert {port["targetPort"] for port in service["ports"]} <= ports.keys()


def test_the_headless_service_has_an_autoscaler():
    resources = {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for each in yaml.safe_load_all((SERVING / "kubernetes.yaml").read_text())
    }
    assert resources["Service", "selfjig-headless"]["clusterIP"] == "None"
    target = resources["HorizontalPodAutoscaler", "selfjig"]["scaleTargetRef"]
    assert "replicas" not in resources[target["kind"], target["name"]]  # applying the file would reset the scale


def test_the_rest_example_gets_its_label_from_the_server(server, toy_directory):
    assert run_rest_example(server.rest_server.address, toy_directory / "red/05.png")["label"] == "red"


def test_the_beam_pipeline_classifies_a_pattern_with_two_worker_processes(
    exported_version, fitted_classifier, toy_directory
):
    shutil.copytree(toy_directory, "photos")
    Path("photos/red/broken.png").write_text("no")
    options = ["--runner=FnApiRunner", "--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    subprocess.run(
        [
            sys.executable,
            SERVING / "beam_pipeline.py",
            f"--model={exported_version}",
            "--input=photos/*/*.png",
            "--output=rows",
            *options,
        ],
        check=True,
        timeout=240,
    )
    rows = sorted(
        (json.loads(line) for path in Path().glob("rows-*.jsonl") for line in path.read_text().splitlines()),
        key=lambda row: row["path"],
    )
    assert "error" in rows.pop()
    assert [row["label"] for row in rows] == fitted_classifier.predict(sorted(toy_directory.glob("*/*.png"))).tolist()


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on PATH")
def test_the_stock_server_serves_the_export_with_our_configs(exported_version, toy_directory):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, rest_port = one.getsockname()[1], other.getsockname()[1]
    Path("models.config").write_text(
        (SERVING / "config/models.config").read_text().replace("/models/selfjig", str(exported_version.parent))
    )
    flags = [f"--port={port}", f"--rest_api_port={rest_port}", "--model_config_file=models.config", "--enable_batching"]
    flags += [
        f"--batching_parameters_file={SERVING}/config/batching.config",
        f"--monitoring_config_file={SERVING}/config/monitoring.config",
    ]
    with subprocess.Popen(["tensorflow_model_server", *flags]) as process:
        try:
            assert Client(f"127.0.0.1:{port}", retries=15).predict([toy_directory / "red/05.png"]).tolist() == ["red"]
            assert run_rest_example(f"127.0.0.1:{rest_port}", toy_directory / "red/05.png")["label"] == "red"
        finally:
            process.terminate()
