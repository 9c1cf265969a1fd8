"""A run that is cut off goes on from its checkpoint, and no other run does."""

import contextlib
import itertools
import json
import multiprocessing
import random
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import hvp
from hvp._estimators import data_error
from hvp._results import checkpoints
from tests.checkpointing import CutOff, begin, steps_in
from tests.compiler.cases import quick_and_system
from tests.oracles import error, flat
from tests.scaling import networks as net
from tests.scaling.runs import (
    CHEAP_RUNS,
    MATRIX,
    RUNS,
    STORED_RUNS,
    B,
    N,
    over_rows,
    quadratic,
    run_to_file,
    sum_of_parts,
    tallied,
    with_a_frozen_layer,
)

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

SAVED = Path(__file__).parent / "checkpoints"
IDENTIFYING = 2  # the products with which a run recognizes its operator
QUICK = ("eigsh", "trace")
each_run = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.system) for name in RUNS]
)


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@each_run
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, saves):
    folder = tmp_path / "a folder" / "é"
    unbroken = RUNS[name](MATRIX)
    every = int(unbroken.products) * 2 // 5

    def run():
        with jax.transfer_guard("disallow"):
            return RUNS[name](MATRIX, checkpoint=folder, checkpoint_every=every)

    begin(run, saves)
    assert_same(run(), unbroken)
    assert 0 < min(np.diff([0, *saves])) <= max(np.diff([0, *saves])) <= every
    assert steps_in(folder) == [unbroken.products]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with net.on_cpu():
        return folder, RUNS["cg"](MATRIX, checkpoint=folder)


def test_a_finished_run_is_not_repeated(finished, tmp_path):
    again = RUNS["cg"](tallied(tmp_path / "tally"), checkpoint=finished[0])
    assert_same(again, finished[1])
    assert (tmp_path / "tally").stat().st_size == IDENTIFYING + 1  # for the residual


def test_a_finished_funm_is_judged_again_without_another_product(tmp_path):
    first, again = (hvp.funm(MATRIX, jax.numpy.log, B, checkpoint=tmp_path) for _ in range(2))
    assert again.products == first.products
    assert error(again.x, first.x) < 1e-6


def test_a_finished_solve_does_not_vouch_for_a_slightly_different_system(tmp_path):
    options = {"damping": -0.55, "tol": 1e-5, "checkpoint": tmp_path}
    hvp.cg(hvp.as_operator(MATRIX, eps=1e-6), B, **options)
    nearby = MATRIX + np.float32(3e-5) * np.eye(N, dtype=np.float32)
    with pytest.raises(ValueError, match="the operator differs"):
        hvp.cg(nearby, B, **options)
    (file,) = tmp_path.glob("*/run/metadata")
    header = json.loads(file.read_text())
    # Earlier releases stored only these, by which so small a change goes unnoticed.
    header["identity"] = {x: header["identity"][x] for x in ("options", "sketches", "apart")}
    file.write_text(json.dumps(header))
    x = hvp.cg(nearby, B, **options).x
    assert error((nearby.astype(float) - 0.55 * np.eye(N)) @ np.asarray(x), B) < 1.1e-5


