"""Whole networks in f64 and training mode, beside local PyTorch.

OPWIRE_ALL_MODELS=1 adds one network of each of torchvision's families, which takes minutes.
"""

import os

import numpy as np
import pytest
from PIL import Image

from torch_support import assert_same_training_pass, randn, torch, twins

models = pytest.importorskip("torchvision.models")
nn = torch.nn


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding="same")
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1))

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.enlarge = nn.ModuleList(
            [nn.ConvTranspose2d(16, 8, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(16, 8), block(12, 4)])
        self.head = nn.Sequential(nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1))

    def forward(self, x):
        skips = []
        for level, block in enumerate(self.down):
            x = block(nn.functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


def video_network():
    """R(2+1)D, with one block in each stage."""
    video = models.video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.BasicStem)


def convnext():
    """Two small stages, with stochastic depth."""
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.6, layer_scale=0.5, num_classes=5)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (models.resnet18, (3, 3, 33, 40)),
        (models.mobilenet_v2, (3, 3, 40, 33)),
        (video_network, (3, 3, 4, 20, 20)),
        (UNet, (2, 3, 12, 8)),
        (convnext, (8, 3, 16, 16)),
    ],
)
def test_network_matches_pytorch(client, make, shape):
    torch.manual_seed(0)
    assert_same_training_pass(*twins(make(), client), randn(*shape))


_IMAGES, _CLIPS = (2, 3, 64, 64), (2, 3, 8, 32, 32)
_NO_DOWNLOAD = {"weights_backbone": None, "aux_loss": True}
_FAMILIES = {
    "alexnet": (_IMAGES, {}),
    "vgg11_bn": (_IMAGES, {}),
    "squeezenet1_0": (_IMAGES, {}),
    "densenet121": (_IMAGES, {}),
    "googlenet": (_IMAGES, {"init_weights": False, "transform_input": True}),
    "inception_v3": ((2, 3, 299, 299), {"init_weights": False, "transform_input": True}),
    "shufflenet_v2_x0_5": (_IMAGES, {}),
    "mobilenet_v3_small": (_IMAGES, {}),
    "mnasnet0_5": (_IMAGES, {}),
    "efficientnet_b0": (_IMAGES, {}),
    "efficientnet_v2_s": (_IMAGES, {}),
    "regnet_y_400mf": (_IMAGES, {}),
    "resnext50_32x4d": (_IMAGES, {}),
    "convnext_tiny": (_IMAGES, {}),
    "fcn_resnet50": ((2, 3, 33, 33), _NO_DOWNLOAD),
    "deeplabv3_mobilenet_v3_large": (_IMAGES, _NO_DOWNLOAD),
    "lraspp_mobilenet_v3_large": (_IMAGES, {"weights_backbone": None}),
    "r3d_18": (_CLIPS, {}),
    "mc3_18": (_CLIPS, {}),
    "r2plus1d_18": (_CLIPS, {}),
    "s3d": ((1, 3, 16, 224, 224), {}),
}


@pytest.mark.skipif(not os.environ.get("OPWIRE_ALL_MODELS"), reason="set OPWIRE_ALL_MODELS=1")
@pytest.mark.parametrize("name", _FAMILIES)
def test_family_matches_pytorch(client, name):
    shape, options = _FAMILIES[name]
    torch.manual_seed(0)
    local, remote = twins(models.get_model(name, **options), client)
    for module in local.modules():
        if isinstance(module, nn.Hardsigmoid):  # PyTorch's gradient has 1/6 in f32, even in f64.
            module.forward = lambda x: nn.functional.relu6(x + 3) / 6
    assert_same_training_pass(local, remote, randn(*shape))


def test_the_example_classifies_a_photograph(server, tmp_path, capsys):
    import classify

    picture = tmp_path / "saliency.png"
    classify.main(["--server", server.address, "--out", str(picture)])
    best = {line.split("%")[1].strip() for line in capsys.readouterr().out.splitlines()[:5]}
    assert {"palace", "monastery"} <= best
    saliency = np.asarray(Image.open(picture).convert("L"), float)[:, classify.SIDE :]
    tower, sky = saliency[40:130, :110], saliency[:50, 140:]
    assert tower.mean() > 1.5 * sky.mean()
