"""`from_torch` on the ways in which modules are written: each is followed exactly, or refused."""

import copy
import pickle
import random

import numpy as np
import pytest
from support.networks import library, network, randomised, torch

import cnn

nn, F = torch.nn, torch.nn.functional
SHAPE = (4, 6, 8)
X = np.random.default_rng(0).standard_normal((5, *SHAPE), np.float32)


class Net(nn.Module):
    """Runs `function(self, x)` between two convolutions, within a child called `block`."""

    class Block(nn.Module):
        def forward(self, x):
            return self.function(self, x)

    def __init__(self, function, **parts):
        super().__init__()
        self.first, self.block = nn.Conv2d(4, 4, 1), self.Block()
        self.block.function = function
        for name, part in parts.items():
            setattr(self.block, name, copy.deepcopy(part))
        torch.manual_seed(0)
        randomised(self)

    def forward(self, x):
        return self.block(self.first(x))


def assert_same_training(model, module):
    y = module(torch.from_numpy(X))
    dy = np.random.default_rng(1).standard_normal(y.shape, np.float32)
    y.backward(torch.from_numpy(dy))
    np.testing.assert_allclose(model.forward(X), y.detach(), 1e-4, 1e-5)
    model.backward(dy)
    for key, parameter in module.named_parameters():
        if parameter.grad is not None:
            np.testing.assert_allclose(model.grads[key], parameter.grad, 1e-3, 1e-3, err_msg=key)
        else:
            assert not np.any(model.grads.get(key, 0)), key
    for key, value in module.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], value, 1e-4, 1e-6, err_msg=key)


def with_teacher(self, x):
    with torch.no_grad():
        fixed = self.conv(x)
    return fixed * x


def in_place(self, x):
    y = self.conv(x)
    y += x
    self.relu(y)
    return y


def with_resting_layers(self, x):
    self.resting.eval().requires_grad_(False)
    return self.resting(x)


def with_changing_dilation(self, x):
    for step in 1, 2:
        self.conv.dilation, self.conv.padding_mode = (step, step), "zeros"
        self.conv.padding = step, step
        x = self.conv(x)
    return x


timm_layers = library("timm.layers")
PARTS = {
    "conv": nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "relu": nn.ReLU(inplace=True),
    "scale": nn.Parameter(torch.ones(4)),
    "same": timm_layers.Conv2dSame(4, 6, 3, 2),
    "norm_act": timm_layers.BatchNormAct2d(4),
    "resting": nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout()),
    "unused": nn.LSTM(3, 2),
}
FOLLOWED = {
    "no_grad": with_teacher,
    "in place": in_place,
    "shared": lambda self, x: self.conv(input=self.conv(x)),
    "bare weight": lambda self, x: x * self.scale.view(1, -1, 1, 1).sigmoid(),
    "functional": lambda self, x: F.conv2d(x, self.conv.weight, None, 2, dilation=2),
    "computed padding": lambda self, x: self.same(x),
    "counting batch norm": lambda self, x: self.norm_act(x),
    "constant first": lambda self, x: torch.arange(8.0) - x / torch.tensor(2),
    "sizes": lambda self, x: F.avg_pool2d(x, x.size()[2:]).view(x.size(0), -1) / x.shape[2],
    "sizes in torch": lambda self, x: torch.div(torch.reshape(x, (x.size(0), 4, -1)), x.size(2)),
    "types": lambda self, x: x.to(x.device, x.dtype).float().contiguous().type(torch.float32),
    "synonyms": lambda self, x: torch.concatenate([x, x.mean(axis=1, keepdims=True)], axis=1),
    "alpha": lambda self, x: torch.add(x, x.square(), alpha=3).add_(x, alpha=2),
    "addcmul": lambda self, x: torch.addcmul(x, x, x.tanh(), value=0.5),
    "repeat": lambda self, x: x.repeat(1, 2, 1, 1).repeat_interleave(2, dim=-1),
    "movedim": lambda self, x: x.movedim(1, -1).swapaxes(1, 2),
    "filled": lambda self, x: torch.cat([x, torch.ones_like(x), x.new_zeros(x.shape)], 1),
    "zeros": lambda self, x: torch.cat([x, torch.zeros(x[:, :2].shape)], 1),
    "activations": lambda self, x: F.glu(F.selu(x) + F.softsign(x) + F.logsigmoid(x), 1),
    "moments": lambda self, x: torch.mul(*torch.var_mean(x, (2, 3), unbiased=False)),
    "limits": lambda self, x: (x.clamp_max(0.5).abs() + 1).reciprocal() + x.data,
    "maximum": lambda self, x: torch.max(x, 1, keepdim=True)[0] + x.min(dim=1).values[:, None],
    "constant limit": lambda self, x: torch.max(x, torch.tensor(1)).to(x),
    "local response": lambda self, x: nn.LocalResponseNorm(3, 0.5)(x),
    "eval in forward": with_resting_layers,
    "changed settings": with_changing_dilation,
    "loop over a weight": lambda self, x: sum(w * x**n for n, w in enumerate(self.scale, 1)),
    "norms": lambda self, x: torch.norm(x, dim=1) + x.norm(torch.inf, 1) * x.new_ones(1),
    "linalg": lambda self, x: torch.linalg.norm(x, dim=1) + torch.linalg.vector_norm(x, 3, 1),
    "norms of zero": lambda self, x: (x - x).norm(dim=1) + (x - x).norm(3, 1) + (x - x).std(1),
    "matrix and vector": lambda self, x: x @ x[:, :, 0, :, None].softmax(2),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_form_is_followed(name):
    module = Net(FOLLOWED[name], **PARTS)
    model = cnn.from_torch(module, SHAPE)
    assert_same_training(model, module)
    wider = torch.from_numpy(X).repeat(1, 1, 2, 1)
    np.testing.assert_allclose(model(wider.numpy()), module.eval()(wider).detach(), 1e-4, 1e-5)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, dy: -dy)


