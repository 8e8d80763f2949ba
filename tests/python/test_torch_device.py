"""The `opwire` device in the ways that PyTorch programs use one, beside the CPU."""

import copy
import io
import pickle
import random
import re
import subprocess
import sys

import pytest

import opwire
from support import ROOT
from torch_support import (
    assert_close,
    assert_module_matches,
    assert_same_on_device,
    batch,
    count_since,
    grads,
    randn,
    small_network,
    torch,
    weighted_sum,
)

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("device")


def choose_view(rng, x):
    axis = rng.randrange(x.dim()) if x.dim() else None
    if axis is None or not x.numel():
        return x.unsqueeze(0) if x.dim() < 4 else x
    size = x.shape[axis]
    start, step = rng.randrange(size), rng.randint(1, 3)
    order = rng.sample(range(x.dim()), x.dim())
    return rng.choice(
        [
            lambda: x.permute(order),
            lambda: x.select(axis, start),
            lambda: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda: x.narrow(axis, start // 2, size - start),
            lambda: x.reshape(-1),
            lambda: x.reshape(-1, 2) if x.numel() % 2 == 0 else x.unsqueeze(axis),
            lambda: x.diagonal() if x.dim() > 1 else x.flip(0),
        ]
    )()


def run_random_program(seed, device):
    """Returns what it has read. The same seed makes the same choices on each device."""
    rng = random.Random(seed)
    leaves = [randn(4, 3, 6, seed=seed + i).to(device).requires_grad_() for i in range(2)]
    tensors, seen = [leaf.clone() for leaf in leaves], []
    for step in range(40):
        x, kind = rng.choice(tensors), rng.random()
        noise = randn(*x.shape, seed=step).to(device)
        if kind < 0.4:
            tensors.append(choose_view(rng, x))
        elif kind < 0.55:
            tensors.append(
                rng.choice([x + noise, x * 0.5, x.clone(), x.expand(2, *x.shape).sum(0)])
            )
        elif kind < 0.85:
            other = rng.choice(tensors).mean()
            writes = [
                (x.add_, other),
                (x.mul_, noise),
                (x.copy_, noise),
                (x.fill_, step / 8),
                (x.masked_fill_, noise > 0, other),
                (x.__setitem__, noise > 0.5, 2.0),
            ]
            write, *arguments = rng.choice(writes)
            write(*arguments)
        elif kind < 0.95:
            seen.append(x.detach().to("cpu", copy=True))
        else:
            loss = (x * noise).sum()
            seen += torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    return (
        seen,
        tensors,
        [tensor.stride() for tensor in tensors if min(tensor.shape, default=0) > 1],
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_of_views_writes_reads_and_backward_passes(seed):
    assert_same_on_device(lambda device: run_random_program(seed, device))


def test_operations_that_change_a_tensors_metadata():
    def action(device):
        x = randn(2, 3).to(device)
        alias = x.view(-1)
        x.transpose_(0, 1).unsqueeze_(0).add_(1)
        grown = randn(4).to(device).resize_(3, 2)[:2] * 2
        parameter = nn.Parameter(torch.zeros(2, device=device))
        parameter.data = alias[1:4]
        alias.neg_()
        out = torch.empty(0, dtype=x.dtype, device=device)
        torch.add(x, 1, out=out)
        return x, alias, grown, parameter, x.new_empty(0).set_(x) * 1, out, x.unfold(1, 2, 1) + 0

    assert_same_on_device(action)


def test_ops_whose_output_size_depends_on_the_data():
    def action(device):
        x = randn(4, 5).to(device).requires_grad_()
        labels = (x.detach() * 2).long().abs()
        y = x.clone()
        y[x > 1] = x[x > 1] * 3
        results = y[y > 0], x[x[:, 0] > 0], x.masked_select(x < 0), (x > 9).nonzero()
        weighted_sum(results).backward()
        counted = labels.unique(return_inverse=True, return_counts=True), labels[0].bincount()
        return results, x.grad, counted, x.repeat_interleave(labels[0], 1), torch.where(x > 0)

    assert_same_on_device(action)


OPTIMIZERS = [
    name
    for name, member in vars(torch.optim).items()
    if isinstance(member, type) and name not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in OPTIMIZERS),
        *((name, {"fused": True}) for name in ("SGD", "Adam", "AdamW", "Adagrad")),
    ],
)
def test_every_optimiser(name, options):
    def train(device):
        model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 2, bias=False))
        model = model.double().to(device)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)

        def compute_loss():
            optimizer.zero_grad()
            loss = model(randn(6, 4).to(device)).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(compute_loss) for _ in range(3)], model.state_dict()

    # Muon orthogonalises in bf16.
    assert_same_on_device(train, 1e-3 if name == "Muon" else 1e-7)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    torch.manual_seed(0)
    layer = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True).double()
    assert_module_matches(layer, randn(2, 5, 3))

    def run_packed(device):
        packed = nn.utils.rnn.pack_padded_sequence(randn(2, 5, 3).to(device), [3, 5], True, False)
        return nn.utils.rnn.pad_packed_sequence(copy.deepcopy(layer).to(device)(packed)[0])

    assert_same_on_device(run_packed)


