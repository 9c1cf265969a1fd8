"""The commands, in this process where that is enough and as a real process where it is not."""

import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.image
import numpy as np
import pytest

import hvp
from hvp._cli import command, compilation_cache, figure, spectrum
from hvp._cli.problem_file import ProblemFile
from hvp._runtime import devices

ROOT = Path(__file__).parents[2]

# The Hessian is diagonal, with -3, ..., 36 for "a" and 50, 60 for "b".
QUADRATIC = """
import jax.numpy as jnp
import numpy as np

def loss(params, a, b):
    return (jnp.sum(a * params["a"] ** 2) + jnp.sum(b * params["b"] ** 2)) / 2

def quadratic(scale=1.0):
    params = {"a": jnp.ones(40), "b": jnp.ones(2)}
    return loss, params, scale * np.arange(-3.0, 37.0), scale * np.array([50.0, 60.0])

def problem():
    return quadratic()
"""
TOP = [60, 50, 36, 35, 34, 33, 32, 31, 30, 29]
TRACE = sum(range(-3, 37)) + 110
EXACT = "--precision=highest"  # The default is TF32 on a GPU.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Undoes what importing a problem file does, and keeps every write in a temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(name, *sources):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(map(textwrap.dedent, sources)), encoding="utf-8")
    return name


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def earlier():
    """The files of an earlier run, in the folder `out`."""
    for name in spectrum.FILES:
        write(f"out/{name}", "earlier")
    return contents("out")


@pytest.fixture
def run(capsys):
    def run(*argv, name="spectrum"):
        stdout = io.StringIO()
        status = command.run(command.parse([name, *argv]), stdout)
        return SimpleNamespace(status=status, out=stdout.getvalue(), err=capsys.readouterr().err)

    return run


def start(*argv):
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-m", "hvp", "spectrum", *argv],
        env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def assert_refused(result, *phrases):
    assert result.status == 2
    assert result.err.count("hvp: error: ") == 1
    assert "Traceback" not in result.err
    for phrase in phrases:
        assert phrase in result.err


def test_report_and_files(run, earlier):
    write("out/notes.txt", "mine")
    result = run(write("mine.py", QUADRATIC), EXACT, "--out", "out")
    assert (result.status, result.err) == (0, "")
    lines = result.out.splitlines()
    assert lines[0].startswith(f"device: {jax.default_backend()}")
    assert lines[1] == "parameters: 42"
    printed = [float(line.split()[1]) for line in lines if "residual" in line]
    np.testing.assert_allclose(printed, [*TOP, -3], rtol=1e-4)

    assert set(contents("out")) == {*spectrum.FILES, "notes.txt"}
    np.testing.assert_allclose(hvp.load("out/top.npz").values, TOP, rtol=1e-4)
    np.testing.assert_allclose(hvp.load("out/lowest.npz").values, [-3], rtol=1e-4)
    np.testing.assert_allclose(np.max(hvp.load("out/density.npz").nodes), 60, rtol=1e-4)
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["trace"]["value"] == float(hvp.load("out/trace.npz").value)
    assert abs(summary["trace"]["value"] - TRACE) < 4 * summary["trace"]["stderr"] + 1e-5 * TRACE
    assert summary["stages"]["top"]["products"] == int(hvp.load("out/top.npz").products)
    assert matplotlib.image.imread("out/spectrum.png").std() > 0


def test_stages_side_by_side_share_the_product_and_agree_with_one_alone(run, compilations):
    hvp.clear_caches()
    together = json.loads(run(write("mine.py", QUADRATIC), EXACT, "--json").out)
    assert not any("loop" in program for program in compilations)
    alone = json.loads(run("mine.py", EXACT, "--json", "--stages", "trace").out)
    assert any("loop" in program for program in compilations)
    assert together["trace"]["value"] == pytest.approx(alone["trace"]["value"], rel=1e-5)


@pytest.mark.system
def test_stages_side_by_side_certify_cheap_products(run):
    dense = QUADRATIC.replace(
        'jnp.sum(b * params["b"] ** 2)', 'params["b"] @ jnp.diag(b) @ params["b"]'
    )
    found = json.loads(run(write("mine.py", dense), "--precision=fast", "--tol=1e-5", "--json").out)
    np.testing.assert_allclose(found["eigenvalues"], TOP, rtol=1e-5)