@pytest.mark.parametrize("name", ["eigsh", "cg", "trace"])
def test_a_run_that_reached_its_budget_goes_on_with_a_larger_one(name, tmp_path, saves):
    small, large, options = (300, 900, {"atol": 0.9}) if name == "trace" else (25, 999, {})
    options |= {"checkpoint": tmp_path, "checkpoint_every": small // 2}
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        RUNS[name](MATRIX, max_products=small, **options)
    earlier = len(saves)
    result = RUNS[name](MATRIX, max_products=large, **options)
    assert result.ok
    assert saves[earlier] > saves[earlier - 1] >= small * 0.9
    assert error(essence(result), essence(RUNS[name](MATRIX))) < (0.03 if name == "trace" else 1e-4)


@pytest.mark.parametrize("name", ["cg", pytest.param("density", marks=pytest.mark.system)])
def test_a_passing_nan_does_not_replace_the_last_good_state(name, tmp_path):
    calls = itertools.count()
    A = hvp.as_operator(
        lambda v: MATRIX @ v * (np.nan if next(calls) == 25 else 1), N, traceable=False
    )
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        RUNS[name](A, checkpoint=tmp_path, checkpoint_every=18)
    assert steps_in(tmp_path) == [18]
    assert_same(RUNS[name](A, checkpoint=tmp_path), RUNS[name](A))


def bumped(amount):
    changed = MATRIX.copy()
    changed[0, 0] += amount
    return changed


@pytest.mark.parametrize(
    ("run", "difference"),
    [
        (lambda **c: RUNS["cg"](bumped(0.03), **c), "the operator differs"),
        (lambda **c: RUNS["cg"](MATRIX * 1.001, **c), "the operator differs"),
        (lambda **c: RUNS["cg"](MATRIX * np.nan, **c), "the operator differs"),
        (lambda **c: RUNS["cg"](hvp.as_operator(MATRIX, eps=1e-5), **c), "the operator's eps was"),
        (lambda **c: RUNS["cg"](hvp.as_operator(MATRIX).shift(1e-7), **c), "the list of.*shifts"),
        (lambda **c: RUNS["cg"](MATRIX, max_products=99, **c), "max_products was 1200"),
        (lambda **c: RUNS["cg"](MATRIX, b=B[::-1], **c), "b differs"),
        (lambda **c: RUNS["cg"](MATRIX, x0=B, **c), "the first guess differs"),
        (
            lambda **c: RUNS["cg"](MATRIX, preconditioner=np.eye(N), **c),
            "the preconditioner differs",
        ),
        (lambda **c: RUNS["cg"](MATRIX, tol=1e-3, **c), "tol was 1e-05 and is now 0.001"),
        (lambda **c: RUNS["cg"](MATRIX, radius=2, **c), "radius was None and is now 2"),
        (lambda **c: RUNS["minres"](MATRIX, **c), "the method was 'cg' and is now 'minres'"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(run, difference, finished):
    folder = finished[0]
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=f"another run: {difference}"):
        run(checkpoint=folder)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"key": jax.random.PRNGKey(1)}, "key differs"),
        ({"k": 2}, "the number of eigenvalues was 3 and is now 2"),
        ({"which": "magnitude"}, "which was 'largest'"),
        ({"basis_size": 9}, "the basis size was 8 and is now 9"),
    ],
)
def test_other_options_are_refused(change, difference, tmp_path):
    shutil.unpack_archive(SAVED / "eigsh.zip", tmp_path)
    with pytest.raises(ValueError, match=difference):
        RUNS["eigsh"](MATRIX, checkpoint=tmp_path, **change)


@each_run
def test_checkpoints_of_format_1_resume(name, tmp_path):
    shutil.unpack_archive(SAVED / f"{name}.zip", tmp_path / "state")
    (saved_at,) = steps_in(tmp_path / "state")
    resumed = RUNS[name](tallied(tmp_path / "tally"), checkpoint=tmp_path / "state")
    assert (tmp_path / "tally").stat().st_size == IDENTIFYING + resumed.products - saved_at
    assert error(essence(resumed), essence(RUNS[name](MATRIX))) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "cg-finished",
        *(
            pytest.param(name, marks=pytest.mark.system)
            for name in ("eigsh-finished", "eigsh-unfinished", "minres-unfinished")
        ),
        *(pytest.param(f"{x}-unfinished", marks=pytest.mark.system) for x in ("trace", "shifted")),
    ],
)
def test_format_1_goes_on_to_true_float32(name, tmp_path):
    """These were stored with precision="fast", and the looser defaults that it then had."""
    shutil.unpack_archive(SAVED / f"cheap-{name}.zip", tmp_path)
    (saved_at,), method = steps_in(tmp_path), name.partition("-")[0]
    result = CHEAP_RUNS[method](checkpoint=tmp_path)
    assert result.ok
    assert result.products > saved_at
    dense = MATRIX.astype(float)
    if method == "eigsh":
        vectors, values = np.asarray(result.vectors), np.linalg.eigvalsh(dense)[:2]
        assert (
            np.linalg.norm(dense @ vectors - vectors * values[None], axis=0) < 3e-3 * values
        ).all()
    elif method in ("cg", "minres"):
        assert error((dense - 0.55 * np.eye(N)) @ np.asarray(result.x), B) <= 1e-4
    else:
        expected = np.trace(dense) + 0.5 * N * (method == "shifted")
        assert abs(result.value - expected) < 4 * result.stderr
    assert_same(CHEAP_RUNS[method](checkpoint=tmp_path), result)  # now from format 2


