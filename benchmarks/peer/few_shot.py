"""easyfsl's methods on given features and episodes. Each line of input names an .npz file, and gets a line of JSON.

Each gets features centred on the support and the pool, the settings of easyfsl's own benchmark, and the pool as its
query set. The prototypes that it ends with then classify the test images.
"""

import json
import sys
import time

import numpy as np
import torch
from easyfsl.methods import BDCSPN, PTMAP, TIM, LaplacianShot, SimpleShot

PT_MAP_EPISODES = 20  # it takes seven times as long as the other four together
METHODS = {
    "SimpleShot": (SimpleShot, {}),
    "BD-CSPN": (BDCSPN, {}),
    "LaplacianShot": (LaplacianShot, {"inference_steps": 10, "knn": 3, "lambda_regularization": 0.1}),
    "TIM": (TIM, {"fine_tuning_steps": 50, "fine_tuning_lr": 0.001, "conditional_entropy_weight": 0.5}),
    "PT-MAP": (PTMAP, {"fine_tuning_steps": 30, "fine_tuning_lr": 0.3}),
}


@torch.no_grad()
def predict(
    name: str, support: torch.Tensor, labels: torch.Tensor, pool: torch.Tensor, queries: torch.Tensor
) -> list[int]:
    method_class, settings = METHODS[name]
    model = method_class(feature_centering=torch.cat([support, pool]).mean(0), feature_normalization=2, **settings)
    model.process_support_set(support, labels)
    if len(pool):
        assignments = model(pool)
        if (
            method_class is LaplacianShot
        ):  # it refines the pool's assignments and not its prototypes, so they are remade
            class_weights = torch.cat([torch.nn.functional.one_hot(labels).float(), assignments])
            model.prototypes = class_weights.T @ model.compute_features(torch.cat([support, pool]))
    score = model.l2_distance_to_prototypes if method_class is PTMAP else model.cosine_distance_to_prototypes
    return score(model.compute_features(queries)).argmax(1).tolist()


def run_method(arrays: dict[str, torch.Tensor], name: str) -> dict:
    predictions, durations = [], []
    for index in range(min(len(arrays) // 4, PT_MAP_EPISODES if name == "PT-MAP" else len(arrays))):
        support, pool, queries = (
            arrays["features"][arrays[f"{role}{index}"]] for role in ("support", "pool", "queries")
        )
        start_time = time.perf_counter()
        predictions.append(predict(name, support, arrays[f"labels{index}"], pool, queries))
        durations.append(time.perf_counter() - start_time)
    return {"predictions": predictions, "seconds": float(np.median(durations))}


torch.set_num_threads(1)  # faster than two on matrices this small
for line in sys.stdin:
    arrays = {key: torch.from_numpy(value) for key, value in np.load(line.strip()).items()}
    print(json.dumps({name: run_method(arrays, name) for name in METHODS}), flush=True)