def test_checkpoints_resume_each_stage_and_refuse_another_problem(run):
    write("mine.py", QUADRATIC, "def doubled():\n    return quadratic(2.0)")
    options = EXACT, "--json", "--checkpoint", "state", "--checkpoint-every", "1000"
    first = json.loads(run("mine.py", *options).out)
    saved = {path: path.stat().st_mtime_ns for path in Path("state").glob("*/products_*")}
    assert sorted(path.parent.name for path in saved) == ["lowest", "top", "trace"]
    assert json.loads(run("mine.py", *options).out)["eigenvalues"] == first["eigenvalues"]
    assert_refused(run("mine.py:doubled", *options), "another run: the operator differs")
    assert saved == {path: path.stat().st_mtime_ns for path in Path("state").glob("*/products_*")}
    assert_refused(run("mine.py", "--checkpoint", "mine.py"), "cannot write to --checkpoint")
    assert_refused(run("mine.py", "--checkpoint-every", "5"), "needs --checkpoint")


@pytest.mark.system
def test_wrt_and_a_default_top_that_exceeds_the_size(run):
    result = run(write("mine.py", QUADRATIC), "--wrt", "b", EXACT, "--json")
    report = json.loads(result.out)
    assert (result.status, report["parameters"], report["converged"]) == (0, 2, True)
    np.testing.assert_allclose(report["eigenvalues"], [60, 50], rtol=1e-5)
    assert {path.name for path in Path().iterdir()} <= {"mine.py", "__pycache__"}


def test_a_named_function_that_returns_an_operator(run):
    built = "def built(): return hvp.Hessian(*quadratic(2.0), precision='highest')"
    write("mine.py", QUADRATIC, "import hvp", built)
    result = run("mine.py:built", "--json")
    assert result.status == 0
    np.testing.assert_allclose(json.loads(result.out)["eigenvalues"], 2 * np.array(TOP), rtol=1e-4)
    assert_refused(run("mine.py:built", "--memory-limit", "1GiB"), "--memory-limit cannot change")


def test_running_out_of_products_is_status_1(run):
    result = run(write("mine.py", QUADRATIC), EXACT, "--max-products", "14", "--tol", "1e-5")
    assert result.status == 1
    assert "NOT CONVERGED" in result.out
    assert "hvp: warning: " in result.err


def test_nan_is_null_in_json_and_still_gets_its_files(run):
    write("mine.py", QUADRATIC, "def problem(): return quadratic(np.nan)")
    result = run("mine.py", EXACT, "--json", "--out", "out")
    report = json.loads(result.out, parse_constant=pytest.fail)
    assert (result.status, report["converged"]) == (1, False)
    assert report["eigenvalues"] == [None] * 10
    assert set(contents("out")) == set(spectrum.FILES)


@pytest.mark.parametrize(
    ("source", "argv", "phrases"),
    [
        ("", ["gone.py"], ["gone.py does not exist"]),
        ("", ["out"], ["out is a folder"]),
        ("", ["out/summary.json"], ["is not a .py file"]),
        ("", ["mine.py:other"], ["no function other()", "loss, quadratic, problem"]),
        ("def broken(:", ["mine.py"], ["importing mine.py: SyntaxError", "def broken(:"]),
        ("import not_installed", ["mine.py"], ["not_installed", "mine.py:15:"]),
        ("raise SystemExit(0)", ["mine.py"], ["importing mine.py: SystemExit"]),
        ("def problem(): np.load('x.npy')", ["mine.py"], ["FileNotFoundError", "mine.py:15:"]),
        ("def problem(size): ...", ["mine.py"], ["calling mine.py:problem", "'size'"]),
        ("def problem(): ...", ["mine.py"], ["must return (loss, params", "returned NoneType"]),
        ("def problem(): return {}, loss", ["mine.py"], ["returned (dict, function)"]),
        ("def loss(p, a, b): return p['c']", ["mine.py"], ["KeyError: 'c'", "mine.py:15:"]),
        ("def loss(p, a, b): return p['a']", ["mine.py"], ["scalar"]),
        ("", ["mine.py", "--top", "43"], ["--top 43 is more than the 42"]),
        ("", ["mine.py", "--wrt", "nothing"], ["nothing"]),
        ("", ["mine.py", "--memory-limit", "plenty"], ["plenty"]),
    ],
)
def test_bad_input_gets_one_message_and_spares_earlier_results(source, argv, phrases, run, earlier):
    write("mine.py", QUADRATIC, source)
    result = run(*argv, "--out", "out", "--json")
    assert_refused(result, *phrases)
    assert result.out == ""
    assert contents("out") == earlier


@pytest.mark.parametrize(
    "argv",
    [["--top", "0"], ["--top", "many"], ["--tol", "nan"], ["--precision", "low"], ["--out", ""]],
)
def test_bad_options_are_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.parse(["spectrum", "mine.py", *argv])
    assert f"argument {argv[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["mine.py", "mine.py/below", "taken", "read-only"])
