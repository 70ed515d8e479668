"""A kernel is stuck. Its own thread and another each finish ten more after it, on other streams."""

import threading
import time

import torch


def work(operation):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            operation()
        torch.cuda.current_stream().synchronize()


x = torch.ones(8, device="cuda").cos().sin()
stuck = torch.cuda.Stream()
with torch.cuda.stream(stuck):
    torch.cuda._sleep(10**10)
work(x.sin_)
other = threading.Thread(target=work, args=(x.cos_,))
other.start()
other.join()
time.sleep(1)
print(stuck.query(), flush=True)
time.sleep(60)
