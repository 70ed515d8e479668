"""A transformers fine-tune whose loader worker corrects spelling. The twin corrects each word once."""

import difflib
import random
import string
import time
from typing import Any

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from twin import FIXED, report

STEPS, WARM_UP = 64, 4
random.seed(0)
WORDS = ["".join(random.choices(string.ascii_lowercase, k=7)) for _ in range(400)]
IDS = {word: number for number, word in enumerate(WORDS)}
TYPOS = [word[:-1] for word in WORDS[:40]]


def correct(word: str) -> str:
    return difflib.get_close_matches(word, WORDS, n=1)[0]  # fault


CORRECTIONS = {typo: correct(typo) for typo in TYPOS} if FIXED else {}


class Reviews(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return STEPS * 8

    def __getitem__(self, index: int) -> dict[str, Any]:
        text = random.choices(WORDS, k=56) + random.choices(TYPOS, k=8)
        words = [word if word in IDS else CORRECTIONS.get(word) or correct(word) for word in text]
        return {"input_ids": torch.tensor([IDS[word] for word in words]), "labels": index % 2}


class Timer(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == WARM_UP:
            self.started = time.perf_counter()
        elif state.global_step == STEPS:
            report(self.started, STEPS - WARM_UP)


config = BertConfig(
    vocab_size=len(WORDS), hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
)
arguments = TrainingArguments(
    "output",
    max_steps=STEPS,
    dataloader_num_workers=1,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(
    BertForSequenceClassification(config), arguments, train_dataset=Reviews(), callbacks=[Timer()]
)
trainer.train()
