"""A call leaves the caller's module, tensors and process as it found them."""

import copy
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import hvp
from tests.oracles import error
from tests.torch_models.reference import V, X, Y, exact_product, loss, network, products_of

BACKENDS = torch.backends


def switches():
    precisions = (
        BACKENDS,
        BACKENDS.cudnn,
        BACKENDS.cudnn.conv,
        BACKENDS.cuda.matmul,
        BACKENDS.mkldnn.matmul,
    )
    return [
        *(owner.fp32_precision for owner in precisions),
        *(BACKENDS.cudnn.enabled, BACKENDS.cudnn.benchmark, BACKENDS.mkldnn.enabled),
        *(BACKENDS.cuda.flash_sdp_enabled(), torch.is_grad_enabled(), nn.Module.__call__),
        torch.get_rng_state().tolist(),
    ]


@pytest.fixture
def default_precisions():
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul):
        owner.fp32_precision = "none"


@pytest.mark.usefixtures("default_precisions")
def test_an_inherited_precision_is_not_pinned():
    model = network()
    BACKENDS.cuda.matmul.fp32_precision, BACKENDS.fp32_precision = "none", "tf32"
    before = switches()
    hvp.Hessian(loss, model)
    assert switches() == before
    BACKENDS.fp32_precision = "ieee"
    assert BACKENDS.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.usefixtures("default_precisions")
def test_the_older_switch_is_kept_and_a_loss_may_use_the_flags():
    def with_flags(model):
        with BACKENDS.cudnn.flags(enabled=False):
            assert torch.get_float32_matmul_precision() == "highest"
            return loss(model)

    torch.set_float32_matmul_precision("high")
    hvp.Hessian(with_flags, network())
    assert torch.get_float32_matmul_precision() == "high"


def test_threads_that_overlap_and_a_loss_that_raises():
    model, entered, found = network(), threading.Event(), []
    before = switches()

    def slow(model):
        entered.set()
        other.join(0.2)
        return loss(model)

    other = threading.Thread(
        target=lambda: entered.wait() and found.append(hvp.hvp(loss, model, V))
    )
    other.start()
    found.append(hvp.hvp(slow, model, V))
    other.join()
    with pytest.raises(ZeroDivisionError):
        hvp.Hessian(lambda m: 1 / 0, model)
    assert switches() == before
    assert max(error(x, exact_product(loss, model, V, X)) for x in found) < 1e-5


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_whatever_a_forward_pass_writes_is_put_back(method):
    torch.manual_seed(0)
    layers = nn.Embedding(5, 3, max_norm=1.0), nn.BatchNorm1d(3), nn.Linear(3, 2)
    model, steps = nn.Sequential(*layers), torch.zeros(())
    prune.l1_unstructured(model[2], "weight", 2)
    nn.init.zeros_(model[2].bias)
    model(Y).sum().backward()
    with torch.no_grad():
        model[0].weight.mul_(5)
    before, weight = copy.deepcopy(model.state_dict()), model[2].weight
    places = [(p.data_ptr(), p.grad.clone()) for p in model.parameters()]

    def function(model, batch):
        steps.add_(1)
        return loss(model, batch.pop("ids").add_(1), Y) * steps

    batch = {"ids": torch.arange(10) % 4, "unread": "text"}
    H = hvp.Hessian(function, model, batch, method=method)
    assert H.traceable == (method == "autodiff")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([(p.data_ptr(), p.grad) for p in model.parameters()], places)
    assert model[2].weight is weight
    assert (list(batch), batch["ids"].max(), steps) == (["ids", "unread"], 3, 0)


def test_a_module_that_the_loss_closes_over_is_put_back_too():
    model = network(nn.BatchNorm1d(4))
    H = hvp.Hessian(lambda _: loss(model), list(model.parameters()))
    assert not model[1].running_mean.any()
    v = torch.randn(H.shape[0])
    assert error(H @ v, exact_product(loss, model, v, X)) < 1e-4


