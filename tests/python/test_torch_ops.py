"""Families of ops through `remote()`, in f64 with their gradients, beside local PyTorch."""

import pytest

import opwire
from torch_support import Function, assert_same_training_pass, randn, torch, twins

nn, F = torch.nn, torch.nn.functional


def check(client, function, *inputs, **members):
    assert_same_training_pass(*twins(Function(function, **members), client), *inputs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(client):
    def function(m, x):
        planar = [layer(x) for layer in m.planar]
        return planar, m.planar[0](x[0]), m.line(x[:, :, 0]), m.solid(x[None]), m.grow(x[:, :, 0])

    planar = [
        nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(3, 1)),
        nn.Conv2d(4, 6, 3, (2, 1), padding="valid", groups=2, bias=False),
        nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode="reflect"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        nn.ConvTranspose2d(4, 6, 3, 2, padding=1, output_padding=(1, 0), groups=2, dilation=2),
    ]
    others = {"line": nn.Conv1d(4, 2, 3), "solid": nn.Conv3d(2, 3, 2, padding="same")}
    others["grow"] = nn.ConvTranspose1d(4, 2, 3, 2)
    check(client, function, randn(2, 4, 7, 6), planar=nn.ModuleList(planar), **others)


def test_pooling_and_interpolation(client):
    def function(_, x):
        windows = [(2, 2, 1), (3, 2, 1), (1, 3, 0), (2, 3, 1), (3, 3, 1), (3, 2, 0)]
        return (
            [F.max_pool2d(x, *window, ceil_mode=True) for window in windows],
            [F.avg_pool2d(x, *w, True, padding) for w in windows for padding in (False, True)],
            (F.max_pool2d(x, 2), F.max_pool2d(x[0], (3, 2), 1, 1, 2), F.avg_pool2d(x, 3, None, 1)),
            (F.max_pool1d(x[0], 2), F.avg_pool1d(x[0], 3), F.max_pool3d(x, 2), F.avg_pool3d(x, 2)),
            (F.adaptive_avg_pool2d(x, (3, None)), F.adaptive_avg_pool2d(x, 7)),
            (F.adaptive_max_pool2d(x, 2), F.adaptive_avg_pool1d(x[0], 4)),
            [F.interpolate(x, scale_factor=1.7, mode=m) for m in ("nearest", "nearest-exact")],
            [F.interpolate(x, (9, 4), mode="bilinear", align_corners=a) for a in (False, True)],
            F.interpolate(x, scale_factor=(1.5, 0.7), mode="bilinear"),
            F.interpolate(x[None], scale_factor=2, mode="trilinear"),
        )

    check(client, function, randn(2, 3, 5, 6))


def test_activations_at_their_corners(client):
    def function(m, x):
        plain = (F.relu, F.relu6, F.hardtanh, F.hardswish, F.leaky_relu, F.silu, F.gelu, F.elu)
        smooth = (F.selu, F.softplus, F.mish, torch.sigmoid, torch.tanh, torch.abs, torch.exp)
        return (
            [activation(x) for activation in (*plain, *smooth, m.prelu, m.relu6)],
            (F.gelu(x, approximate="tanh"), x.softmax(1), x.log_softmax(-1)),
            (x.clamp(-1, 3), x.clamp(min=0), x.clamp_max(1), x.clamp_min(1)),
        )

    x = torch.arange(-8, 16, dtype=torch.float64).reshape(2, 3, 4) / 2
    check(client, function, x, prelu=nn.PReLU(3), relu6=nn.ReLU6())


def test_hard_sigmoid(client):
    """PyTorch's gradient has 1/6 in f32, even in f64, so the reference is its definition."""
    x = torch.arange(-8, 8, dtype=torch.float64) / 2
    reference = Function(lambda _, x: F.relu6(x + 3) / 6)
    assert_same_training_pass(reference, opwire.torch.remote(nn.Hardsigmoid(), client), x)


def test_arithmetic_and_products(client):
    def function(_, x, y, pixels, mask):
        positive = x * x + 1
        return (
            (x + y, x - 2, 3 - x, torch.add(x, y, alpha=2), x * y, x / y, x / 4, 2 / positive, -x),
            (x**2, positive**1.5, positive.sqrt(), positive.rsqrt(), positive.log()),
            (torch.maximum(x, y), torch.minimum(x, y), x.float().double(), x * mask, mask),
            (pixels.double() / 255 * x, pixels.long() * 3 + 1, x + torch.arange(4)),
            (x.sum(), x.sum(1), x.mean(), x.mean((0, -1), keepdim=True)),
            (x.var(1), x.var(-1, unbiased=False), x.var((0, 1), correction=2, keepdim=True)),
            (x @ y, x @ x.transpose(1, 2), torch.addmm(y[:3], x[0], x[1].t(), beta=2, alpha=3)),
            F.scaled_dot_product_attention(x, x, x),
        )

    x = randn(2, 3, 4)
    check(client, function, x, randn(4, seed=1), (x.abs() * 50).byte(), x > 0)


