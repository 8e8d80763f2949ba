"""The `opwire` device under errors, threads, interrupts and long runs."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opwire
from support import fails, resident_bytes, wait_until
from torch_support import assert_close, assert_same_on_device, batch, randn, small_network, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("device")


def run_script(server, code):
    environment = os.environ | {"OPWIRE_ADDRESS": server.address}
    command = [sys.executable, "-c", f"import torch, opwire.torch\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x[:1].add_(x),
        lambda x: x.long().div_(2),
        lambda x: x.view(4),
        lambda x: torch.cat([x, x.t()]),
        lambda x: x.sum(2),
        lambda x: x + torch.ones(3),
        lambda x: x @ x.t().float(),
        lambda x: x.__setitem__(torch.tensor([0, 1]), x[:, :2]),
        lambda x: F.conv1d(x[None], x[None, :1]),
        lambda x: F.layer_norm(x, [2]),
        lambda x: F.batch_norm(x, x[:, 0], x[:, 0]),
        lambda x: F.cross_entropy(x, x[0].long()),
        lambda x: x[:1].expand(2, 3).add_(1),
    ],
)
def test_a_shape_or_type_error_is_raised_at_its_line(operation):
    x = randn(2, 3).to("opwire")
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        operation(x)
    assert_close(x.cpu(), randn(2, 3))


@pytest.mark.parametrize("reads_loss", [True, False])
def test_a_deferred_error_names_its_line_and_leaves_the_weights(reads_loss):
    model = small_network().double().to("opwire")
    optimizer = torch.optim.AdamW(model.parameters())

    def run_step(label):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch(0).to("opwire")), torch.full([4], label).to("opwire"))
        loss.backward()
        optimizer.step()
        return loss

    def read_state():
        moments = [each["exp_avg"] for each in optimizer.state.values()]
        return [each.cpu() for each in (*model.parameters(), *moments)]

    run_step(0)
    before = read_state()
    loss = run_step(3)
    line = run_step.__code__.co_firstlineno + 2
    with fails("INVALID_ARGUMENT", f"cross_entropy.default at {__file__}:{line}: "):
        loss.item() if reads_loss else run_step(1)
    with fails("INVALID_ARGUMENT"):
        (loss * 2).item()
    assert_close(read_state(), before, 0)
    assert run_step(1).isfinite()


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_the_ops_before_a_failed_one_take_effect(name):
    def train(device):
        model = small_network().to(device).double()
        options = {"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        for label in (7, 1, 1):
            with contextlib.suppress(IndexError, opwire.Error):
                optimizer.zero_grad()
                labels = torch.full([4], label).to(device)
                loss = F.cross_entropy(model(batch(0).to(device)), labels)
                loss.backward()
                optimizer.step()
                loss.item()
            for state in optimizer.state.values() if label == 7 else ():
                state.get("step", torch.zeros(())).zero_()  # On the CPU, so not taken back.
        return model.state_dict()

    assert_same_on_device(train)


def test_weights_that_are_made_in_a_step_that_lacks_memory_survive_it(start_server):
    with opwire.torch.connect(start_server("--no-gpu", "--memory-limit", "256MiB").address):
        weight = torch.ones(4, 4, device="opwire") * 2
        with pytest.raises(opwire.Error, match="memory"):
            (torch.ones(1 << 25, 4, device="opwire") @ weight).sum().item()
        assert weight.sum().item() == 32


@pytest.mark.parametrize("weights", [[torch.nan, 1.0], [0.0, 0.0], [-1.0, 2.0]])
def test_sampling_from_invalid_weights_is_an_error(weights):
    with fails("INVALID_ARGUMENT", "multinomial needs finite weights"):
        torch.tensor(weights, device="opwire").multinomial(1).item()


def test_an_exception_in_backward_is_an_ordinary_exception(server):
    code = """
x = torch.ones(2, device="opwire", requires_grad=True)
y = x * 2
y.register_hook(lambda _: 1 / 0)
try:
    y.sum().backward()
except ZeroDivisionError:
    x.square().sum().backward()
    print(x.grad.tolist())
y = x.exp()
y.add_(1).sum().backward()
"""
    result = run_script(server, code)
    assert (result.returncode, result.stdout) == (1, "[2.0, 2.0]\n")
    assert "modified by an inplace operation" in result.stderr.splitlines()[-1]


def test_importing_changes_nothing_for_a_cpu_program(server):
    code = """
