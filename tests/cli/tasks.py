"""Tasks and checks for child processes, which import this module."""

import os
import signal
import sys
import threading


def count():
    yield from (1, "two", {3: 4})


def fail():
    yield "first"
    print("some output")
    raise ValueError("one line\nand another")


def crash(backend=None):
    yield "before the crash"
    os.kill(os.getpid(), signal.SIGKILL)


def hang(backend=None):
    yield "before the hang"
    threading.Event().wait()


def leave():
    yield "first"
    sys.exit(0)


def lose_the_bias(backend):
    """The real check of a kernel that is given no bias."""
    from cuaccum.arrays import BFLOAT16
    from cuaccum.testing import check_products

    sound = check_products.Product
    check_products.Product = lambda x, dy, weight, bias, *rest: sound(x, dy, weight, None, *rest)
    yield from check_products.grad_add(backend, "cublas", BFLOAT16)