@pytest.mark.parametrize("name", quick_and_system(["minres"], sorted({*STORED_RUNS} - {"minres"})))
def test_unfinished_checkpoints_of_format_2_resume(name, tmp_path, saves):
    """These have only sketches, and no checksums."""
    shutil.unpack_archive(SAVED / f"format-2-{name}.zip", tmp_path)
    (saved_at,) = steps_in(tmp_path)
    resumed = STORED_RUNS[name](checkpoint=tmp_path)
    assert resumed.ok
    if name == "trace":  # It had come to the probes of its sequel.
        assert steps_in(tmp_path) == [saved_at]
        assert abs(resumed.value - np.trace(over_rows().to_dense())) < 3 * resumed.stderr
    else:
        assert min(saves) > saved_at or name == "influence"  # whose solves count from zero
        assert error(essence(resumed), essence(STORED_RUNS[name]())) < 1e-4


def test_a_run_resumes_whose_16_bit_model_is_now_widened_further(tmp_path, saves):
    shutil.unpack_archive(SAVED / "format-2-rounded.zip", tmp_path)
    (saved_at,), A, run = steps_in(tmp_path), with_a_frozen_layer(), RUNS["lanczos"]
    with pytest.raises(ValueError, match="the operator differs"):
        run(with_a_frozen_layer(scale=1.3), checkpoint=tmp_path)
    with pytest.warns(RuntimeWarning, match="keep that error"):
        resumed = run(A, checkpoint=tmp_path)
    assert min(saves) > saved_at
    assert 1e-5 < error(resumed.alpha[:saved_at], run(A).alpha[:saved_at]) < 2e-2
    assert_same(run(A, checkpoint=tmp_path), resumed)


def test_stored_checksums_still_tell_their_problem_from_another(tmp_path):
    shutil.unpack_archive(SAVED / "checksums-eigsh.zip", tmp_path)
    with pytest.raises(ValueError, match=r"the operator differs \(the function"):
        hvp.eigsh(sum_of_parts(decay=0.750001), 2, checkpoint=tmp_path)
    expected = np.linalg.eigvalsh(np.asarray(sum_of_parts().to_dense(), float))[:-3:-1]
    assert error(STORED_RUNS["eigsh"](checkpoint=tmp_path).values, expected) < 1e-4


@pytest.mark.parametrize("name", ["cg", pytest.param("eigsh", marks=pytest.mark.system)])
def test_a_run_goes_on_to_a_tighter_tol(name, tmp_path):
    loose = RUNS[name](MATRIX, tol=1e-2, checkpoint=tmp_path)
    tight = RUNS[name](MATRIX, tol=1e-5, checkpoint=tmp_path)
    assert tight.ok
    assert tight.products > loose.products
    assert error(essence(tight), essence(RUNS[name](MATRIX, tol=1e-5))) < 1e-4


@pytest.mark.system
@pytest.mark.parametrize("name", ["eigsh", "cg"])
def test_a_run_with_cheap_products_resumes_at_every_stage(name, tmp_path, saves):
    unbroken = CHEAP_RUNS[name](tol=2e-5)
    for _ in range(100):
        saves.append(None)
        with contextlib.suppress(CutOff):
            resumed = CHEAP_RUNS[name](tol=2e-5, checkpoint=tmp_path, checkpoint_every=7)
            break
    assert_same(resumed, unbroken)