assert torch.cuda.is_available() or not torch.accelerator.is_available()
model = torch.nn.Linear(2, 1)
for x in torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True):
    model(x).sum().backward()
    torch.optim.Adam(model.parameters()).step()
assert opwire.torch.get_stats().requests == 0
"""
    result = run_script(server, code)
    assert result.returncode == 0, result.stderr


def test_data_loader_workers_and_pinned_memory():
    def action(device):
        total = torch.zeros(2, dtype=torch.float64, device=device) + 1
        for _ in range(2):
            for x in torch.utils.data.DataLoader(randn(8, 2), 2, num_workers=2, pin_memory=True):
                total += x.to(device, non_blocking=True).sum(0)
            total.to("cpu", non_blocking=True)
        return total

    assert_same_on_device(action)


def test_threads_share_tensors_but_not_errors():
    def action(device):
        shared = randn(8, 8).to(device) * 2

        def work(index):
            weight = (shared + index).requires_grad_()
            optimizer = torch.optim.SGD([weight], 0.01)
            for step in range(20):
                optimizer.zero_grad()
                (weight @ shared).tanh().sum().backward()
                optimizer.step()
                if index == 0 and step % 5 == 0:
                    opwire.torch.synchronize()
                    with pytest.raises((IndexError, opwire.Error)):
                        shared[torch.tensor([8], device=device)].cpu()
            return weight * 1

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, range(4)))

    assert_same_on_device(action)


def test_interrupts_at_any_moment_lose_no_write():
    x, step_count = torch.zeros(256, 256, device="opwire"), 0
    counter = torch.zeros((), device="opwire")
    for index in range(30):
        timer = threading.Timer(0.002 + index * 0.0007, os.kill, [os.getpid(), signal.SIGINT])
        try:
            timer.start()
            while True:
                x.add_(1)
                counter.copy_((x @ x).mean().sign() * x[0, 0])
                assert counter.item() > step_count
                step_count = counter.item()
        except KeyboardInterrupt:
            timer.join()
    assert x.min().item() == x.max().item() >= step_count > 0


def test_a_signal_handler_may_read_at_any_moment():
    x, seen = torch.zeros(300, 300, device="opwire"), []

    def read(*_):
        seen.append(x[0, 0].item())
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    handler = signal.signal(signal.SIGALRM, read)
    try:
        read()
        for step in range(1, 1001):
            x.add_(torch.ones_like(x) * 2).sub_(1)
            assert step % 20 or (x @ x).mean().item() == pytest.approx(300 * step**2, rel=1e-4)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert len(set(seen)) > 1
    assert x.min().item() == x.max().item() == 1000


@pytest.mark.parametrize("has_new_lengths", [False, True])
def test_memory_is_flat_over_a_thousand_steps(start_server, has_new_lengths):
    server = start_server("--no-gpu")
    with opwire.torch.connect(server.address):
        model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9)).to("opwire")
        optimizer = torch.optim.Adam(model.parameters())
        total, sizes = torch.zeros((), device="opwire"), []
        for step in range(1000):
            ids = torch.randint(9, [2 + step * has_new_lengths]).to("opwire")
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids), ids)
            loss.backward()
            optimizer.step()
            total += loss.detach()
            if step in (799, 999):
                opwire.torch.synchronize()
                gc.collect()
                sizes.append(sys.getallocatedblocks())
        assert sizes[1] - sizes[0] < 2000
        wait_until(lambda: resident_bytes(server) < 1 << 20)
        assert opwire.torch.get_stats().graph_cache_hits >= 990


def test_training_on_the_device_survives_a_drain(start_server):
    servers = [start_server("--no-gpu") for _ in range(2)]

    def train(device):
        model = small_network().double().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step).to(device)).square().mean().backward()
            if step == 2 and device == "opwire":
                wait_until(lambda: max(map(resident_bytes, servers)) > 0)
                home = max(servers, key=resident_bytes).process
                home.send_signal(signal.SIGTERM)
                assert home.wait(30) == 0
            optimizer.step()
        return model.state_dict()

    with opwire.torch.connect([server.address for server in servers]):
        assert_same_on_device(train)
