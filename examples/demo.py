"""Sends a photograph through the first layers of a pretrained ResNet-18, and back again.

Run it with `./dev demo`. It starts a server of its own, and needs no deep-learning framework.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import opwire
from local_server import LocalServer

Floats: TypeAlias = NDArray[np.float32]

MODEL = "timm/resnet18.a1_in1k"
PARAMETERS = ("conv1.weight", "bn1.weight", "bn1.bias", "bn1.running_mean", "bn1.running_var")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
SIDE = 448
CALLS = 20


def stem_graph() -> opwire.Graph:
    graph = opwire.Graph()
    image = graph.input("image")
    weight, *statistics = (graph.input(name) for name in PARAMETERS)
    x = graph.op("conv2d", [image, weight], {"strides": 2, "paddings": 3})
    x = graph.op("batch_norm", [x, *statistics])
    x = graph.op("relu", [x])
    pooling = {"pooling_type": "max", "kernel_size": 3, "strides": 2, "paddings": 1}
    graph.output(graph.op("pool2d", [x], pooling, name="features"))
    return graph


def load_photograph() -> Image.Image:
    return ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (SIDE, SIDE))


def as_batch(photograph: Image.Image) -> Floats:
    pixels = (np.asarray(photograph, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.asarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)


def run_stem(
    client: opwire.Client, image: Floats, weights: Mapping[str, Floats], calls: int = 1
) -> opwire.Result:
    """The feature maps, and the gradients of their sum. The weights travel only once."""
    graph = client.define(stem_graph())
    inputs = [image, *client.put_many(weights[name] for name in PARAMETERS)]
    ones = np.ones(client.validate(graph, inputs).outputs["features"].shape, np.float32)
    for _ in range(calls):
        result = client.run(graph, inputs, output_grads=[ones], wrt=["image", "conv1.weight"])
    return result


def draw(photograph: Image.Image, features: Floats, image_grad: Floats) -> Image.Image:
    """The photograph, an 8 by 8 grid of its feature maps, and its gradient, side by side."""
    low = features.min(axis=(1, 2), keepdims=True)
    high = np.quantile(features, 0.995, axis=(1, 2), keepdims=True)
    maps = (features - low) / np.maximum(high - low, 1e-6)
    _, height, width = maps.shape
    grid = maps.reshape(8, 8, height, width).transpose(0, 2, 1, 3).reshape(8 * height, 8 * width)
    gradient = 0.5 + image_grad.transpose(1, 2, 0) / (2 * np.quantile(abs(image_grad), 0.99))
    panels = {
        "photograph": photograph,
        "64 feature maps": _as_image(grid),
        "input gradient": _as_image(gradient),
    }

    margin, caption = 8, 32
    picture = Image.new("RGB", (3 * (SIDE + margin) + margin, SIDE + caption + margin), "white")
    pen = ImageDraw.Draw(picture)
    for column, (title, panel) in enumerate(panels.items()):
        left = margin + column * (SIDE + margin)
        pen.text((left, margin - 2), title, "black", ImageFont.load_default(18))
        picture.paste(panel.resize((SIDE, SIDE)), (left, caption))
    return picture


def _as_image(levels: Floats) -> Image.Image:
    return Image.fromarray((np.clip(levels, 0, 1) * 255).astype(np.uint8))


def print_latency(server: LocalServer) -> None:
    def mean_ms(histogram: str, **labels: str) -> float:
        seconds = server.metric(f"{histogram}_sum", **labels)
        return 1e3 * seconds / server.metric(f"{histogram}_count", **labels)

    end_to_end = mean_ms("opwire_request_duration_seconds", op="graph")
    print(f"latency from /metrics: {end_to_end:.1f} ms a call, the mean of {CALLS}")
    for phase in ("receive", "plan", "queue", "compute", "send"):
        print(f"  {phase:<8}{mean_ms('opwire_request_phase_seconds', phase=phase):6.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[1] / "build/demo.png"
    parser.add_argument("--out", type=Path, default=default, help="the picture to write")
    out = parser.parse_args().out

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    photograph = load_photograph()
    image = as_batch(photograph)
    with LocalServer() as server, opwire.Client(server.address) as client:
        result = run_stem(client, image, weights, CALLS)
        features, image_grad = result.outputs["features"], result.grads["image"]
        print(f"conv2d, batch_norm, relu and max pool of {MODEL}, on {result.device}")
        print(f"photograph {list(image.shape)} -> features {list(features.shape)}")
        weight_grad = result.grads["conv1.weight"]
        print(f"gradients: image {list(image_grad.shape)}, filter {list(weight_grad.shape)}")
        print("kernels:", *result.kernels, sep="\n  ")
        print_latency(server)

    out.parent.mkdir(parents=True, exist_ok=True)
    draw(photograph, features[0], image_grad[0]).save(out)
    print(f"picture: {out}")


if __name__ == "__main__":
    main()
