"""Bring in ResNet-18 with its published ImageNet weights, and match PyTorch's logits.

Needs: pip install ".[onnx]" torch onnxscript huggingface-hub. It downloads 47 MB, and writes
resnet18.onnx and resnet18.onnx.data in the current folder.
"""

from collections import OrderedDict

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import cnn


class Block(nn.Module):
    """The attribute names are those of the published weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


network = nn.Sequential(
    OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(Block(64, 64), Block(64, 64)),
        layer2=nn.Sequential(Block(64, 128), Block(128, 128)),
        layer3=nn.Sequential(Block(128, 256), Block(256, 256)),
        layer4=nn.Sequential(Block(256, 512), Block(512, 512)),
        mean=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, 1000),
    )
).eval()
network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))

x = torch.randn(4, 3, 224, 224, generator=torch.Generator().manual_seed(0))
free_batch = [{0: "batch"}]
torch.onnx.export(
    network, (x,), "resnet18.onnx", input_names=["x"], dynamic_shapes=free_batch, verbose=False
)

model = cnn.load("resnet18.onnx")
logits, expected = model(x.numpy()), network(x).detach().numpy()
error = np.abs(logits - expected).max() / np.abs(expected).max()
print(f"the logits differ from PyTorch's by {error:.1e} of the largest")
assert error < 1e-4
