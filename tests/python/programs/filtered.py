"""Functions for a filter to choose from."""

import contextlib
import json
import os
import weakref

import lanescope


class Model:
    def forward(self, tensor):
        watch = weakref.ref(tensor)
        del tensor
        print("freed" if watch() is None else "kept alive")
        return tiny()


def tiny():
    return leaf()


def leaf():
    pass


def tiny_generator():
    with contextlib.suppress(KeyError):
        yield leaf()
    yield leaf()


def tiny_failure():
    leaf()
    raise KeyError


def tiny_resume():
    lanescope.resume()
    leaf()


def main():
    method, arguments = Model.forward, [Model()]
    method(Model(), arguments.pop())
    for _ in range(3):
        generator = tiny_generator()
        next(generator), generator.throw(KeyError), next(generator, None)
        with contextlib.suppress(KeyError):
            tiny_failure()
        lanescope.pause()
        tiny_resume()
    with lanescope.region("noisy"), lanescope.region("useful"):
        json.dumps([])
    if os.fork() == 0:
        tiny()
        os._exit(0)
    os.wait()


main()