def test_pytorchs_transformer_in_training_and_inference():
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True).double()
    mask = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64)
    assert_module_matches(model, randn(2, 5, 8), randn(2, 4, 8), tgt_mask=mask)

    def infer(device):
        padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=device)
        encoder = copy.deepcopy(model.encoder).eval().to(device)
        with torch.inference_mode():
            return encoder(randn(2, 5, 8).to(device), src_key_padding_mask=padding)[:, :3]

    assert_same_on_device(infer)


def test_a_gradient_penalty():
    def train(device):
        critic = (
            nn.Sequential(
                nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3, 2, 1)),
                nn.BatchNorm2d(4),
                nn.LeakyReLU(0.2),
                nn.MaxPool2d(2, 1),
                nn.GroupNorm(2, 4),
                nn.Flatten(),
                nn.LayerNorm(16),
                nn.Linear(16, 3),
            )
            .double()
            .to(device)
        )
        generator = nn.ConvTranspose2d(2, 2, 3).double().to(device)
        fake = generator(batch(0).to(device)).tanh()
        mixed = F.scaled_dot_product_attention(fake, fake, fake)
        loss = F.cross_entropy(critic(mixed), torch.tensor([0, 1, 2, 0], device=device))
        (slope,) = torch.autograd.grad(loss, fake, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
        return grads(critic), grads(generator)

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_same_on_device(train)


def test_grad_cam_by_hooks():
    def explain(device):
        model, seen = small_network().double().to(device), {}
        model[1].register_forward_hook(lambda _, __, y: seen.update(features=y.clone()))
        model[0].register_full_backward_hook(lambda _, __, dy: seen.update(gradient=dy[0]))
        model(batch(0).to(device).requires_grad_())[:, 1].sum().backward()
        heat = (seen["gradient"].mean((2, 3), keepdim=True) * seen["features"]).sum(1, True).relu()
        return F.interpolate(heat, scale_factor=2, mode="bicubic"), seen["gradient"]

    assert_same_on_device(explain)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_fused", [False, True])
def test_autocast_with_a_scaler_that_skips_an_overflow(dtype, is_fused):
    model, reference = small_network().to("opwire"), small_network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, fused=is_fused)
    reference_optimizer = torch.optim.SGD(reference.parameters(), 0.05, momentum=0.5)
    scaler = torch.GradScaler("opwire", init_scale=64, growth_interval=2)
    labels = torch.tensor([0, 1, 2, 0])
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("opwire", dtype):
            logits = model(batch(step).float().to("opwire"))
            loss = F.cross_entropy(logits, labels.to("opwire"))
        assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
        scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        reference_optimizer.zero_grad()
        F.cross_entropy(reference(batch(step).float()), labels).backward()
        if step != 1:
            reference_optimizer.step()
    assert scaler.get_scale() == 64
    assert_close([each.cpu() for each in model.parameters()], list(reference.parameters()), 2e-2)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_its_dropout_masks(is_reentrant):
    def block(x):
        x = F.dropout(x.tanh(), 0.5)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)

    results = []
    for function in (block, checkpointed):
        torch.manual_seed(3)
        x = randn(2, 2, 5, 4).to("opwire").requires_grad_()
        weighted_sum(function(function(x))).backward()
        results.append((x.grad.cpu(), torch.rand(2, device="opwire").cpu()))
    assert_close(*results)


