"""Runs one Flower server unbroken, and another with SIGKILL at random moments. Prints the kills."""

import gc
import logging
import multiprocessing
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))

import fedsafe_flower
from flower_apis import APIS, Node, nodes

ROUNDS = 60


def serve(folder, began):
    api = APIS["message"]
    clients = nodes(n3=Node(tamper=lambda arrays: [-9 * x for x in arrays]))
    config = {"output_dir": folder, "resume": True, "observers": [lambda _: began.send(1)]}
    strategy = fedsafe_flower.defend(api.strategy("FedAdam"), config)
    np.save(f"{folder}.npy", api.run(strategy, clients, rounds=ROUNDS).arrays[0])


if __name__ == "__main__":
    # Forked servers share this process's imports, which take far longer than their rounds.
    torch.set_num_threads(1)
    logging.disable()
    gc.freeze()
    context, chance, kills = multiprocessing.get_context("fork"), random.Random(0), 0
    _heard, unread = context.Pipe(duplex=False)
    started = time.monotonic()
    serve(Path(sys.argv[1], "unbroken"), unread)
    a_round = (time.monotonic() - started) / ROUNDS
    while True:
        heard, began = context.Pipe(duplex=False)
        server = context.Process(target=serve, args=(Path(sys.argv[1], "broken"), began))
        server.start()
        multiprocessing.connection.wait([heard, server.sentinel])
        # Observers run between the log and the save, so short waits hit that gap.
        server.join(2 * a_round * chance.random() ** 2)
        server.kill()
        server.join()
        if server.exitcode >= 0:
            print(kills)
            sys.exit(server.exitcode)
        kills += 1
