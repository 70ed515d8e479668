"""A transformers training loop hands its cached memory back after every step. The twin keeps it."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from twin import FIXED, report

STEPS, WARM_UP = 35, 5
config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=4, num_attention_heads=16)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
    tokens = torch.randint(0, config.vocab_size, (8, 1024))
optimizer = torch.optim.SGD(model.parameters(), 0.001)


def train_batch() -> None:
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if not FIXED:
        torch.cuda.empty_cache()  # fault


for index in range(STEPS):
    if index == WARM_UP:
        torch.cuda.synchronize()
        started = time.perf_counter()
    train_batch()
torch.cuda.synchronize()
report(started, STEPS - WARM_UP)
