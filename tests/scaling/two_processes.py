"""What each of two processes runs, with two devices each: `python -m ... PORT RANK FOLDER`."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hvp
from hvp._results.checkpoints import Checkpoint
from tests.scaling import networks as net
from tests.scaling.networks import PARAMS, V, X, Y

# The first two batches of each are joined. Then come unequal ones, and one that only the first has.
EXAMPLES = [[(0, 4), (4, 8), (8, 10), (10, 13)], [(13, 17), (17, 21), (21, 24)]]


def join_processes(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)


def own_batches():
    return [(X[a:b], Y[a:b]) for a, b in EXAMPLES[jax.process_index()]]


def operator(placement, wrap=list):
    params, x, _ = net.place(placement)
    return hvp.Hessian.from_batches(
        net.batch_loss, params, wrap(own_batches()), sharding=x.sharding
    )


def results(resident, streamed, **options):
    return {
        "eigsh": hvp.eigsh(resident, 2, **options),
        "cg": hvp.cg(streamed, V, damping=2.0),
        "trace": hvp.trace(streamed, rtol=0.1, by="leaf"),
        "density": hvp.density(resident, steps=5, probes=2),
    }


def cut_off_after_a_save(H, **options):
    save = Checkpoint.save

    def then_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "save", then_stop), pytest.raises(KeyboardInterrupt):
        hvp.eigsh(H, 2, **options)


def refuse_what_differs(H, own_folder):
    (params, x, y), (own_x, own_y) = net.place("auto"), own_batches()[0]
    whole = NamedSharding(x.sharding.mesh, P())
    with pytest.raises(ValueError, match=r"Batch 0 differs.*pass sharding="):
        hvp.Hessian.from_batches(net.batch_loss, params, own_batches())
    with pytest.raises(ValueError, match=r"Batch 0 differs.*hold the same shards"):
        hvp.Hessian.from_batches(net.batch_loss, params, own_batches(), sharding=whole)
    with pytest.raises(ValueError, match="not on the mesh, differs between the processes"):
        hvp.Hessian(net.loss, params, own_x, own_y)
    with pytest.raises(ValueError, match="not on the mesh, differs between the processes"):
        hvp.hvp(lambda params: net.loss(params, own_x, own_y), params, V)
    with pytest.raises(ValueError, match="v differs between the processes"):
        H @ np.full(net.N, jax.process_index())
    with pytest.raises(ValueError, match="one folder that all processes see"):
        hvp.eigsh(H, 2, checkpoint=own_folder)
    with pytest.raises(ValueError, match="train differs between the processes"):
        hvp.influence(H, net.losses, params, (own_x, own_y), (X, Y), damping=1.0)
    with pytest.raises(ValueError, match="key differs between the processes"):
        hvp.trace(H, key=jax.random.key(jax.process_index()))
    with pytest.raises(ValueError, match="damping differs between the processes"):
        hvp.cg(H, V, damping=jax.process_index())
    with pytest.raises(ValueError, match="the operator differs between the processes"):
        H.shift(jax.process_index()) @ V

    def by_task(params, batch):
        return len(batch[0]) * net.loss(params, *batch[1:])

    tasks = [("a" * (1 + jax.process_index()), X, Y)]
    mixed = hvp.Hessian.from_batches(by_task, params, tasks, sharding=x.sharding)
    np.testing.assert_allclose(mixed.value, 1.5 * float(H.value), rtol=1e-6)
    same = hvp.Hessian.from_batches(net.batch_loss, params, [(X, Y)], reduction="sum")
    np.testing.assert_allclose(same.value, H.value, rtol=1e-6)
    assert hvp.check(net.loss, params, x, y).ok


def main(port, rank, folder):
    join_processes(port, rank)
    own = folder / str(rank)
    own.mkdir()
    resident, streamed = operator("auto"), operator("explicit", net.Loader)
    options = {"checkpoint": folder / "state", "checkpoint_every": 20}
    cut_off_after_a_save(resident, **options)
    for name, result in results(resident, streamed, progress=True, **options).items():
        result.save(own / f"{name}.npz")
        assert "products=" in repr(result)
    refuse_what_differs(resident, own / "state")
    # A process may also work alone. The two then do different things, and each writes.
    alone = hvp.Hessian(net.loss, PARAMS, *own_batches()[0])
    for _ in range(1 + rank):
        hvp.cg(alone, V, damping=9.0).save(own / "alone.npz")
    with pytest.raises(ValueError, match="one process's own"):
        hvp.cg(alone, V, checkpoint=own / "state")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
