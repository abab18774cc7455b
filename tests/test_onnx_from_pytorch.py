"""ONNX in, from both of PyTorch's exporters."""

import numpy as np
import pytest
from support.interop import assert_close, batch, torch_residual
from support.networks import NETWORKS, main_output, network, randomised
from support.onnx_files import assert_same, runtime, without_metadata

import cnn

torch = pytest.importorskip("torch")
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


def chain():
    """Many forms at once, since an export by dynamo takes seconds."""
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


def export(module, path, size, shape=SHAPE, *, dynamo, free=(), **options):
    """`free` are the axes whose sizes are left free."""
    if dynamo:
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = (dict.fromkeys(free, torch.export.Dim.AUTO),) if free else None
    elif free:
        options |= {"input_names": ["x"], "dynamic_axes": {"x": {i: f"n{i}" for i in free}}}
    example = (torch.from_numpy(batch(size, shape)),)
    torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **options)
    return path


def in_pytorch(module):
    def run(x):
        found = main_output(module(torch.from_numpy(x)))
        return [y.detach() for y in (found if type(found) is tuple else [found])]

    return run


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"dynamo": True}),
        (2, {"dynamo": True, "free": [0], "optimize": False, "opset_version": 18}),
        (1, {"dynamo": False}),
        (3, {"dynamo": False, "opset_version": 9}),
        (1, {"dynamo": False, "free": [0], "opset_version": 11}),
        (2, {"dynamo": False, "free": [0], "opset_version": 17, "do_constant_folding": False}),
        (1, {"dynamo": False, "free": [0], "keep_initializers_as_inputs": True}),
    ],
    ids=str,
)
def test_a_chain_runs_at_any_batch_size_and_fine_tunes(size, options, tmp_path):
    module = chain()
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


BY_DYNAMO = ["convnext", "unet_transposed"]  # it takes seconds for each


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, False) for name in NETWORKS if name != "vgg"]  # whose pool only dynamo can write
    + [(name, True) for name in BY_DYNAMO],
)
def test_a_well_known_network_comes_in_and_goes_out_with_free_sizes(name, dynamo, tmp_path):
    module, shape = network(name)
    free = [0] if name == "dcgan" else [0, *range(2, len(shape) + 1)]
    model = cnn.load(export(module, tmp_path / "in.onnx", 2, shape, dynamo=dynamo, free=free))
    cnn.onnx.export(model, tmp_path / "out.onnx")
    x = batch(3, (shape[0], *(size + 7 * (len(free) > 1) for size in shape[1:])))
    assert_same(model, in_pytorch(module), x)
    assert_same(model, runtime(tmp_path / "out.onnx"), x)


@pytest.mark.parametrize("name", ["vgg", "shufflenet", "lraspp", "convnext", "unet_corners"])
def test_a_converted_network_goes_out_and_its_graph_comes_in(name, tmp_path):
    module, shape = network(name)
    cnn.onnx.export(cnn.from_torch(module, shape), path := tmp_path / "out.onnx")
    x = batch(2, shape)
    assert_close(runtime(path)(x)[0], in_pytorch(module)(x)[0])
    assert_same(cnn.onnx.load(without_metadata(path), shape), runtime(path), x)


class Unusual(nn.Module):
    def __init__(self, uneven):
        super().__init__()
        self.linear, self.uneven = nn.Linear(4, 3), uneven
        self.layers = nn.ModuleList(
            [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.PReLU(4), nn.PixelShuffle(2)]
        )
        self.layers += [nn.ELU(), nn.Mish(), nn.Hardswish(), nn.Hardtanh(), nn.LogSoftmax(1)]
        self.layers += [nn.ReflectionPad2d(1), nn.ReplicationPad2d((1, 0, 2, 1))]

    def forward(self, x):
        pooled = functional.adaptive_avg_pool2d(x, 1)
        found = [self.linear(pooled.squeeze()).unsqueeze(0), pooled.squeeze(-1).squeeze(-1)]
        found += [layer(x) for layer in self.layers]
        found += [functional.adaptive_avg_pool2d(x, size) for size in self.uneven]
        first, second = x.chunk(2, 1)
        found += [
            first * second,
            functional.normalize(x),
            x[:, [2, 0]],
            x[:, :1].repeat(1, 3, 1, 1),
        ]
        return (*found, x * pooled.expand_as(x), functional.pixel_unshuffle(x[:, :, :6], 2))


@pytest.mark.parametrize("dynamo", [False, True])
def test_squeezes_of_one_sample_uneven_pools_and_rarer_layers(dynamo, tmp_path):
    module = randomised(Unusual([(6, 4), (3, 7), (14, 5), (5, 3)] * dynamo)).eval()
    model = cnn.load(export(module, tmp_path / "net.onnx", 1, (4, 7, 10), dynamo=dynamo))
    x = batch(3, (4, 7, 10))
    alone = [in_pytorch(module)(sample[None]) for sample in x]
    assert_same(model, lambda _: map(np.concatenate, zip(*alone, strict=True)), x)
    pools = [one.output_size for one in model.modules() if type(one) is cnn.AdaptiveAvgPool2d]
    assert pools == [(1, 1), *module.uneven]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Apply(torch.sin), "Sin node '/1/Sin': this operator is not supported"),
        (nn.Upsample(scale_factor=2, mode="bicubic"), "Resize .* mode=cubic"),
        (Apply(lambda x: x / x.size(0)), "batch size"),
        (Apply(lambda x: x.view(-1, 4)), "must have the batch first"),
        (Apply(lambda x: x - x.mean(0)), "ReduceMean .* would mix the samples"),
    ],
)
def test_what_no_layer_does_is_refused_by_name(module, message, tmp_path):
    whole = nn.Sequential(nn.Conv2d(3, 4, 3), module).eval()
    path = export(whole, tmp_path / "net.onnx", 2, dynamo=False, free=[0])
    with pytest.raises(ValueError, match=f"net.onnx: .*{message}"):
        cnn.load(path)


def test_a_pool_that_the_exporter_fitted_to_the_image_fixes_its_size(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), Apply(lambda x: functional.avg_pool2d(x, 7)))
    model = cnn.load(export(module.eval(), tmp_path / "net.onnx", 1, (3, 7, 7), dynamo=False))
    assert_same(model, in_pytorch(module), batch(2, (3, 7, 7)))
    with pytest.raises(ValueError, match="recorded for samples of shape"):
        model(batch(2, (3, 10, 10)))


def test_a_network_exported_for_training_is_refused(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    mode = torch.onnx.TrainingMode.TRAINING
    with pytest.raises(ValueError, match=r"BatchNormalization .* model\.eval"):
        cnn.load(export(module, tmp_path / "net.onnx", 2, dynamo=False, training=mode))
