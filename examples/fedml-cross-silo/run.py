"""Start the server and the silos of addresses.csv as separate processes on this machine."""

import csv
import socket
import subprocess
import sys
import time
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")


def start(rank, role):
    options = ["--cf", "fedml_config.yaml", "--rank", rank, "--role", role]
    return subprocess.Popen([sys.executable, TRAIN, *options])


def is_listening(row):
    with socket.socket() as probe:
        return not probe.connect_ex((row["grpc_server_ip"], int(row["grpc_server_port"])))


first, *others = csv.DictReader(Path("addresses.csv").read_text().splitlines())
server = start(first["rank"], "server")
# A FedML silo gives up at once if its server isn't there yet.
while server.poll() is None and not is_listening(first):
    time.sleep(0.1)
silos = [start(row["rank"], "client") for row in others if server.poll() is None]
try:
    # FedML has no timeouts: if one process fails, the others would wait for ever.
    while server.poll() is None and not any(silo.poll() for silo in silos):
        time.sleep(0.1)
finally:
    for process in (server, *silos):
        process.terminate()
sys.exit(server.wait())
