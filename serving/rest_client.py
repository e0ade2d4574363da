"""Classifies JPEG or PNG files over TF-Serving's REST API:  python rest_client.py localhost:8501 photo.jpg"""

import base64
import json
import sys
import urllib.request
from pathlib import Path

address, *paths = sys.argv[1:]
body = {"instances": [{"b64": base64.b64encode(Path(path).read_bytes()).decode()} for path in paths]}
request = urllib.request.Request(
    f"http://{address}/v1/models/selfjig:predict", json.dumps(body).encode(), {"Content-Type": "application/json"}
)
with urllib.request.urlopen(request, timeout=60) as response:
    for path, prediction in zip(paths, json.load(response)["predictions"], strict=True):
        print(json.dumps({"path": path, **prediction}))
