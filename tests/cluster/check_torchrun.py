"""The manual's two-machine command, in two network namespaces whose hostname resolves to loopback."""

import os
import shutil
import socket
import subprocess
import sys

import pandas as pd
import pytest
from command_line import FAST_TRAINING_FLAGS
from services import Service

ADDRESSES = ("10.200.0.1", "10.200.0.2")


@pytest.fixture
def namespaces():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the hostname does not resolve to loopback")
    names = [f"dalideg-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add link0 type veth peer name link1 netns {names[1]}")
    for index, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
        commands.append(f"-n {name} address add {address}/24 dev link{index}")
        commands += [f"-n {name} link set {link} up" for link in ("lo", f"link{index}")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_machines_train_although_their_hostnames_resolve_to_loopback(
    namespaces, npz, tmp_path, monkeypatch
):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    machines = []
    try:
        # The first machine resolves its own name, which is the master address, to loopback.
        for rank, master_address in enumerate(("127.0.0.1", ADDRESSES[0])):
            command = ["ip", "netns", "exec", namespaces[rank], sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes", 2, "--node-rank", rank, "--master-addr", master_address]
            command += ["-m", "dalideg", "train", "--data", npz, *FAST_TRAINING_FLAGS, "--device", "cpu"]
            machines.append(Service([*command, "--out", "run"], tmp_path / f"machine{rank}.log"))
        for machine in machines:
            machine.assert_exit_status()
    finally:
        for machine in machines:
            machine.kill()
    assert "2 x cpu" in machines[0].log_path.read_text()
    assert pd.read_csv(tmp_path / "run" / "log.csv")["n"].tolist() == [129] * 3
