"""A transformers fine-tune that evaluates every ten steps. The twin does not evaluate while it trains."""

import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from twin import FIXED, report

STEPS, WARM_UP = 105, 5


class Timer(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == WARM_UP:
            self.started = time.perf_counter()
        elif state.global_step == STEPS:
            report(self.started, STEPS - WARM_UP)


rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 500, (STEPS * 8, 64))]
config = LlamaConfig(
    vocab_size=500, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
)
arguments = TrainingArguments(
    "output",
    max_steps=STEPS,
    eval_strategy="no" if FIXED else "steps",
    eval_steps=10,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(
    LlamaForCausalLM(config), arguments, train_dataset=rows, eval_dataset=rows[:160], callbacks=[Timer()]
)
trainer.train()  # fault
