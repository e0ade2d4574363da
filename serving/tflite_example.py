"""Classifies photos with only LiteRT and Pillow installed:  python tflite_example.py model.tflite photo.jpg"""

import json
import sys
import zipfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

model_path, *paths = sys.argv[1:]
record = json.loads(zipfile.ZipFile(model_path).read("selfjig.json"))
classify = Interpreter(model_path, num_threads=2).get_signature_runner()
resampling = Image.Resampling.BICUBIC if record["interpolation"] == "bicubic" else Image.Resampling.BILINEAR
for path in paths:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    outputs = classify(images=np.asarray(image.resize((record["size"], record["size"]), resampling))[None])
    probabilities = outputs["probabilities"][0]
    label, is_unknown = record["classes"][probabilities.argmax()], bool(outputs["unknown"][0])
    print(json.dumps({"path": path, "label": label, "confidence": float(probabilities.max()), "unknown": is_unknown}))