def test_what_a_loss_does_to_a_module_for_a_while_does_not_stay():
    model = network(nn.Sequential(nn.Tanh(), nn.Dropout()))
    before = list(model.parameters())

    def function(params, x):
        model.eval()
        with model[1].register_forward_hook(lambda _, __, output: 2 * output):
            logits = torch.func.functional_call(model, params, x)
        value = loss(lambda x: logits + model(x).detach(), x)
        model.train()
        return value

    params = {name: 2 * p.detach() for name, p in model.named_parameters()}
    H = hvp.Hessian.from_batches(function, params, [X, X])
    assert model.training
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    as_module = nn.ParameterList(params.values())
    expected = products_of(lambda p: function(dict(zip(params, p, strict=True)), X), as_module)(V)
    assert error(H @ V, expected) < 1e-5


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.ones(10, 4))

    def forward(self, x):
        y = (x * self.last).tanh()
        self.last = y.detach()
        return y


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has dropped TorchScript")
def test_a_script_s_buffers_are_put_back():
    model = torch.jit.script(network(Remembering()))
    assert error(hvp.Hessian(loss, model) @ V, exact_product(loss, network(), V, X)) < 1e-5
    assert all(x.eq(1).all() for x in model.buffers())


def test_nested_state_and_a_cache_are_put_back():
    def function(model, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, X])
        model.history["losses"].append(1.0)
        return loss(model) * len(cache.layers[0].keys) * len(model.history["losses"])

    model, cache = network(), SimpleNamespace(layers=[SimpleNamespace(keys=X[:0])])
    model.history = {"losses": []}
    found = hvp.hvp(function, model, V, cache, method="pytorch")
    assert error(found, 10 * exact_product(loss, network(), V, X)) < 1e-5
    assert (len(cache.layers[0].keys), model.history) == (0, {"losses": []})


def test_a_loss_may_read_gradients_and_build_modules_but_not_write_to_a_shared_view():
    def function(model):
        inner = nn.Linear(2, 2, bias=False, device="meta").to_empty(device="cpu")
        nn.init.eye_(inner.weight)
        return loss(lambda x: inner(model(x))) * model[2].bias.grad[0]

    model = network()
    model[2].bias.grad = torch.tensor([3.0, 0.0])
    assert error(hvp.hvp(function, model, V), 3 * exact_product(loss, model, V, X)) < 1e-5
    x = X.clone()
    with pytest.raises(ValueError, match=r"shares its memory.*clone"):
        hvp.Hessian(lambda m, a, b: b.mul_(2).sum() * loss(m, a), model, x, x[:, 0])


def test_a_pending_backward_pass_and_autocast_s_weights_survive():
    model = network()
    nn.init.zeros_(model[2].weight)
    pending = loss(model)
    with torch.autocast("cpu", torch.bfloat16):
        before = model(X)
        hvp.Hessian(loss, model)
        assert torch.equal(model(X), before)
    pending.backward()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_caller_may_have_gradients_off(context):
    model = network()
    with context():
        H = hvp.Hessian(loss, model, X)
    assert H.traceable
    assert error(H @ V, exact_product(loss, model, V, X)) < 1e-5


@pytest.mark.system
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_compiled_module_is_translated_and_stays_compiled():
    plain = network(nn.GELU())
    model = torch.compile(plain, backend="aot_eager")
    loss(model).backward()
    assert error(hvp.Hessian(loss, model) @ V, exact_product(loss, plain, V, X)) < 1e-5
    assert "Compiled" in type(model(X).grad_fn).__name__


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_training_under_ddp_goes_on():
    plain = network(nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Tanh()))
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
    loss(model).backward()
    H = hvp.Hessian(loss, model)
    assert H.traceable
    assert error(H @ V, exact_product(loss, plain, V, X)) < 1e-4
    for _ in range(2):
        loss(model).backward()


@pytest.mark.system
@pytest.mark.usefixtures("process_group")
def test_fsdp_is_refused_with_the_fix():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(TypeError, match=r"FSDP.*full_state_dict=True"):
        hvp.Hessian(loss, model)
    with pytest.raises(TypeError, match="sharded"):
        hvp.Hessian(loss, list(model.parameters()))


@pytest.mark.system
def test_the_command_line_leaves_the_gpu_to_pytorch_too(tmp_path):
    (tmp_path / "problem.py").write_text(
        "import os, jax\n"
        "devices = jax.devices\n"
        "jax.devices = lambda: os._exit(os.getenv('XLA_PYTHON_CLIENT_PREALLOCATE') != 'false')\n"
        "def problem():\n"
        "    import torch\n"
        "    return lambda model: model.weight.square().sum(), torch.nn.Linear(2, 2)\n"
    )
    names = os.environ.keys() - {"XLA_PYTHON_CLIENT_PREALLOCATE"}
    for options in ([], ["--require-gpu"]):
        command = [sys.executable, "-m", "hvp", "spectrum", "problem.py", "--no-cache", *options]
        subprocess.run(command, cwd=tmp_path, env={x: os.environ[x] for x in names}, check=True)