def test_checkpointing_lowers_the_servers_peak_memory(start_server):
    def train(run_block):
        x = torch.ones(1024, 1024, device="opwire", requires_grad=True)
        weight, y = torch.eye(64, device="opwire", requires_grad=True), x.view(-1, 64)
        for _ in range(8):
            y = run_block(lambda y: [y := (y @ weight).tanh() for _ in range(8)][-1], y)
        y.sum().backward()
        return weight.grad.sum().item()

    with opwire.torch.connect(start_server("--no-gpu", "--memory-limit", "256MiB").address):
        with pytest.raises(opwire.Error, match="memory"):
            train(lambda block, y: block(y))
        assert (
            train(lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)) > 0
        )


def test_random_numbers_follow_the_seed_and_their_distributions():
    def draw():
        ones = torch.ones(20_000, device="opwire")
        weights = torch.tensor([1.0, 0, 3], device="opwire")
        return [
            each.double().cpu()
            for each in (
                torch.rand_like(ones),
                torch.randn_like(ones) * 2,
                F.dropout(ones, 0.2),
                torch.randint_like(ones, 2, 5),
                weights.multinomial(20_000, replacement=True),
                torch.randperm(5, device="opwire"),
            )
        ]

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert_close(draw(), first)
    assert not torch.equal(first[0], second[0])
    moments = [(each.mean().item(), each.var().item()) for each in first]
    expected = [(0.5, 1 / 12), (0, 4), (1, 0.25), (3, 2 / 3), (1.5, 0.75), (2, 2.5)]
    assert moments == [pytest.approx(each, rel=0.04, abs=0.04) for each in expected]


