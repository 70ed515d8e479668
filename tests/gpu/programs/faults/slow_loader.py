"""The fault: each sample is smoothed on the training thread, while the GPU waits."""

import numpy
import torch
from torch.utils.data import DataLoader, Dataset


class Signals(Dataset):
    def __len__(self) -> int:
        return 16 * 40

    def __getitem__(self, index: int) -> torch.Tensor:
        signal = numpy.random.default_rng(index).standard_normal(65536)
        smooth = numpy.convolve(signal, numpy.ones(512) / 512, mode="same")
        return torch.from_numpy(smooth[::16]).float()


def train(model: torch.nn.Module, loader: DataLoader) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader:
        loss = model(batch.cuda()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


train(torch.nn.Linear(4096, 4096).cuda(), DataLoader(Signals(), batch_size=16))
torch.cuda.synchronize()
