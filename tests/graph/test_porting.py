"""The idioms of PyTorch code, each run as it is written with both libraries."""

import numpy as np
import pytest
from support import porting
from support.cases import make_case
from support.checks import assert_all_close, assert_same_bits, passes

import cnn

IDIOMS = """
x.view(-1, x.size(1) * x.size(2) * x.size(3))
x.view(x.data.size()[:2] + (-1,))
x.mean(axis=[-1, -2], keepdims=True)
torch.concatenate([torch.max(x, dim=1, keepdim=True)[0], x.min(1).values.unsqueeze(1)], axis=1)
torch.stack(x.unbind(1)[::-1], dim=2)
torch.mul(*x.split(split_size=2, dim=1)) - torch.split(x, [2, 2], 1)[1]
x[:, None, -1, ..., 1:-1] / x.size(1) ** 0.5
(x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True)
x.var(dim=1, unbiased=False) + x.norm(p=1, dim=1)
2 ** x.clamp_max(1) + (x.abs() + 1).reciprocal()
torch.clamp(x, min=x.mean(1, keepdim=True), max=torch.ones_like(x) * 9)
x[:, :1].repeat(1, 3, 1, 2)
torch.cat([x, torch.zeros_like(x), x.new_zeros(x.size(0), 2, 6, 6)], 1)
x - torch.tensor([1.0, 2, 3, 4], device=x.device).view(4, 1).unsqueeze(2).to(x.dtype)
x * torch.arange(6) + torch.linspace(0, 5, x.size(3)).repeat(4, 6, 1)
x.detach() * x
F.avg_pool2d(x, x.size()[2:]).squeeze(-1).squeeze(-1)
F.interpolate(x, scale_factor=0.7, mode="area")
F.interpolate(x[:, :, ::2, 1:], size=x.shape[2:], mode="bilinear")
F.pad(x, (-1, 2, 1, -2), "replicate")
F.glu(x, 1)
F.normalize(x.flatten(1)) + F.normalize(x, 1, 2).flatten(1)
F.cosine_similarity(x, x.tanh()) + F.pairwise_distance(x, x.tanh()).sum(1, True)
F.layer_norm(x, x.shape[1:]) + F.layer_norm(x, (6, 6)) + F.instance_norm(x)
F.conv2d(x, self.conv.weight, self.conv.bias, 1, self.conv.padding) * self.conv(x)
sum(share * part for share, part in zip(self.gain.softmax(0), x.unbind(1)))
x * self.gain.view(1, -1, 1, 1) + self.gain[:, None, None] + self.gain[0]
torch.cat([self.gain.view(1, 4, 1, 1).repeat(x.size(0), 1, 1, 6), x], 2)
x.abs().pow(self.gain[0].abs())
x + torch.arange(36.0).view(6, 6).transpose(0, 1) + torch.arange(12.0).view(2, 6).max(0)[0]
x * torch.arange(24.0).view(6, 4).std(1) - torch.arange(12.0).view(6, 2).sum(dim=1, keepdim=True)
torch.cat([x, torch.linspace(-1, 1, 6).expand(x.size(0), 1, 6, 6).to(x)], 1)
torch.cat([x, torch.arange(6.0).repeat(x.size(0), 1, 6, 1)], 1)
torch.min(x, torch.tensor(0.5)) + torch.max(x, torch.ones(6))
F.selu(x) + F.softsign(x) + F.logsigmoid(x)
x.repeat_interleave(2, dim=2).movedim(1, -1).cpu()
F.local_response_norm(x, 3, 0.5) + F.local_response_norm(x, 2, 1, 0.5, 2)
"""
MEMBERS = {"conv": "nn.Conv2d(4, 3, 3)", "gain": "nn.Parameter(torch.rand(4))"}


@pytest.mark.parametrize("text", IDIOMS.strip().splitlines())
def test_an_idiom_gives_what_pytorch_does_and_is_saved(torch, tmp_path, text):
    from support import twin

    model, x, dy = make_case(porting.expression(text, **MEMBERS), (3, 4, 6, 6))
    results = passes(model, x, dy)
    assert_all_close(results, twin.passes(model, x, dy), 3e-5, floor=1)
    model.save(tmp_path / "model.safetensors")
    assert_same_bits(passes(cnn.load(tmp_path / "model.safetensors"), x, dy), results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + torch.randn_like(x)", "would never change"),
        ("x + F.group_norm(self.gain.view(2, 2), 2).sum()", "not on weights"),
        ("torch.stack([x, x]).sum(0)", "stack along dim=0.*dim=1"),
        ("x.repeat(2, 1, 1, 1)", "1 for a batch"),
        ("[sample for sample in x]", "mix the samples"),
        ("x * torch.ones(6, dtype='int64')", "cannot become int64"),
        ("nn.init.zeros_(self.gain)", "cannot change a weight"),
    ],
)
def test_what_would_differ_is_refused_with_its_line(text, message):
    with pytest.raises(cnn.TraceError, match=rf"(?s){message}.*<written>, line 8"):
        porting.expression(text, **MEMBERS).graph((4, 6, 6))


