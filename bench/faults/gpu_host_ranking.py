"""Between batches of a timm model, Python sorts each row of scores. The twin asks the device for the best."""

import time

import timm
import torch
from twin import FIXED, report

STEPS, WARM_UP = 55, 5
model = timm.create_model("vit_base_patch16_224").to("cuda", torch.bfloat16).eval()
images = torch.randn(128, 3, 224, 224, device="cuda", dtype=torch.bfloat16)


def best_classes(scores: list[list[float]]) -> list[list[int]]:
    return [sorted(range(len(row)), key=row.__getitem__)[-5:] for row in scores]  # fault


with torch.inference_mode():
    for index in range(STEPS):
        if index == WARM_UP:
            started = time.perf_counter()
        scores = model(images).float()
        best = scores.topk(5).indices.tolist() if FIXED else best_classes(scores.tolist())
report(started, STEPS - WARM_UP)
