"""A torchvision network's training step as one channel-last graph: its loss and all gradients."""

import operator
from typing import Any

import torch
import torchvision
from torch import nn

from graphs import GraphCase

NETWORKS = ("resnet50", "mobilenet_v2")
BATCH = 64
SIDE = 224
_CHANNEL_LAST = {"data_format": "NHWC"}


def make_network(name: str) -> nn.Module:
    """Without dropout, whose masks would differ between the two sides."""
    torch.manual_seed(0)
    options = {"dropout": 0.0} if name == "mobilenet_v2" else {}
    network: nn.Module = torchvision.models.get_model(name, **options)
    return network


def make_training_case(network: nn.Module, dtype: str) -> GraphCase:
    """The inputs are "images", "labels", and entries of the state_dict under their own names.

    The outputs are the loss and the new running statistics.
    """
    case = GraphCase()
    names: dict[torch.fx.Node, str] = {}
    for node in torch.fx.symbolic_trace(network).graph.nodes:
        inputs = [names[source] for source in node.all_input_nodes]
        if node.op == "placeholder":
            result = case.add_input("images", [BATCH, SIDE, SIDE, 3], dtype, has_gradient=False)
        elif node.op == "output":
            inputs.append(case.add_input("labels", [BATCH], "i64", has_gradient=False))
            [result] = case.add_node("softmax_cross_entropy", inputs, {"reduction": "mean"})
            case.outputs.insert(0, result)
        elif node.op == "call_module":
            layer = network.get_submodule(node.target)
            inputs += [
                case.add_input(key, value.shape, dtype, has_gradient=value.requires_grad)
                for key, value in layer.state_dict(prefix=f"{node.target}.", keep_vars=True).items()
                if value.is_floating_point()
            ]
            result = _add_layer(case, layer, inputs)
        elif node.target is operator.add:
            [result] = case.add_node("add", inputs)
        elif node.target is torch.flatten:
            [result] = case.add_node("reshape", inputs, {"shape": [BATCH, -1]})
        elif node.target is nn.functional.adaptive_avg_pool2d:
            result = _add_layer(case, nn.AdaptiveAvgPool2d(1), inputs)
        else:
            raise SystemExit(f"bench/networks.py has no op for {node.target}")
        names[node] = result
    return case


def _add_layer(case: GraphCase, layer: nn.Module, inputs: list[str]) -> str:
    def add(op: str, **attrs: Any) -> str:
        return case.add_node(op, inputs, attrs)[0]

    match layer:
        case nn.Conv2d(stride=stride, padding=padding, groups=groups):
            return add("conv2d", strides=stride, paddings=padding, groups=groups, **_CHANNEL_LAST)
        case nn.BatchNorm2d():
            attrs = {"is_test": False, **_CHANNEL_LAST}
            result, *statistics = case.add_node("batch_norm", inputs, attrs, count=3)
            case.outputs += statistics
            return result
        case nn.MaxPool2d(kernel_size=size, stride=stride, padding=padding):
            return add(
                "pool2d", kernel_size=size, strides=stride, paddings=padding, **_CHANNEL_LAST
            )
        case nn.AdaptiveAvgPool2d():
            return add("pool2d", pooling_type="avg", global_pooling=True, **_CHANNEL_LAST)
        case nn.Linear():
            return add("linear", transpose_weight=True)
        case nn.ReLU() | nn.ReLU6():
            return add(type(layer).__name__.lower())
        case nn.Dropout(p=0):
            return inputs[0]
    raise SystemExit(f"bench/networks.py has no op for {layer}")