def counting(self, x):
    self.norm.num_batches_tracked.add_(1)
    return x


def changed_without_gradient(self, x):
    with torch.no_grad():
        x.relu_()
    return x


REFUSED = {
    "torch.fft.fft2 is not supported": lambda self, x: torch.fft.fft2(x),
    "Tensor.cumsum is not supported": lambda self, x: x.cumsum(1),
    "torch.batch_norm is not": lambda self, x: torch.batch_norm(x, *[None] * 4, True, 0, 1, False),
    "div is not supported with": lambda self, x: torch.div(x, 2, rounding_mode="floor"),
    "'bicubic'": lambda self, x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "branch on a tensor's values": lambda self, x: x if x[:, 0, 0, 0] > 0 else -x,
    "give expand its sizes as one tuple": lambda self, x: torch.ones(8).expand(x.size(0), 4, 6, 8),
    "mix the samples": lambda self, x: x - x.mean(0),
    "cannot become float16": lambda self, x: x.to(torch.float16),
    "draws random numbers": lambda self, x: x + torch.randn(8),
    "torch.rand is not": lambda self, x: x * torch.rand((x.shape[0], 1, 1, 1)).floor(),
    "as one tuple": lambda self, x: x + torch.zeros(x.size(0), 1, 6, 8),
    "Block draws random numbers": lambda self, x: x if random.random() < 0.5 else -x,
    "Reverse has a backward of its own": lambda self, x: Reverse.apply(x),
    "changes a buffer in place": counting,
    "in place under no_grad": changed_without_gradient,
    "change a weight in place": lambda self, x: x + self.norm.running_mean.mul_(2).sum(),
    "without running statistics": lambda self, x: self.untracked(x),
    "not a computed tensor": lambda self, x: self.normed(x),
    "product of matrices": lambda self, x: x @ x.transpose(2, 3),
    "NumPy cannot": lambda self, x: np.sin(x.numpy()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_gives_the_name_and_the_place(message):
    normed = nn.utils.parametrize.register_parametrization(nn.Conv2d(4, 4, 1), "weight", nn.Tanh())
    untracked = nn.BatchNorm2d(4, track_running_stats=False)
    module = Net(REFUSED[message], norm=nn.BatchNorm2d(4), untracked=untracked, normed=normed)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=r"^layer block") as refusal:
        cnn.from_torch(module, SHAPE)
    assert message in str(refusal.value).splitlines()[0]  # the next quotes the table above
    assert f"{__file__}, line" in str(refusal.value)
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_modules_that_hide_their_work_are_refused():
    hooked = nn.Conv2d(4, 4, 1)
    hooked.register_full_backward_hook(lambda *_: None)
    for message, part in {
        "layer 0 has a backward hook": hooked,
        "layer 0 computes its weight": nn.utils.weight_norm(nn.Conv2d(4, 4, 1)),
        "layer 0 is compiled": torch.jit.trace(nn.ReLU(), torch.ones(1)),
        "0.weight is not a tensor with values": nn.LazyConv2d(4, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            cnn.from_torch(nn.Sequential(part), SHAPE)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not OrderedDict"):
        cnn.from_torch(hooked.state_dict(), SHAPE)


def test_the_module_is_left_untouched():
    def remembering(self, x):
        self.seen.append(x)
        return self.norm(x)

    module = Net(remembering, norm=nn.BatchNorm2d(4), seen=[]).eval()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    cnn.Trainer(cnn.from_torch(module, SHAPE), cnn.SGD(lr=0.1), cnn.MSELoss()).step(X, X)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.block.seen == []
    assert not any(part.training or "forward" in vars(part) for part in module.modules())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, timm_layers.BatchNormAct2d])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("measures", [False, True])
def test_frozen_weights_and_frozen_statistics_are_kept_apart(norm, learns, measures):
    module = Net(lambda self, x: self.drop(self.norm(x)), norm=norm(4), drop=nn.Dropout())
    module.first.bias.requires_grad = False
    module.block.norm.requires_grad_(learns).train(measures)
    module.block.drop.eval()
    model = cnn.from_torch(module, SHAPE)
    assert_same_training(model, module)
    assert model.grads.keys() == {k for k, p in module.named_parameters() if p.requires_grad}


def test_a_train_method_that_freezes_statistics_is_obeyed():
    class Freezing(Net):
        def train(self, mode=True):
            super().train(mode)
            self.block.norm.eval()
            return self

    module = Freezing(lambda self, x: self.norm(x), norm=nn.BatchNorm2d(4))
    assert_same_training(cnn.from_torch(module, SHAPE), module.train())


def test_a_count_in_an_attribute_is_refused_and_a_remembered_number_is_not():
    def fading_in(self, x):
        self.steps += self.training
        return x * min(1, self.steps / 10)

    def remembering(self, x):
        self.steps = x.ndim
        return x

    with pytest.raises(ValueError, match=r"cannot count in block\.steps"):
        cnn.from_torch(Net(fading_in, steps=0), SHAPE)
    assert cnn.from_torch(Net(remembering, steps=0), SHAPE)(X).shape == X.shape


@pytest.mark.parametrize("name", ["classes", "seed", "task"])
def test_a_layer_may_be_named_as_an_attribute_of_models_is(tmp_path, name):
    module = nn.Sequential()
    module.add_module(name, nn.Conv2d(4, 2, 1))
    cnn.from_torch(module, SHAPE).save(path := tmp_path / "model.safetensors")
    np.testing.assert_allclose(cnn.load(path)(X), module(torch.tensor(X)).detach(), 1e-4, 1e-5)


def hand_written_drop_path(self, x):
    if not self.training:
        return x
    return x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.75).div_(0.75)


