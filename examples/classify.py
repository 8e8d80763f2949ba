"""Classifies a photograph with a pretrained ResNet-18 on the server, and draws its saliency map.

Run it with `./dev install torch && ./dev exec python examples/classify.py`.
"""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torchvision.models import ResNet18_Weights, resnet18
from torchvision.transforms.functional import gaussian_blur, to_pil_image

import opwire.torch
from local_server import LocalServer

MODEL = "timm/resnet18.a1_in1k"
IMAGENET = ResNet18_Weights.IMAGENET1K_V1  # For its labels and its scaling of pixels.
SIDE = 224


def classify(client: opwire.Client, photograph: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's probability, and how strongly each pixel moves the best class's score."""
    network = resnet18()
    network.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    model = opwire.torch.remote(network.eval().requires_grad_(False), client)

    image = IMAGENET.transforms(resize_size=SIDE)(photograph)[None].requires_grad_()
    scores = model(image)[0]
    scores.max().backward()
    return scores.detach().softmax(0), image.grad[0].abs().amax(0)


def draw(photograph: Image.Image, saliency: torch.Tensor) -> Image.Image:
    smooth = gaussian_blur(saliency[None], 7)
    levels = to_pil_image((smooth / smooth.quantile(0.995)).clamp(0, 1))
    picture = Image.new("RGB", (2 * SIDE, SIDE))
    picture.paste(photograph)
    picture.paste(ImageOps.colorize(levels, "black", "yellow", mid="darkred"), (SIDE, 0))
    return picture


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="default: one of scikit-learn's")
    parser.add_argument("--server", metavar="HOST:PORT", help="default: start one")
    default = Path(__file__).resolve().parents[1] / "build/saliency.png"
    parser.add_argument("--out", type=Path, default=default, help="the picture to write")
    arguments = parser.parse_args(argv)

    if arguments.photograph:
        original = ImageOps.exif_transpose(Image.open(arguments.photograph)).convert("RGB")
    else:
        original = Image.fromarray(load_sample_image("china.jpg"))
    photograph = ImageOps.fit(original, (SIDE, SIDE))
    with contextlib.ExitStack() as cleanup:
        address = arguments.server or cleanup.enter_context(LocalServer()).address
        client = cleanup.enter_context(opwire.Client(address))
        probabilities, saliency = classify(client, photograph)

    for probability, label in zip(*probabilities.topk(5), strict=True):
        print(f"{probability:6.1%}  {IMAGENET.meta['categories'][label]}")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    draw(photograph, saliency).save(arguments.out)
    print(f"picture: {arguments.out}")


if __name__ == "__main__":
    main()