def test_an_unwritable_out_is_found_before_the_file_runs(out, run, monkeypatch):
    def deny(**options):
        raise PermissionError(13, "Permission denied")

    Path("taken/spectrum.png").mkdir(parents=True)
    if out == "read-only":
        monkeypatch.setattr(tempfile, "TemporaryFile", deny)  # File modes do not bind root.
    result = run(write("mine.py", "open('ran', 'w').close()"), "--out", out)
    assert_refused(result, f"cannot write to --out {Path(out).absolute()}")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(28, "No space left on device"), 2, "No space left on device"),
        (KeyboardInterrupt(), 130, "hvp: interrupted"),
        (ZeroDivisionError(), 3, "Traceback"),
    ],
)
def test_a_failure_while_writing_spares_earlier_results(
    error, status, message, run, earlier, monkeypatch
):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(figure, "draw", fail)
    result = run(write("mine.py", QUADRATIC), EXACT, "--out", "out")
    assert result.status == status
    assert message in result.err
    assert contents("out") == earlier


def test_a_file_in_a_package_can_import_in_every_way():
    write("study/__init__.py")
    write("study/sizes.py", "WIDTH = 3")
    imports = "import sizes, study.sizes\nfrom .sizes import WIDTH"
    write("study/net.py", imports, "def problem(): return WIDTH, sizes.WIDTH, study.sizes.WIDTH")
    assert ProblemFile.find("study/net.py").load()() == (3, 3, 3)


