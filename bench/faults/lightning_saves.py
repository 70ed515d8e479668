"""Lightning saves a large frozen embedding every fourth step. The twin saves once in a thousand."""

import time
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from twin import FIXED, report

STEPS, WARM_UP = 66, 6


class Ranker(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(30_000, 256).requires_grad_(False)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256)
        )

    def training_step(self, batch: Any, index: int) -> Any:
        if index == WARM_UP:
            self.started = time.perf_counter()
        return self.head(self.embedding(batch)).square().mean()

    def on_train_epoch_end(self) -> None:
        report(self.started, STEPS - WARM_UP)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.head.parameters())


loader = torch.utils.data.DataLoader(torch.randint(0, 30_000, (STEPS * 256, 16)), batch_size=256)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=[ModelCheckpoint("checkpoints", every_n_train_steps=1000 if FIXED else 4)],
)
trainer.fit(Ranker(), loader)  # fault