def test_a_folder_may_have_any_name(tmp_path):
    folder = tmp_path / "mlp[64,64]" / "lr=*?"
    assert_same(RUNS["cg"](MATRIX, checkpoint=folder), RUNS["cg"](MATRIX, checkpoint=folder))


def test_a_second_run_on_a_folder_is_refused(tmp_path, monkeypatch):
    def save(self, products, state):
        with pytest.raises(ValueError, match="Another run is using"):
            RUNS["cg"](MATRIX, checkpoint=tmp_path)
        raise CutOff

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoint, "save", save)
        with pytest.raises(CutOff):
            RUNS["cg"](MATRIX, checkpoint=tmp_path)
    assert RUNS["cg"](MATRIX, checkpoint=tmp_path).ok


def test_a_finished_run_is_read_without_compiling_its_loop(tmp_path, compilations):
    H = hvp.Hessian(
        quadratic, np.zeros(N, np.float32), MATRIX, memory_limit=2 * MATRIX.nbytes + 25_000
    )
    assert H.plan.spare_bytes < 64 * 4 * N  # so that it would compile ahead
    first = hvp.lanczos(H, 3, checkpoint=tmp_path)
    hvp.clear_caches()
    compilations.clear()
    assert_same(hvp.lanczos(H, 3, checkpoint=tmp_path), first)
    assert not any("_loop" in name for name in compilations)


def essence(result):
    if hasattr(result, "nodes"):  # which rounding moves much more than it does their moments
        return np.sum(result.weights * result.nodes**3, axis=1)
    names = "values", "x", "alpha", "value", "scores"
    return next(getattr(result, name) for name in names if hasattr(result, name))


def test_what_cannot_be_a_checkpoint_is_refused_at_once(tmp_path):
    A = tallied(tmp_path / "tally")
    (tmp_path / "training" / "1000").mkdir(parents=True)
    (tmp_path / "file").touch()
    for options, kind, message in (
        ({"checkpoint": tmp_path / "training"}, ValueError, "holds '1000', which is no part"),
        ({"checkpoint": tmp_path / "file"}, NotADirectoryError, "is a file"),
        ({"checkpoint": tmp_path / "file" / "below"}, OSError, "Cannot write"),
        ({"checkpoint": True}, TypeError, "path of a folder"),
        ({"checkpoint_every": 5}, ValueError, "needs checkpoint"),
        ({"checkpoint": tmp_path / "new", "checkpoint_every": 0}, ValueError, "at least 1"),
    ):
        with pytest.raises(kind, match=message):
            hvp.cg(A, B, **options)
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda b: hvp.cg(MATRIX, b, checkpoint=tmp_path / "new").x)(B)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["1000", "file", "training"]


