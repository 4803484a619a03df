"""Runs first in every process of these tests: FedML must import, and must not call out."""

import os
import sys
from importlib.metadata import version


def _stay_on_loopback(event, details):
    if event == "socket.getaddrinfo":
        host = details[0]
    elif event == "socket.connect" and isinstance(details[1], tuple):
        host = details[1][0]
    else:
        return
    if host not in ("127.0.0.1", "localhost"):
        # Not an exception: FedML would swallow it and try again.
        print(f"The test tried to reach {host}.", file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(_stay_on_loopback)

# FedML imports torchvision, whose PyPI build finds no operators beside a CPU-only torch.
if "+cpu" in version("torch") and "+cpu" not in version("torchvision"):
    import torch

    _library = torch.library.Library("torchvision", "FRAGMENT")
    for _name in ("nms", "qnms"):
        _library.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