@pytest.mark.parametrize(
    ("function", "together"),
    [
        (lambda self, x: self.timm(x), (1, 2, 3)),
        (lambda self, x: self.torchvision(x), (1, 2, 3)),
        (hand_written_drop_path, (1, 2, 3)),
        (lambda self, x: F.dropout2d(x, 0.25, self.training), (2, 3)),
        (lambda self, x: self.dropout(x), ()),
    ],
)
def test_dropout_and_stochastic_depth_drop_in_training_only(function, together):
    depth = library("torchvision").ops.StochasticDepth(0.25, "row")
    parts = {"timm": timm_layers.DropPath(0.25), "dropout": nn.Dropout(0.25), "torchvision": depth}
    model, x = cnn.from_torch(Net(function, **parts).eval(), SHAPE), np.tile(X, (200, 1, 1, 1))
    y = model.forward(x)
    kept = (y != 0).all(together, keepdims=True)
    assert 0.68 < kept.mean() < 0.82
    np.testing.assert_allclose(y, model(x) * kept / 0.75, 1e-5, 1e-6)


def test_tied_weights_forward_hooks_and_a_lone_layer():
    module = Net(lambda self, x: self.conv(x), conv=nn.Conv2d(4, 4, 1))
    module.block.conv.weight = module.first.weight
    module.first.register_forward_hook(lambda layer, inputs, output: output.tanh())
    assert_same_training(cnn.from_torch(module, SHAPE), module)
    lone = nn.BatchNorm2d(4)
    assert_same_training(cnn.from_torch(lone, SHAPE), lone)


