"""ONNX in, from both of PyTorch's exporters."""

import numpy as np
import pytest
from support.interop import assert_close, batch, torch_residual

import cnn

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own deprecations
SHAPE = (3, 15, 14)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def norm(kind, size, **options):
    layer = kind(size, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def network():
    """Every supported form at once, since an export by dynamo takes seconds."""
    torch.manual_seed(0)
    mean, std = torch.rand(2, 3, 1, 1) + 0.5
    inner = torch_residual(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6()))
    body = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1, bias=False), norm(nn.BatchNorm2d, 8), inner)
    projection = nn.Sequential(nn.Conv2d(6, 8, 1, 2), norm(nn.BatchNorm2d, 8))
    heads = [
        lambda x: x.view(x.size(0), -1),
        lambda x: x.view(-1, 8),
        lambda x: x.reshape(x.shape[0], x.size(1) * x.size(2) * x.size(3)),
        lambda x: x.squeeze(-1).squeeze(-1),
    ]
    means = [
        lambda x: x.mean((2, 3), keepdim=True),
        lambda x: x.mean(3).mean(2)[:, :, None, None],
        lambda x: x.flatten(2).mean(-1).view(x.size(0), 8, 1, 1),
        lambda x: functional.adaptive_max_pool2d(x, 1),
    ]
    branches = [
        nn.Sequential(Apply(pool), nn.Conv2d(8, 8, 1), Apply(head))
        for pool, head in zip(means, heads, strict=True)
    ]
    return nn.Sequential(
        Apply(lambda x: (x / 2 - mean) / std),
        nn.Conv2d(3, 6, 4, padding="same"),
        nn.SiLU(),
        norm(nn.BatchNorm2d, 6, affine=False),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        torch_residual(body, projection),
        nn.ReLU(inplace=True),
        nn.Dropout2d(),
        nn.ZeroPad2d(1),
        nn.Conv2d(8, 8, 2, dilation=2),
        nn.AvgPool2d(3, 1, 1),
        nn.LeakyReLU(0.1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        torch_residual(torch_residual(*branches[:2]), torch_residual(*branches[2:])),
        nn.Linear(8, 7, bias=False),
        norm(nn.BatchNorm1d, 7),
        nn.Dropout(),
        Apply(lambda x: x - 0.5 + 0.3 * (1 - torch.tanh(x - 0.5))),
        nn.Sigmoid(),
        nn.Linear(7, 4),
    ).eval()


def export(module, path, size, *, dynamo, free=False, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = ({0: "batch"},) if free else None
    elif free:
        options |= {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    example = (torch.from_numpy(batch(size, SHAPE)),)
    torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **options)
    return path


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"dynamo": True}),
        (2, {"dynamo": True, "free": True, "opset_version": 18}),
        (2, {"dynamo": True, "free": True, "optimize": False}),
        (1, {"dynamo": False}),
        (3, {"dynamo": False, "opset_version": 9}),
        (1, {"dynamo": False, "free": True, "opset_version": 11}),
        (2, {"dynamo": False, "free": True, "opset_version": 17, "do_constant_folding": False}),
        (1, {"dynamo": False, "free": True, "keep_initializers_as_inputs": True}),
    ],
    ids=str,
)
def test_a_network_runs_at_any_batch_size_and_fine_tunes(size, options, tmp_path):
    module = network()
    if options.get("opset_version") == 9:  # which has no ceil_mode
        module[6].ceil_mode = module[14].ceil_mode = False
    model = cnn.load(export(module, tmp_path / "net.onnx", size, **options))
    assert model.input_shape == SHAPE
    kinds = {type(leaf) for _, leaf in model._leaves()}
    assert kinds >= {cnn.SiLU, cnn.GELU, cnn.ReLU6, cnn.Normalize, cnn.AdaptiveAvgPool2d}
    for count in (1, 7, 33):
        x = batch(count, SHAPE)
        assert_close(model(x), module(torch.from_numpy(x)).detach())

    trainer, labels = cnn.Trainer(model, cnn.Adam(lr=0.02)), np.arange(len(x)) % 2
    before = model.state_dict()
    losses = [trainer.step(x, labels) for _ in range(30)]
    assert losses[-1] < 0.6 * losses[0]
    assert (model.state_dict()["2.weight"] != before["2.weight"]).any()
    model.save(tmp_path / "tuned.safetensors")
    assert_close(cnn.load(tmp_path / "tuned.safetensors")(x), model(x))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.ELU(), "Elu node '/1/Elu': this operator is not supported"),
        (nn.LogSoftmax(1), "LogSoftmax .* export the logits"),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), "Pad .* mode=reflect"),
        (nn.Hardtanh(), "Clip .* min=-1.0, max=1.0"),
        (nn.Softmax(2), "Softmax .* axis=2"),
        (Apply(lambda x: torch.cat([x, x], 1)), "Concat"),
        (Apply(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), "Mul"),
        (Apply(lambda x: x * (1.702 * x).sigmoid()), "Mul"),  # near GELU, but not GELU
        (Apply(lambda x: x / x.size(0)), "batch size"),
        (Apply(lambda x: x.view(-1, 4)), r"Reshape .* shape=\[-1, 4\]"),
        (Apply(lambda x: x[:, 1:]), "Slice .* axis 1"),
        (Apply(lambda x: x[:2]), "Slice .* axis 0"),
        (Apply(lambda x: x.mean(1)), r"ReduceMean .* axes=\[1\]"),
        (Apply(lambda x: (x, x.relu())), "2 outputs"),
        (Apply(lambda x: ((y := x.relu()).tanh() + x) + y), "Add .* skip connections that cross"),
    ],
)
def test_what_no_layer_does_is_refused_by_name(module, message, tmp_path):
    whole = nn.Sequential(nn.Conv2d(3, 4, 3), module).eval()
    path = export(whole, tmp_path / "net.onnx", 2, dynamo=False, free=True)
    with pytest.raises(ValueError, match=f"net.onnx: .*{message}"):
        cnn.load(path)


def test_a_network_exported_for_training_is_refused(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    mode = torch.onnx.TrainingMode.TRAINING
    with pytest.raises(ValueError, match=r"BatchNormalization .* model\.eval"):
        cnn.load(export(module, tmp_path / "net.onnx", 2, dynamo=False, training=mode))
