"""Two real processes on loopback, each with its own batches, agree with one."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hvp
from tests.oracles import error, flat
from tests.scaling import networks as net
from tests.scaling.two_processes import results

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]

PROBLEM = """
import os
from tests.scaling.two_processes import join_processes, operator

join_processes(int(os.environ["PORT"]), int(os.environ["RANK"]))

def problem():
    return operator("data alone")
"""


def run_both(tmp_path, arguments):
    """The standard output and error of each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    inherited = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    # A device holds a thread while it waits for its peers, and XLA starts only one for each core.
    inherited |= {"PJRT_NPROC": "8", "PYTHONFAULTHANDLER": "1"}
    processes = []
    for rank in range(2):
        environment = inherited | {"PORT": str(port), "RANK": str(rank), "PYTHONPATH": str(ROOT)}
        with (
            (tmp_path / f"{rank}.out").open("w") as out,
            (tmp_path / f"{rank}.err").open("w") as err,
        ):
            command = [sys.executable, "-m", *map(str, arguments(port, rank))]
            processes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=err))
    try:
        statuses = [process.wait(400) for process in processes]
    except subprocess.TimeoutExpired:
        for process in processes:
            process.send_signal(signal.SIGABRT)  # so that it prints where it hangs
        statuses = [process.wait(30) for process in processes]
    finally:
        for process in processes:
            process.kill()
    texts = [[(tmp_path / f"{i}.{kind}").read_text() for kind in ("out", "err")] for i in range(2)]
    assert statuses == [0, 0], "\n".join(err for _, err in texts)
    return texts


def test_two_processes_agree_with_one(tmp_path):
    first, second = run_both(
        tmp_path, lambda port, rank: ["tests.scaling.two_processes", port, rank, tmp_path]
    )
    H = hvp.Hessian.from_batches(net.batch_loss, net.PARAMS, [(net.X, net.Y)])
    expected = results(H, H)
    for name, field in (("eigsh", "values"), ("cg", "x"), ("trace", "parts"), ("density", "nodes")):
        found = hvp.load(tmp_path / "0" / f"{name}.npz")
        assert error(flat(getattr(found, field)), flat(getattr(expected[name], field))) < 1e-5
    vectors = hvp.load(tmp_path / "0" / "eigsh.npz").vectors
    assert error(np.abs(vectors), np.abs(expected["eigsh"].vectors)) < 1e-3
    assert "eigsh" in first[1]
    assert "eigsh" not in second[1]
    assert sorted(path.name for path in (tmp_path / "1").iterdir()) == ["alone.npz", "state"]


def test_two_processes_share_a_pytorch_module(tmp_path, torch):
    run_both(tmp_path, lambda port, rank: ["tests.scaling.modules_in_processes", port, rank])


@pytest.mark.slow
def test_the_command_prints_and_writes_once(tmp_path):
    (tmp_path / "mine.py").write_text(PROBLEM)
    shared = ["hvp", "spectrum", tmp_path / "mine.py", "--top=2", "--json", "--no-cache"]
    shared += ["--checkpoint", tmp_path / "state"]
    first, second = run_both(tmp_path, lambda _, rank: [*shared, "--out", tmp_path / str(rank)])
    report = json.loads(first[0])
    expected = hvp.eigsh(hvp.Hessian(net.loss, net.PARAMS, net.X, net.Y), 2).values
    assert (report["device"], second[0]) == ("4 x cpu", "")
    assert error(report["eigenvalues"], expected) < 1e-5
    assert hvp.load(tmp_path / "0" / "top.npz").vectors.shape == (net.N, 2)
    assert not (tmp_path / "1").exists()