def test_a_newer_or_damaged_checkpoint_says_so(finished, tmp_path):
    newer, damaged = (shutil.copytree(finished[0], tmp_path / name) for name in "ab")
    (header,) = newer.glob("*/run/metadata")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="version 3, from a newer release"):
        RUNS["cg"](MATRIX, checkpoint=newer)
    for path in damaged.glob("*/state/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match=r"(?s)Cannot read the checkpoint.*may be damaged"):
        RUNS["cg"](MATRIX, checkpoint=damaged)


def test_by_default_the_clock_decides(tmp_path, monkeypatch, saves):
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(checkpoints, "_MOST_TIME_IN_WRITES", 1e-9)
    result = RUNS["cg"](MATRIX, checkpoint=tmp_path)
    assert len(saves) == 2  # the second is late, because the first was slow
    assert saves[0] < saves[1] == result.products


@pytest.mark.system
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_a_sharded_run_resumes_on_another_mesh(placement, tmp_path, saves):
    params, x, y = net.place(placement)
    H = hvp.Hessian(net.loss, params, x, y)
    begin(lambda: hvp.eigsh(H, 2, checkpoint=tmp_path, checkpoint_every=20), saves)
    params, x, y = net.place("explicit, all in the model" if placement == "explicit" else placement)
    resumed = hvp.eigsh(hvp.Hessian(net.loss, params, x, y), 2, checkpoint=tmp_path)
    assert error(resumed.values, hvp.eigsh(H, 2).values) < 1e-5
    net.assert_sharded_like(resumed.vector(0), params)
    gathered = hvp.eigsh(hvp.Hessian(net.loss, *net.place(None)), 2, checkpoint=tmp_path)
    np.testing.assert_array_equal(gathered.vectors, resumed.vectors)


@pytest.mark.system
@pytest.mark.parametrize("wrap", [list, net.Loader])
def test_the_error_from_the_data_resumes_too(wrap, tmp_path, saves):
    batches = wrap([(net.X[i : i + 8], net.Y[i : i + 8]) for i in (0, 8, 16)])
    H = hvp.Hessian.from_batches(net.batch_loss, net.PARAMS, batches, memory_limit="900kB")
    unbroken = hvp.trace(H, rtol=0.1)
    for _ in range(30):
        saves.append(None)
        try:
            resumed = hvp.trace(H, rtol=0.1, checkpoint=tmp_path, checkpoint_every=16)
            break
        except CutOff:
            pass
    saves.remove(None)
    assert error(flat(resumed), flat(unbroken)) < 1e-6
    assert np.count_nonzero(np.diff(saves) < 0) == 1  # the second phase counts from zero
    assert saves[-2] < saves[-1] < unbroken.products
    halves = wrap([(net.X[i : i + 12], net.Y[i : i + 12]) for i in (0, 12)])
    H = hvp.Hessian.from_batches(net.batch_loss, net.PARAMS, halves, memory_limit="900kB")
    with pytest.raises(ValueError, match="another run"):
        hvp.trace(H, rtol=0.1, checkpoint=tmp_path)


@pytest.mark.system
def test_the_error_from_the_data_resumes_with_more_memory(tmp_path, saves):
    batches = [(net.X[i : i + 8], net.Y[i : i + 8]) for i in (0, 8, 16)]
    tight, roomy = (
        hvp.Hessian.from_batches(net.batch_loss, net.PARAMS, batches, memory_limit=limit)
        for limit in ("900kB", None)
    )
    when_tight, when_roomy = (data_error.probes_for(H, 1000, None, {}) for H in (tight, roomy))
    assert when_tight != when_roomy
    unbroken = hvp.trace(tight, rtol=0.1)

    def run(H, folder):
        return hvp.trace(H, rtol=0.1, checkpoint=folder, checkpoint_every=16)

    begin(lambda: run(tight, tmp_path / "late"), saves)
    early = shutil.copytree(tmp_path / "late", tmp_path / "early")
    while not steps_in(tmp_path / "late" / "sequel"):
        begin(lambda: run(tight, tmp_path / "late"), saves)
    assert error(run(roomy, early).value, unbroken.value) < 1e-5
    assert error(flat(run(roomy, tmp_path / "late")), flat(unbroken)) < 1e-5


@pytest.mark.system
@pytest.mark.parametrize("shift", [0, 1])
def test_a_resumed_trace_over_batches_stays_within_max_products(shift, tmp_path, saves):
    batches = [(net.X[i : i + 8], net.Y[i : i + 8]) for i in (0, 8, 16)]
    H = hvp.Hessian.from_batches(net.batch_loss, net.PARAMS, batches)
    A = H.shift(shift) if shift else H

    def run(most, folder):
        return hvp.trace(A, rtol=1e-6, max_products=most, checkpoint=folder, checkpoint_every=16)

    begin(lambda: run(160, tmp_path / "begun"), saves)
    for most in (150, 160, 170):
        with pytest.warns(hvp.ConvergenceWarning, match="reached max_products"):
            resumed = run(most, shutil.copytree(tmp_path / "begun", tmp_path / str(most)))
        assert 128 < resumed.products <= most
        assert resumed.data_stderr > 0
    for most, folder in ((127, "begun"), (150, "160")):
        with pytest.raises(ValueError, match="max_products was"):
            run(most, tmp_path / folder)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while process.is_alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.system
@pytest.mark.parametrize("name", ["eigsh", "cg", "density", "trace"])
def test_a_run_survives_being_killed(name, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["orbax.checkpoint", "tests.scaling.runs"])
    tally, state, chance = tmp_path / "tally", tmp_path / "state", random.Random(name)
    unbroken = RUNS[name](tallied(tmp_path / "unbroken"))
    every, kills, kills_while_writing = 9 if name == "trace" else 3, 0, 0

    def is_writing():
        return any(state.glob("*tmp*/*"))

    while True:
        tally.write_bytes(b"")
        resumed_at = max(steps_in(state), default=0)
        process = context.Process(target=run_to_file, args=(name, tmp_path, every))
        process.start()
        wait_for(lambda: tally.stat().st_size > IDENTIFYING, process)
        if kills == 8:
            process.join()
        elif kills % 2:
            time.sleep(chance.uniform(0, 0.5))
        else:
            wait_for(is_writing, process)
            time.sleep(chance.uniform(0, 0.1) * bool(kills))
        process.kill()
        process.join()
        if process.exitcode != -9:
            break
        kills, kills_while_writing = kills + 1, kills_while_writing + is_writing()
        reached = resumed_at + tally.stat().st_size - IDENTIFYING
        assert 0 <= reached - max(steps_in(state), default=0) <= every
    assert process.exitcode == 0
    assert kills_while_writing > 0
    unbroken.save(tmp_path / "unbroken.npz")
    assert_same(hvp.load(tmp_path / "result.npz"), hvp.load(tmp_path / "unbroken.npz"))


BY_MEMORY = {
    "eigsh": lambda H, **options: hvp.eigsh(H, 3, **options),
    "density": lambda H, **options: hvp.density(H, steps=10, **options),
    "trace": RUNS["trace"],
    "diagonal": RUNS["diagonal"],
    "logdet": lambda H, **options: hvp.logdet(H, rtol=0.05, **options),
    "funm": lambda H, **options: hvp.funm(H, jax.numpy.log, B, **options),
}


def with_spare(vectors):
    def build(limit):
        start = np.zeros(N, np.float32)
        return hvp.Hessian(quadratic, start, MATRIX, precision="highest", memory_limit=limit)

    return build(build(None).plan.peak_bytes + vectors * 4 * N)


@pytest.mark.parametrize("spares", [(30, 3000), pytest.param((3000, 30), marks=pytest.mark.system)])
@pytest.mark.parametrize(
    "name", quick_and_system(["density"], sorted(BY_MEMORY.keys() - {"density"}))
)
def test_a_run_keeps_its_sizes_when_more_or_less_memory_is_free(name, spares, tmp_path, saves):
    """As happens on another device, or when a release estimates a product's memory better."""
    first, second = (with_spare(spare + 20 * (name == "funm")) for spare in spares)
    unbroken = BY_MEMORY[name](first)
    every = int(unbroken.products) * 2 // 5
    begin(lambda: BY_MEMORY[name](first, checkpoint=tmp_path, checkpoint_every=every), saves)
    resumed = BY_MEMORY[name](second, checkpoint=tmp_path)
    assert saves[0] < resumed.products
    assert resumed.products == unbroken.products or name == "funm"  # which is judged on resuming
    assert error(essence(resumed), essence(unbroken)) < 1e-4


def test_other_probes_are_not_taken_for_other_blocks(tmp_path):
    hvp.density(MATRIX, steps=3, probes=4, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another run"):
        hvp.density(MATRIX, steps=3, probes=5, checkpoint=tmp_path)


def test_only_a_save_clears_unfinished_saves_away(tmp_path):
    """A read would do it in a thread that can outlive it, and take the next save's files."""
    checkpoint = checkpoints.Checkpoint(tmp_path, None, False)
    checkpoint.identity = {"name": "a run"}
    checkpoint.save(1, {"x": np.ones(2)})
    (left := tmp_path / "products_2.orbax-checkpoint-tmp").mkdir()
    earlier = set(threading.enumerate())
    assert checkpoint.read_identity() == checkpoint.identity
    for thread in set(threading.enumerate()) - earlier:
        thread.join(1)
    assert left.exists()
    checkpoint.save(3, {"x": np.ones(2)})
    assert not left.exists()
