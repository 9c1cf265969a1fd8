"""What is assumed of a device, from stand-ins for the kernel's files and for JAX's devices."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import hvp
from hvp._compiler.config import Target
from hvp._runtime import devices

MiB, GiB = 2**20, 2**30


@dataclass(frozen=True)
class Card:
    bytes_limit: int | None = None
    device_memory_bytes_limit: int = 80 * GiB
    compute_capability: str = "9.0"
    device_kind: str = "A card"
    platform: str = "gpu"

    def memory_stats(self):
        return self.bytes_limit and {"bytes_limit": self.bytes_limit}


@pytest.fixture(autouse=True)
def described_anew(monkeypatch):
    for name in devices._POOL_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    hvp.clear_caches()
    yield
    hvp.clear_caches()


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"own": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)
    return lay_out


def described(card):
    return Target.of(SimpleNamespace(sharding=SimpleNamespace(addressable_devices=[card])))


def plan_on_cpu(**options):
    with jax.default_device(jax.devices("cpu")[0]):
        return hvp.Hessian(lambda w: w @ w, np.ones(2, np.float32), **options).plan


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 400 * MiB}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 400 * MiB}),
        ("0::/job/step", {"job/step/memory.max": 400 * MiB, "job/memory.max": 800 * MiB}),
        ("5:cpu:/x\n4:memory:/job:1\n0::/", {"memory/job:1/memory.limit_in_bytes": 400 * MiB}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 400 * MiB}),
    ],
    ids=["container", "limit on the job", "tighter step", "version 1", "version 1 container"],
)
def test_the_tightest_cgroup_bounds_the_cpu(membership, files, cgroups):
    cgroups(membership, files)
    plan = plan_on_cpu()
    assert (plan.memory_limit, plan.notes) == (300 * MiB, ())


def test_without_a_limit_it_is_the_machine(cgroups):
    cgroups("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096})
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert plan_on_cpu().memory_limit == machine * 3 // 4


def test_a_guess_is_noted_unless_the_user_gives_a_limit(cgroups, monkeypatch):
    monkeypatch.setattr(devices, "_physical_memory", tuple)
    assert "memory limit is a guess" in str(plan_on_cpu())
    assert "guess" not in str(plan_on_cpu(memory_limit="1GiB"))


@pytest.mark.parametrize(
    ("card", "fraction", "pool", "is_guess"),
    [
        (Card(60 * GiB), None, 60, False),
        (Card(80 * GiB), None, 60, False),
        (Card(76 * GiB), ".95", 76, False),
        (Card(20 * GiB), ".25", 20, False),
        (Card(None), None, 60, True),
        (Card(None, device_memory_bytes_limit=0), None, 16, True),
    ],
    ids=["fixed", "growing", "larger", "smaller", "no statistics", "nothing known"],
)
def test_the_pool_of_a_gpu(card, fraction, pool, is_guess, monkeypatch):
    if fraction:
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
    found = described(card)
    assert found.memory == pytest.approx(0.9 * pool * GiB)
    assert (found.memory_guess is not None) == is_guess


def test_a_card_that_cudnn_has_dropped_gets_a_plain_warning(recwarn):
    cards = [Card(compute_capability=name) for name in ("7.5", "8.0", "12.0", "gfx90a")]
    assert [described(card).has_tf32 for card in cards] == [False, True, True, False]
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="V100 has compute capability 7.0.*7.5") as caught:
        described(Card(compute_capability="7.0", device_kind="V100"))
    assert caught[0].filename == __file__