def test_saving_loading_copying_and_printing(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = small_network().to("opwire", memory_format=torch.channels_last)
    model(batch(0).float().to("opwire"))
    state = {name: each.cpu() for name, each in model.state_dict().items()}
    torch.save({**model.state_dict(), "row": model[4].weight.detach()[1]}, tmp_path / "model.pt")
    check = (
        "import sys, torch; s = torch.load(sys.argv[1]); assert s['row'].equal(s['4.weight'][1])"
    )
    subprocess.run([sys.executable, "-c", check, tmp_path / "model.pt"], check=True)
    safetensors.save_file(
        {k: v.contiguous() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    file = io.BytesIO()
    torch.save(model, file)
    copies = [
        torch.load(tmp_path / "model.pt", map_location="opwire"),
        safetensors.load_file(tmp_path / "model.safetensors"),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(),
        pickle.loads(pickle.dumps(model.state_dict())),
        copy.deepcopy(model).state_dict(),
    ]
    nn.init.zeros_(model[0].weight)
    for each in copies:
        assert_close({name: (each[name] + 0).cpu() for name in state}, state)
    x = torch.arange(3.0, device="opwire") / 2
    assert (repr(x), f"{x[1]:.1f}", x.tolist()) == (
        "tensor([0.0000, 0.5000, 1.0000], device='opwire:0')",
        "0.5",
        [0, 0.5, 1],
    )


def test_the_cpu_fallback_warns_once_and_is_counted(client):
    x = randn(3, 3).to("opwire").requires_grad_()
    with pytest.raises(NotImplementedError, match=r"linalg_matrix_exp.*cpu_fallback is False"):
        x.matrix_exp()
    opwire.torch.connect(client)
    with pytest.warns(UserWarning, match="aten.linalg_matrix_exp runs on this") as caught:
        results = [x.matrix_exp().cpu() for _ in range(2)]
    assert_close(results[1], randn(3, 3).matrix_exp())
    assert (len(caught), opwire.torch.get_stats().fallback_ops["aten.linalg_matrix_exp"]) == (1, 2)


def test_a_compiled_function_replays_with_new_inputs_and_new_masks():
    @torch.compile(backend="opwire")
    def function(x, y):
        x.mul_(2)
        return F.dropout(torch.ones_like(x), 0.5), (x @ y).t()[1:], x

    masks = []
    for seed in range(3):
        x, y = randn(6, 6, seed=seed), randn(6, 6, seed=9)
        moved = x.to("opwire")
        mask, product, _ = function(moved, y.to("opwire"))
        assert_close((product.cpu(), moved.cpu()), ((2 * x @ y).t()[1:], 2 * x))
        masks.append(tuple(mask.flatten().tolist()))
    assert len(set(masks)) == 3


def test_compiled_graphs_with_cpu_randomness_large_constants_and_checkpoints():
    def function(x):
        table = torch.arange(100_000.0).to(x.device)
        mask = torch.utils.checkpoint.checkpoint(F.dropout, x * table, use_reentrant=False)
        return mask.sum()

    compiled = torch.compile(function, backend="opwire")
    add_noise = torch.compile(lambda x: x + torch.randn(3).to(x.device), backend="opwire")
    noises = set()
    for _ in range(3):
        x = torch.ones(1, device="opwire", requires_grad=True)
        total = compiled(x)
        assert total.item() == pytest.approx(5e9, rel=0.05)
        assert torch.autograd.grad(total, x)[0].item() == pytest.approx(total.item())
        noises.add(add_noise(x.detach()).sum().item())
    assert len(noises) == 3


def test_corner_cases_of_types_strides_and_shared_operands():
    def action(device):
        statistics, x = torch.ones(2, 2, dtype=torch.float64, device=device), batch(0).to(device)
        F.batch_norm(x, statistics[0], statistics[1], training=True)
        pixels = torch.tensor([1, 100], dtype=torch.uint8, device=device)
        weight = randn(3, 2, 1, 1).to(device).requires_grad_()
        y = F.conv2d(
            x.contiguous(memory_format=torch.channels_last),
            torch._weight_norm(weight, weight[:, :1]),
        )
        y = F.interpolate(
            y.permute(0, 2, 3, 1).view(4, 1, 16, 3), (5, 2), mode="bicubic", antialias=True
        )
        total = torch.zeros((), dtype=torch.float64)
        total += weighted_sum(y)
        total.backward()
        heads = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).view(4, -1)
        large = torch.full([2], 1e12, dtype=torch.int64, device=device) * pixels
        return (
            statistics,
            pixels.clamp(-5, 256),
            large,
            weight.grad,
            heads,
            torch.hann_window(5, device=device, dtype=torch.float64),
        )

    assert_same_on_device(action)


def test_a_steady_step_is_one_graph_that_moves_only_its_batch(device):
    model = small_network().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(6):
        before = opwire.torch.get_stats()
        images = batch(step, size=64 + step).float()
        optimizer.zero_grad()
        loss = model(images.to(device)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        loss.item()
    counts = count_since(before)
    assert (counts.requests, counts.round_trips, counts.graph_cache_misses) == (1, 1, 0)
    assert counts.bytes_sent - images.nbytes < 100
    assert counts.bytes_received == 4


def test_a_read_of_small_uploaded_integers_needs_no_server(device):
    before = opwire.torch.get_stats()
    mask = torch.tensor([[1, 1, 0]]).to(device)
    assert not mask.all()
    assert torch.cat([mask, mask.new_ones(1, 2)], 1).cumsum(1)[0, -1] == 4
    assert count_since(before).requests == 0


def test_the_manuals_examples(server):
    page = (ROOT / "docs/torch.md").read_text().replace("127.0.0.1:50051", server.address)
    names = {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), names)
    assert names["checkpoint"][0]["1.num_batches_tracked"] == 11
