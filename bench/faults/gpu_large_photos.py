"""Three loader workers decode large JPEGs only to shrink them. The twin has twelve."""

import io
import time
from typing import Any

import numpy
import timm
import torch
from PIL import Image
from twin import FIXED, report

STEPS, WARM_UP, BATCH = 96, 24, 32
photo = io.BytesIO()
Image.effect_noise((800, 600), 20).convert("RGB").save(photo, "JPEG")


def decode(jpeg: bytes) -> Any:
    return Image.open(io.BytesIO(jpeg)).resize((224, 224))  # fault


class Photos(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(numpy.array(decode(photo.getvalue()))), index % 10


model = timm.create_model("vit_base_patch16_224", num_classes=10).to("cuda", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
loader = torch.utils.data.DataLoader(Photos(), BATCH, num_workers=12 if FIXED else 3, pin_memory=True)
for index, (pixels, labels) in enumerate(loader, 1):
    images = pixels.to("cuda", non_blocking=True).permute(0, 3, 1, 2).bfloat16() / 255
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels.to("cuda", non_blocking=True)).backward()
    optimizer.step()
    if index == WARM_UP:
        torch.cuda.synchronize()
        started = time.perf_counter()
    elif index == STEPS:
        torch.cuda.synchronize()
        report(started, STEPS - WARM_UP)
