"""Works until its stdin closes. Each line that it reads is a command, which it answers."""

import os
import select
import subprocess
import sys
import time

import lanescope

steps = 0


def tiny():
    pass


def step():
    global steps
    steps += 1
    with lanescope.region("step"):
        for _ in range(int(sys.argv[1])):
            tiny()
    time.sleep(0.002)


def fresh():
    pass


def obey(command):
    if command == "hang":
        print(steps, flush=True)
        time.sleep(1000)  # for ever
    if command == "child":
        subprocess.run([sys.executable, "-c", "pass"], check=True)
    if command == "die":
        print(steps, flush=True)
        os.kill(os.getpid(), 9)
    fresh()
    print(steps, flush=True)


def main():
    with lanescope.region("epoch"):
        while True:
            step()
            if select.select([sys.stdin], [], [], 0)[0]:
                if not (line := sys.stdin.readline()):
                    return
                obey(line.strip())


main()
print(steps)