def test_several_inputs_and_outputs_that_differ_by_mode():
    class Pair(nn.Module):
        def forward(self, a, b):
            return {"out": a + b, "aux": a * b if self.training else None}

    model = cnn.from_torch(Pair(), (SHAPE, SHAPE))
    np.testing.assert_array_equal(model(X, 2 * X), X + 2 * X)
    np.testing.assert_array_equal(model.forward(X, X), (X + X, X * X))


def test_a_shape_with_its_batch_axis_is_pointed_out():
    with pytest.raises(ValueError, match=r"leave out the batch axis: \(4, 6, 8\)"):
        cnn.from_torch(nn.Conv2d(4, 4, 1), (1, *SHAPE))


def test_a_size_that_the_module_fixes_is_refused_at_other_sizes():
    model = cnn.from_torch(Net(lambda self, x: x.relu() if x.shape[2] > 4 else x), SHAPE)
    assert model(X[:, :, :5]).min() == 0
    with pytest.raises(ValueError, match="recorded for samples of shape"):
        model(X[:, :, :4])


def test_a_constant_made_from_a_size_fixes_that_size_alone():
    module = Net(lambda self, x: x + torch.linspace(0, 1, x.size(3)) * x.size(3))
    model = cnn.from_torch(module, SHAPE)
    lower = X[:, :, :3]
    np.testing.assert_allclose(model(lower), module(torch.tensor(lower)).detach(), 1e-4, 1e-5)
    with pytest.raises(ValueError, match="recorded for samples of shape"):
        model(X[..., :1])


def test_the_result_is_a_model_like_any_other():
    module, shape = network("resnet")
    model = pickle.loads(pickle.dumps(cnn.from_torch(module, shape)))
    assert b"torch" not in pickle.dumps(model)
    assert isinstance(model.layer1[0].conv1, cnn.Conv2d)
    model.frozen, model.fc = True, cnn.Linear(128, 3)
    x = np.ones((2, *shape), np.float32)
    assert model.activations(x, "layer2").shape == (2, 128, 4, 5)
    model.backward(model.forward(x))
    assert model.grads.keys() == {"fc.weight", "fc.bias"}


def test_a_layer_that_forward_changes_is_saved_with_the_change(tmp_path):
    module = Net(
        lambda *given: with_resting_layers(*given) + with_changing_dilation(*given), **PARTS
    )
    cnn.from_torch(module, SHAPE).save(path := tmp_path / "model.safetensors")
    assert_same_training(cnn.load(path), module)


@pytest.mark.parametrize("name", ["empty", "looped.2", "twice.1"])
def test_a_new_layer_that_would_never_run_is_refused(name):
    def forward(self, x):
        for layer in self.looped:
            x = layer(x)
        return self.empty(self.twice(x))

    looped, twice = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()), nn.Sequential(*[nn.Tanh()] * 2)
    model = cnn.from_torch(Net(forward, looped=looped, empty=nn.Sequential(), twice=twice), SHAPE)
    model.block.looped = cnn.ModuleList([cnn.Conv2d(4, 3, 1), cnn.Sequential(cnn.Tanh())])
    assert model(X).shape[1] == 3
    model.set_submodule(f"block.{name}", cnn.Sigmoid())
    with pytest.raises(ValueError, match=f"layer block.{name} would never run"):
        model(X)
