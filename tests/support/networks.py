"""Small versions of well-known PyTorch networks, with random weights.

Importing this skips the test module where PyTorch, torchvision or timm is missing.
"""

from functools import partial
from importlib.util import find_spec

import pytest

if not all(map(find_spec, ("torch", "torchvision", "timm"))):
    pytest.skip("this needs PyTorch, torchvision and timm", allow_module_level=True)

import torch
from torch import nn

from benchmarks.torch_networks import (
    UPSAMPLING,
    UNet,
    dcgan_generator,
    espcn,
    library,
    m5,
    randomised,
)
from benchmarks.torch_networks import main_output as main_output

models = library("torchvision").models
CLASSES = 10


def _resnet(block, **options):
    """Its widths are fixed, so the two widest stages are left out."""
    with torch.device("meta"):
        module = models.ResNet(block, [2, 1, 1, 1], **options)
    module.layer3, module.layer4 = nn.Identity(), nn.Identity()
    module.fc = nn.Linear(128 * block.expansion, CLASSES)
    return module


def _vgg():
    with torch.device("meta"):  # its own classifier has 120 million weights
        module = models.VGG(models.vgg.make_layers([8, "M", 12, 12, "M"]), init_weights=False)
    for index, sizes in {0: (12 * 7 * 7, 24), 3: (24, 24), 6: (24, CLASSES)}.items():
        module.classifier[index] = nn.Linear(*sizes)
    return module


def _mobilenet_v2():
    stages = [[1, 8, 1, 1], [4, 12, 2, 2], [3, 24, 2, 2]]
    return models.MobileNetV2(CLASSES, 0.5, stages)


def _mobilenet_v3():
    block = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [
        block(16, 3, 16, 16, True, "RE", 2),
        block(16, 3, 40, 24, False, "RE", 2),
        block(24, 5, 56, 24, True, "HS", 1),
    ]
    return models.MobileNetV3(blocks, 32, CLASSES)


def _efficientnet():
    stage = models.efficientnet.MBConvConfig
    stages = [stage(1, 3, 1, 16, 8, 1), stage(4, 3, 2, 8, 16, 2), stage(3, 5, 2, 16, 24, 2)]
    return models.EfficientNet(stages, 0.2, num_classes=CLASSES)


def _regnet():
    stages = models.regnet.BlockParams([1, 2], [16, 24], [8, 8], [1.0, 1.0], [2, 2], 0.25)
    return models.RegNet(stages, CLASSES, stem_width=8)


def _googlenet():
    parts = library("torchvision.models.googlenet")

    def inception(inputs, one, _, three, __, five, pool):  # narrow within, where it is free to be
        return parts.Inception(inputs, one, 8, three, 4, five, pool)

    blocks = [parts.BasicConv2d, inception, None]
    return parts.GoogLeNet(CLASSES, False, True, init_weights=False, blocks=blocks)


def _lraspp():
    features = _mobilenet_v3().features
    backbone = models._utils.IntermediateLayerGetter(features, {"1": "low", "4": "high"})
    return models.segmentation.LRASPP(backbone, 16, 144, 3, inter_channels=16)


def _fcn():
    resnet = _resnet(models.resnet.Bottleneck, replace_stride_with_dilation=[True] * 3)
    backbone = models._utils.IntermediateLayerGetter(resnet, {"layer2": "out"})
    return models.segmentation.FCN(backbone, models.segmentation.fcn.FCNHead(512, 3))


def _convnext():
    options = {"depths": (1, 1, 2, 1), "dims": (8, 16, 24, 32), "drop_path_rate": 0.2}
    return library("timm").models.ConvNeXt(num_classes=CLASSES, **options)


PHOTO = (3, 32, 40)
# What builds each network, and the shape of a sample.
NETWORKS = {
    "resnet": (partial(_resnet, models.resnet.BasicBlock), PHOTO),
    "resnext": (partial(_resnet, models.resnet.Bottleneck, groups=8, width_per_group=4), PHOTO),
    "vgg": (_vgg, PHOTO),
    "mobilenet_v2": (_mobilenet_v2, PHOTO),
    "mobilenet_v3": (_mobilenet_v3, PHOTO),
    "efficientnet": (_efficientnet, PHOTO),
    "regnet": (_regnet, PHOTO),
    "densenet": (partial(models.DenseNet, 6, (2, 3), 12, 2, num_classes=CLASSES), PHOTO),
    "squeezenet": (partial(models.SqueezeNet, "1_1", CLASSES), (3, 48, 50)),
    "googlenet": (_googlenet, (3, 64, 66)),
    "shufflenet": (partial(models.ShuffleNetV2, [2, 2, 1], [8, 12, 20, 24, 32], 10), (3, 64, 72)),
    "lraspp": (_lraspp, PHOTO),
    "fcn": (_fcn, PHOTO),
    "convnext": (_convnext, (3, 64, 96)),
    **{f"unet_{kind}": (partial(UNet, (6, 8, 12), kind), (3, 16, 20)) for kind in UPSAMPLING},
    "espcn": (partial(espcn, 12), (1, 10, 12)),
    "dcgan": (partial(dcgan_generator, 10, (24, 12)), (10, 1, 1)),
    "audio": (partial(m5, 8, CLASSES), (1, 12000)),
}


def network(name):
    """The module in eval mode, the same on every call, and the shape of a sample."""
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    return randomised(build().to_empty(device="cpu")).eval(), shape