def test_a_neighbour_comes_before_all_but_the_standard_library(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    sys.path.insert(0, str(Path.cwd()))  # as under `python -m hvp`
    write("settings.py", "WHOSE = 'parent'")
    for name in ("__init__", "settings", "study", "colorsys"):
        write(f"study/{name}.py", f"WHOSE = 'neighbour {name}'")
    imports = "import colorsys, settings\nfrom . import study"
    write("study/net.py", imports, "def problem(): return settings.WHOSE, study.WHOSE, colorsys")
    *found, colorsys = ProblemFile.find("study/net.py").load()()
    assert found == ["neighbour settings", "neighbour study"]
    assert colorsys.rgb_to_hsv(1, 0, 0) == (0, 1, 1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32-le", "latin-1"])
def test_a_file_in_another_encoding_is_bad_input(encoding, run):
    Path("mine.py").write_text("name = 'é'\n", encoding=encoding)
    result = run("mine.py")
    assert_refused(result, "importing mine.py")
    assert "utf-8" in result.err.lower()


@pytest.mark.parametrize("flag", ["--out", "--checkpoint"])
@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket", "file:///tmp/run"])
def test_a_url_is_refused_and_makes_no_folder(flag, url, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.parse(["spectrum", "mine.py", flag, url])
    assert f"argument {flag}: expected a local folder" in capsys.readouterr().err
    assert not any(Path().iterdir())


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = command.parse(["spectrum", "mine.py", "--out=~/a", "--checkpoint=at 12:30"])
    assert (options.out, options.checkpoint) == (tmp_path / "a", Path("at 12:30"))


def test_a_file_is_imported_without_our_arguments_and_without_replacing_a_module():
    source = """
        import argparse
        argparse.ArgumentParser().parse_args()
        def problem(): return 7
        if __name__ == "__main__": raise RuntimeError("training began")
    """
    sys.argv[1:] = ["spectrum", "--top", "3"]
    assert ProblemFile.find(write("at 12:30/json.py", source)).load()() == 7
    assert sys.modules["json"] is json


def test_require_gpu_stops_before_the_problem_is_built(run):
    write("mine.py", "def problem(): open('ran', 'w').close()")
    with jax.default_device(jax.devices("cpu")[0]):
        assert_refused(run("mine.py", "--require-gpu"), "--require-gpu: ")
    assert not Path("ran").exists()


@pytest.mark.gpu
def test_require_gpu_goes_on_unless_the_arrays_are_on_the_cpu(run):
    result = run(write("mine.py", QUADRATIC), "--require-gpu", "--json")
    assert (result.status, json.loads(result.out)["device"][:5]) == (0, "gpu (")
    on_cpu = "def problem(): return loss, *jax.device_put(quadratic()[1:], jax.devices('cpu')[0])"
    write("pinned.py", QUADRATIC, "import jax", on_cpu)
    assert_refused(run("pinned.py", "--require-gpu"), "the problem puts its arrays there")


def test_an_unused_nvidia_driver_is_pointed_out(run, monkeypatch):
    Path(write("bin/nvidia-smi")).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    with jax.default_device(jax.devices("cpu")[0]):
        result = run(write("mine.py", QUADRATIC), "--top", "43")
    assert result.out.startswith("device: cpu\n")
    assert "an NVIDIA driver is present, but JAX is on the CPU" in result.err
    assert devices.unused_gpu_notice([SimpleNamespace(platform="gpu")]) is None


def test_check_prints_the_report_and_gives_status_1_for_a_fault(run):
    write("mine.py", QUADRATIC, "def loss(p, a, b): return jnp.sum(a * p['a'] ** 2)")
    result = run("mine.py", name="check")
    assert result.status == 1
    assert result.out.startswith("check: 1 fault")
    assert "leaves  'b'" in result.out
    report = json.loads(run("mine.py", "--json", name="check").out)
    assert (report["ok"], report["findings"][0]["leaves"]) == (False, ["b"])

    result = run("mine.py", "--wrt", "a", name="check")
    assert result.status == 0
    assert result.out.startswith("check: ok")


@pytest.mark.parametrize(
    ("source", "argv", "phrases"),
    [
        ("", ["gone.py"], ["gone.py does not exist"]),
        ("", ["mine.py", "--wrt", "nothing"], ["matches no leaf"]),
        ("def loss(p, a, b): return p['c']", ["mine.py"], ["KeyError: 'c'", "mine.py:15:"]),
        ("import hvp\ndef problem(): return hvp.as_operator(np.eye(2))", ["mine.py"], ["the loss"]),
    ],
)
def test_check_refuses_bad_input(source, argv, phrases, run):
    write("mine.py", QUADRATIC, source)
    result = run(*argv, name="check")
    assert_refused(result, *phrases)
    assert result.out == ""


@pytest.fixture
def jax_settings(monkeypatch):
    """Stands in for JAX's configuration, which would outlive the test."""
    settings = {
        "jax_compilation_cache_dir": None,
        "jax_compilation_cache_max_size": -1,
        "jax_enable_compilation_cache": True,
    }
    config = SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(compilation_cache, "jax", SimpleNamespace(config=config))
    return settings


def test_a_compilation_cache_of_the_users_own_is_kept(jax_settings):
    jax_settings["jax_compilation_cache_dir"] = "theirs"
    compilation_cache.enable()
    assert jax_settings["jax_compilation_cache_dir"] == "theirs"
    assert not Path("cache").exists()


@pytest.mark.parametrize(("own_limit", "kept"), [(-1, "ac"), (2**40, "abcd")])
def test_the_compilation_cache_keeps_what_was_used_last(jax_settings, own_limit, kept):
    jax_settings["jax_compilation_cache_max_size"] = own_limit
    read_and_written = {"a": (9, 1), "b": (2, 2), "c": (4, 5), "autotuning/d": (3, 3)}
    for name, times in read_and_written.items():
        write(f"cache/hvp/{name}", "")
        os.truncate(f"cache/hvp/{name}", 2**30 - 1)  # A sparse file takes no room.
        os.utime(f"cache/hvp/{name}", times)
    compilation_cache.enable()
    assert {path.name for path in Path("cache").rglob("?")} == set(kept)
    assert jax_settings["jax_compilation_cache_max_size"] == own_limit


def test_an_unwritable_compilation_cache_is_only_a_warning(jax_settings, capsys):
    write("cache", "a file where the folder would be")
    compilation_cache.enable()
    assert jax_settings["jax_compilation_cache_dir"] is None
    assert "running without a compilation cache" in capsys.readouterr().err


@pytest.mark.system
def test_a_noisy_file_in_an_awkward_folder_gives_clean_json_and_fills_the_cache():
    noisy = """
        import atexit, os
        from voisin import problem
        print("from Python")
        os.write(1, b"from C\\n")
        atexit.register(print, "on the way out")
    """
    write("mes modèles/voisin.py", QUADRATIC)
    with start(write("mes modèles/problème.py", noisy), EXACT, "--json", "--wrt", "b") as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    report = json.loads(out)
    assert report.keys() >= {"device", "parameters", "eigenvalues", "residuals", "converged"}
    np.testing.assert_allclose(report["eigenvalues"], TOP[:2], rtol=1e-4)
    assert all(noise in err for noise in ("from Python", "from C", "on the way out"))
    assert any(Path("cache/hvp").iterdir())


@pytest.fixture
def interruptible_children():
    """A test run in the background ignores Ctrl-C, and its children would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.system
def test_ctrl_c_ends_a_loop_that_python_cannot_interrupt(earlier, interruptible_children):
    endless = """
        import jax

        def problem():
            spin = jax.jit(lambda x: jax.lax.while_loop(lambda y: y < 2, jax.numpy.cos, x))
            with jax.default_device(jax.devices("cpu")[0]):
                spin(3.0)
                print("spinning", flush=True)
                float(spin(0.0))
    """
    with start(write("mine.py", endless), "--out", "out", "--no-cache") as process:
        try:
            assert "spinning\n" in iter(process.stderr.readline, "")
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=120) == 130
        finally:
            process.kill()
        assert process.stderr.read().strip() == "hvp: interrupted"
    assert contents("out") == earlier
    assert not Path("cache").exists()