def test_movement(client):
    def function(_, x):
        changed = x.clone()
        changed[:, 1] = x[:, 0] * 2
        changed[..., 1:3] += 1
        changed[0, 0] = 0
        return (
            (x.view(2, -1), x.flatten(1), x.permute(3, 0, -2, 1).reshape(-1), x[:1].squeeze(0)),
            (x[:, -1], x[..., 1::2], x[:, 1:-1], x.chunk(3, 1), x.split([1, 3], 1), x.unbind(0)),
            (x[:1].expand(3, -1, -1, -1), x[0, 0].repeat(2, 1, 3), x.flip(1, -1), changed),
            (torch.cat([x, x[:, :1]], 1), torch.stack([x, -x], -1), x * x.detach()),
            (F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
            (F.pad(x, (1, -1, 2, 0, 0, 1), value=3), F.pad(x, (1, 2, 0, 1), "replicate")),
        )

    check(client, function, randn(2, 4, 2, 6))


def test_normalisation_over_two_batches(client):
    layers = [
        nn.BatchNorm2d(4, momentum=0.3),
        nn.BatchNorm2d(4, momentum=None),
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.BatchNorm2d(4).eval(),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm((2, 5), bias=False),
    ]
    module = Function(
        lambda m, x: [layer(x) for layer in m.layers] + [m.layers[0](2 * x)],
        layers=nn.ModuleList(layers),
    )
    for parameter in module.parameters():
        nn.init.uniform_(parameter)
    local, remote = twins(module, client)
    for seed in range(2):
        assert_same_training_pass(local, remote, randn(3, 4, 2, 5, seed=seed) + 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_equal_seeds_give_equal_masks(client, layout):
    ops = pytest.importorskip("torchvision.ops")

    def function(m, x):
        x = m.conv(x)
        return (
            (F.dropout(x, 0.3), F.dropout(x * 2, 0.6, inplace=True), F.dropout2d(x)),
            (
                F.dropout(x.transpose(1, 3)),
                F.dropout(x, 0),
                F.dropout(x, 1),
                F.dropout(x, 1, False),
            ),
            [ops.stochastic_depth(x, 0.5, mode) for mode in ("row", "batch")],
            x + torch.randn_like(x) * torch.rand(3),
        )

    local, remote = twins(Function(function, conv=nn.Conv2d(2, 4, 1)), client)
    x = randn(8, 2, 5, 3).contiguous(memory_format=layout)
    assert_same_training_pass(local, remote, x)
    assert not torch.equal(remote(x.requires_grad_())[0][0], remote(x)[0][0])


def test_elementary_functions_extremes_and_rms_norm(client):
    def function(m, x):
        names = "sin cos tan asin acos atan sinh cosh expm1 log1p erf erfc floor ceil trunc round"
        tied = (x * 3).round() + x - x.detach()
        return (
            [getattr(torch, name)(x.tanh() * 0.9) for name in names.split()],
            (tied.amax(1), tied.amin((0, 2), keepdim=True), tied.max(), tied.min()),
            (tied.argmax(), tied.argmin(-1, keepdim=True), tied.long().argmax(1)),
            (m.norm(x), F.rms_norm(x, (4, 5), eps=0.1)),
        )

    check(client, function, randn(3, 4, 5), norm=nn.RMSNorm(5))


def assert_same_bits(client, function, *inputs):
    module = Function(function)
    actual = opwire.torch.remote(module, client)(*inputs)
    torch.testing.assert_close(actual, module(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_arithmetic_is_exact_and_wraps(client, dtype):
    def function(_, x):
        y = x.flip(0)
        return x + y, x - y, 1 - x, x + 1, x * y, -x, x**2, x**3, x.sum(), x.byte(), x.floor()

    assert_same_bits(client, function, torch.tensor([150, 1, 3, -1, 0, 70_001, 2, -150]).to(dtype))


def test_integer_sentinels_may_be_clamped(client):
    assert_same_bits(client, lambda _, x: x.clamp(0, 9), torch.tensor([2**63 - 1, 5, -(2**63)]))


def test_integers_are_exact_past_the_range_of_f64(client):
    assert_same_bits(client, lambda _, x: (x**2, x * x + 1), torch.tensor([100_000_001, 2**61 + 1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.int64])
def test_division_by_a_number_is_correctly_rounded(client, dtype):
    assert_same_bits(client, lambda _, x: (x / 41, x / 70_001), torch.arange(100).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("keys", [[300, 1], [-torch.inf, -torch.inf]])
def test_attention_with_extreme_scores(client, dtype, keys):
    inputs = (torch.tensor(x, dtype=dtype).view(-1, 1) for x in ([300], keys, [1, 2]))
    assert_same_bits(client, lambda _, *qkv: F.scaled_dot_product_attention(*qkv), *inputs)


def test_reshaping_an_empty_tensor(client):
    shapes = [(0, 0), (0, 3), (0,), (5, 0, 0), (0, 0, 2)]
    assert_same_bits(client, lambda _, x: [x.reshape(s) for s in shapes], torch.zeros(3, 0))
