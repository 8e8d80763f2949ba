"""Runs an opwire request on PaddlePaddle's own CPU operators."""

import numpy as np
import paddle
from paddle import _C_ops as operators
from paddle.nn import functional

ALIASES = {
    "stride": "strides",
    "stride_size": "strides",
    "dilation": "dilations",
    "ksize": "kernel_size",
    "padding": "paddings",
    "pool_type": "pooling_type",
}


def run_in_paddle(op, arrays, attrs, output_grad=None):
    """Returns the outputs, and the gradients of the differentiable inputs."""
    inputs = [paddle.to_tensor(array, place="cpu") for array in arrays]
    leaves = inputs[:3]
    for leaf in leaves:
        leaf.stop_gradient = output_grad is None
    outputs = forward(op, inputs, {ALIASES.get(name, name): v for name, v in attrs.items()})
    grads = []
    if output_grad is not None:
        grads = paddle.grad(outputs[0], leaves, paddle.to_tensor(output_grad, place="cpu"))
    return [output.numpy() for output in outputs], [grad.numpy() for grad in grads]


def forward(op, inputs, attrs):
    x = inputs[0]
    if "conv" in op:
        return [convolve(op, *inputs, window=Window(x, attrs), attrs=attrs)]
    if "pool" in op:
        return pool(op, x, Window(x, attrs), attrs)
    if op == "batch_norm":
        _, scale, bias, mean, variance = inputs
        training, layout = not attrs.get("is_test", True), attrs.get("data_format", "NCHW")
        y = functional.batch_norm(x, mean, variance, scale, bias, training, data_format=layout)
        return [y, mean, variance] if training else [y]
    if op == "slice":
        return [paddle.slice(x, **attrs)]
    if op == "dropout_infer":
        mode = attrs["dropout_implementation"]
        return [operators.dropout(x, None, attrs["dropout_prob"], True, mode, 0, False)]
    return [getattr(functional, op)(x, **attrs)]


class Window:
    """Attributes as Paddle's operators spell them. They see a 1-D window as a 2-D one."""

    def __init__(self, x, attrs):
        self.rank = x.ndim - 2
        self.channel_last = attrs.get("data_format", "").endswith("C")
        axes = "DHW" if self.rank == 3 else "HW"
        self.layout = f"N{axes}C" if self.channel_last else f"NC{axes}"
        self.strides, self.dilations, self.kernel = (
            [1] * (self.rank == 1) + np.broadcast_to(attrs.get(name, 1), self.rank).tolist()
            for name in ("strides", "dilations", "kernel_size")
        )
        self.algorithm = attrs.get("padding_algorithm", "EXPLICIT")
        paddings = attrs.get("paddings", 0)
        if isinstance(paddings, str):
            self.algorithm, paddings = paddings, 0
        elif "padding_size" in attrs:
            paddings = np.reshape(attrs["padding_size"], (2, -1)).T.ravel()
        elif np.size(paddings) == 2 * x.ndim:
            pairs = np.reshape(paddings, (-1, 2))
            paddings = (pairs[1:-1] if self.channel_last else pairs[2:]).ravel()
        self.paddings = (
            [paddings] * self.rank if np.isscalar(paddings) else np.ravel(paddings).tolist()
        )
        if self.rank == 1:
            self.paddings = [0] * len(self.paddings) + self.paddings

    def widen(self, x):
        return x.unsqueeze(1 if self.channel_last else 2) if self.rank == 1 else x

    def narrow(self, y):
        return y.squeeze(1 if self.channel_last else 2) if self.rank == 1 else y


def convolve(op, x, weight, bias=None, *, window, attrs):
    groups = attrs.get("groups", 1)
    if attrs.get("fuse_relu_before_depthwise_conv"):
        x = functional.relu(x)
    if op == "depthwise_conv2d" and groups == weight.shape[0] == x.shape[window.layout.index("C")]:
        weight = weight.reshape([-1, 1, *weight.shape[2:]])
    if window.rank == 1:
        weight = weight.unsqueeze(2)
    common = (window.widen(x), weight, window.strides, window.paddings, window.algorithm)
    if op in ("conv1d", "conv2d"):
        y = operators.conv2d(*common, window.dilations, groups, window.layout)
    else:
        y = getattr(operators, op)(*common, groups, window.dilations, window.layout)
    y = window.narrow(y)
    if bias is None:
        return y
    return y + (bias if window.channel_last else bias.reshape([-1] + [1] * window.rank))


def pool(op, x, window, attrs):
    geometry = (window.kernel, window.strides, window.paddings)
    is_global, adaptive, ceil = (
        attrs.get(name, False) for name in ("global_pooling", "adaptive", "ceil_mode")
    )
    if op.startswith("max_"):
        with_index = getattr(operators, f"max_pool{window.rank}d_with_index")
        if not window.channel_last:
            return with_index(x, *geometry, is_global, adaptive, ceil)
        results = with_index(paddle.moveaxis(x, -1, 1), *geometry, is_global, adaptive, ceil)
        return [paddle.moveaxis(result, 1, -1) for result in results]
    operator = operators.pool3d if window.rank == 3 else operators.pool2d
    kind, exclusive = attrs.get("pooling_type", "max"), attrs.get("exclusive", True)
    options = (ceil, exclusive, window.layout, kind, is_global, adaptive, window.algorithm)
    return [window.narrow(operator(window.widen(x), *geometry, *options))]
