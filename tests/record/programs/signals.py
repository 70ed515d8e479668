"""Prints each signal as it arrives, unmerged, until SIGTERM."""

import signal

expected = {signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, expected)
print("ready", flush=True)
while (number := signal.sigwait(expected)) != signal.SIGTERM:
    print(signal.Signals(number).name, flush=True)
