"""8 gRPC and 8 REST clients for 60 seconds, with 5% broken images and three version changes, one of them broken."""

import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from selfjig_tf import Client, SelfJigError

from .harness import print_header, print_row
from .timing import RestClient, create_photos, export_model, read_megabytes, run_server

CLIENTS, SECONDS = 16, 60
CHANGES = {10: (2, False), 25: (3, True), 40: (4, False)}  # second -> (version, broken)


def run_client(seed: int) -> Counter[str]:
    rng, counts = np.random.default_rng(seed), Counter()
    with Client(addresses["gRPC"], retries=0) if seed % 2 else RestClient(addresses["REST"]) as client:
        while time.monotonic() < start_time + SECONDS:
            file, is_broken = files[rng.integers(len(files))], rng.random() < 0.05
            try:
                (prediction,) = client.stream([file[:2000] if is_broken else file])
                is_expected = (prediction.error is not None) == is_broken
            except SelfJigError:
                is_expected = False
            counts["wrong or failed" if not is_expected else "broken, refused" if is_broken else "good, answered"] += 1
    return counts


files, directory = [path.read_bytes() for path in create_photos(50)], export_model("resnet18")
with run_server(directory) as (addresses, pid), ThreadPoolExecutor(CLIENTS) as executor:
    start_time, memory = time.monotonic(), []
    client_results = executor.map(run_client, range(CLIENTS))
    for second in range(1, SECONDS):
        time.sleep(max(0, start_time + second - time.monotonic()))
        memory.append(read_megabytes(pid))
        if second in CHANGES:
            version, is_broken = CHANGES[second]
            temporary_path = shutil.copytree(directory / "1", directory / "staging")
            if is_broken:
                shutil.rmtree(temporary_path / "variables")
            temporary_path.rename(directory / str(version))
    totals = sum(client_results, Counter())
    Client(addresses["gRPC"], version=4).predict(files[:1])
outcomes = ("good, answered", "broken, refused", "wrong or failed")
print_header(*outcomes, "MB after 9, 24, 39 and 59 s")
print_row(*(totals[name] for name in outcomes), ", ".join(f"{memory[second - 1]:.0f}" for second in (9, 24, 39, 59)))
