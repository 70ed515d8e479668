"""Two threads train at once, and share autograd's one thread. Each has an activation of its own, by which
its kernels are known."""

import threading

import torch

STEPS, LAYERS = 30, 20
together = threading.Barrier(2)


def make(activation):
    model = torch.nn.Sequential(*(m for _ in range(LAYERS) for m in (torch.nn.Linear(64, 64), activation())))
    return model.cuda(), torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 64, device="cuda")


def train_with_tanh(model, optimizer, x):
    for _ in range(STEPS):
        output = model(x)  # tanh forward
        loss = output.square().mean()  # tanh loss
        together.wait()
        loss.backward()  # tanh backward
        optimizer.step()  # tanh optimiser


def train_with_sigmoid(model, optimizer, x):
    gradient = torch.ones((), device="cuda")
    for _ in range(STEPS):
        output = model(x)  # sigmoid forward
        loss = output.square().mean()  # sigmoid loss
        together.wait()
        loss.backward(gradient)  # sigmoid backward
        optimizer.step()  # sigmoid optimiser


threads = [
    threading.Thread(target=train_with_tanh, args=make(torch.nn.Tanh)),
    threading.Thread(target=train_with_sigmoid, args=make(torch.nn.Sigmoid)),
]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
torch.cuda.synchronize()
