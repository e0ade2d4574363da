"""Self-Jig few-label image classification on TensorFlow."""

import importlib
from typing import Any

from .onednn import enable_onednn

enable_onednn()

# Imported on first use, so that `selfjig --help` and the gRPC client never import TensorFlow.
_EXPORT_MODULES = {
    "Client": "serving.client",
    "GraphClassifier": "estimators.graph",
    "SelfJigClassifier": "classifier",
    "SelfJigError": "errors",
    "adapt": "training.adapt",
    "evaluate": "evaluation.runner",
    "export_tflite": "serving.tflite_export",
    "inspect": "evaluation.inspection",
    "jigsaw": "images.jigsaw",
    "load": "serving.loading",
    "suggest": "labeling.suggest",
    "train_base": "training.train_base",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_EXPORT_MODULES[name]}", __name__), name)