def test_what_is_left_of_pytorch_in_a_port_is_named(torch):
    class Net(cnn.Module):
        def forward(self, x):
            return self.left(x)

    for left in torch.relu, torch.nn.Conv2d(4, 4, 1), torch.nn.functional.silu:
        (model := Net()).left = left
        with pytest.raises(cnn.TraceError, match=r"(?s)PyTorch cannot.*from_torch.*self\.left"):
            model.graph((4, 6, 6))
    with pytest.raises(TypeError, match=r"not ReLU\(\): that is PyTorch's"):
        cnn.Sequential(torch.nn.ReLU())


@pytest.mark.parametrize(
    "call",
    [
        "constant_(w, 0.5)",
        "ones_(w.data)",
        "uniform_(w, -1, 3)",
        "normal_(w, 1, 0.1)",
        "trunc_normal_(w, 0, 1, -0.5, 1)",
        "kaiming_normal_(w, mode='fan_out', nonlinearity='relu')",
        "kaiming_uniform_(w, a=5**0.5)",
        "xavier_normal_(w, gain=nn.init.calculate_gain('tanh'))",
        "xavier_uniform_(w)",
        "w.data.normal_(1, 0.1)",
        "w.data.uniform_(-1, 3)",
        "w.data.zero_()",
        "w.data.fill_(2)",
        "w.data.copy_(torch.ones(5))",
        "w.data = torch.ones(128, 32, 5, 5)",
    ],
)
@pytest.mark.parametrize("weight", ["layer.weight", "layer.get_parameter('weight')"])
def test_an_initialiser_draws_from_pytorchs_distribution(torch, call, weight):
    call = call if call.startswith("w.") else f"nn.init.{call}"
    text = f"layer = nn.Conv2d(32, 128, 5); w = {weight}; {call}"
    ours = porting.classes(text)["layer"].weight
    text = text.replace(weight, "layer.weight")
    theirs = porting.classes(text, torch)["layer"].weight.detach().numpy()
    shares = [0.05, 0.25, 0.5, 0.75, 0.95]
    np.testing.assert_allclose(
        *(np.quantile(w, shares) for w in (ours, theirs)), 0, theirs.std() / 10
    )


def test_an_initialiser_reaches_a_model_that_has_run_but_not_through_a_part_of_a_weight():
    layer, x = cnn.Linear(3, 3), np.ones((1, 3))
    layer(x)
    cnn.init.ones_(layer.weight)
    for part in layer.weight[0], layer.weight.T:
        with pytest.raises(ValueError, match="read-only"):
            cnn.init.zeros_(part)
    assert layer(x).tolist() == [[3, 3, 3]]
    assert not layer.weight.data.zero_().any()
    assert cnn.init.ones_(x) is x


def test_a_weight_that_requires_no_gradient_does_not_learn():
    members = [f"self.{name} = {value}" for name, value in MEMBERS.items()]
    members += ["self.gain.requires_grad = False", "self.conv.bias.requires_grad_(False)"]
    model = porting.module(porting.source(["return self.conv(x) * self.gain[0]"], members))
    model.backward(model.forward(np.ones((1, 4, 3, 3), np.float32)))
    assert model.grads.keys() == {"conv.weight"} and not model.conv.bias.requires_grad


@pytest.mark.parametrize("line", ["task = 'seg'", "seed = nn.ReLU()", "input_shape = nn.ReLU()"])
def test_an_attribute_that_every_model_has_cannot_be_put_to_other_use(line):
    with pytest.raises(AttributeError, match="another name"):
        porting.module(porting.source(["return x"], [f"self.{line}"]))


def test_draws_in_a_constructor_and_in_apply_follow_the_seed():
    class Net(cnn.Module):
        def __init__(self, seed):
            super().__init__(seed=seed)
            self.a, self.b = cnn.Parameter(cnn.randn(5)), cnn.Parameter(cnn.zeros(5))
            self.inner = cnn.Sequential(cnn.Linear(5, 1, bias=False))
            cnn.init.normal_(self.b)

    def drawn(seed):
        visited = []
        model = Net(seed).apply(visited.append)
        assert visited == [model.inner[0], model.inner, model]
        model.apply(lambda one: isinstance(one, cnn.Linear) and cnn.init.normal_(one.weight))
        return np.concatenate([*model.state_dict().values()], axis=None).tolist()

    assert drawn(0) == drawn(0)
    assert len({*drawn(0), *drawn(1), *drawn(None), *drawn(None)}) == 4 * 15
