"""`Module` as users meet it: its tree, its traces, its parts and its file."""

import copy
import inspect
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
from support.checks import assert_all_close, assert_close, assert_same_bits, passes

import cnn
import cnn.functional as F
from cnn.models.module import Traced
from cnn.models.specs import rebuild_network
from cnn.run import runner

rng = np.random.default_rng(0)


def images(count=4, channels=3, height=8, width=8):
    return rng.standard_normal((count, channels, height, width)).astype(np.float32)


def module(forward, **attributes):
    made = type("Net", (cnn.Module,), {"forward": forward})(seed=0)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


class Block(cnn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = cnn.Conv2d(channels, channels, 3, padding=1)
        self.norm = cnn.BatchNorm2d(channels)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return F.relu(y, inplace=True)


class Net(cnn.Module):
    def __init__(self, **options):
        super().__init__(**options)
        self.stem = cnn.Sequential(cnn.Conv2d(None, 5, 3), cnn.ReLU(inplace=True))
        self.blocks = cnn.ModuleList([Block(5), Block(5)])
        self.head = cnn.Linear(None, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        x = F.avg_pool2d(x, x.shape[2:]).view(x.size(0), -1)
        return self.head(F.dropout(x, 0.25, self.training))


@pytest.fixture
def net():
    return Net(input_shape=(3, 8, 8), seed=0)


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        model.save(tmp_path / "model.safetensors")
        return cnn.load(tmp_path / "model.safetensors")

    return reload


def test_a_module_gives_the_bits_of_the_same_sequential(net):
    def block():
        body = cnn.Sequential(cnn.Conv2d(5, 5, 3, padding=1), cnn.BatchNorm2d(5))
        return cnn.Residual(body), cnn.ReLU()

    layers = cnn.Conv2d(3, 5, 3), cnn.ReLU(), *block(), *block(), cnn.AvgPool2d(6), cnn.Flatten()
    chain, x = cnn.Sequential(*layers, cnn.Linear(5, 2)), images()
    chain.load_state_dict(dict(zip(chain.state_dict(), net.state_dict().values(), strict=True)))
    np.testing.assert_array_equal(net(x), chain(x))


def test_the_seed_fixes_weights_and_masks_and_copies_keep_them(net):
    x = images()
    others = Net(seed=0), copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    expected = net.forward(x)
    for other in others:
        np.testing.assert_array_equal(other.forward(x), expected)
    assert (net.forward(x) != expected).any()


def test_summary_and_repr_show_the_tree(net):
    rows = [line.split() for line in net.summary().splitlines()]
    assert rows[5:7] == [
        ["blocks.0", "Block", "5×6×6"],
        ["blocks.0.conv", "Conv2d(5,", "5,", "3,", "padding=1)", "5×6×6", "230", "16,200"],
    ]
    assert rows[-1] == ["total", "632", "42,140"]
    assert "\n  (blocks): ModuleList(\n    (0): Block(\n      (conv): Conv2d(5" in repr(net)


def test_forward_is_traced_once_and_again_after_an_assignment():
    def forward(self, x):
        self.calls.append(x.ndim)
        return F.leaky_relu(x, self.slope)

    inner = module(forward, calls=[], slope=0.5)
    model, x = cnn.Sequential(inner), -np.ones((2, 3), np.float32)
    assert [model(x)[0, 0] for _ in range(3)] == [-0.5] * 3
    assert inner.calls == [2]
    other = copy.copy(inner)
    other.slope = 2
    assert (inner(x)[0, 0], other(x)[0, 0]) == (-0.5, -2)
    inner.slope = 0.25
    assert model(x)[0, 0] == model.forward(x)[0, 0] == -0.25


def test_an_array_that_was_traced_cannot_change_unseen():
    model = module(lambda self, x: x * self.gains, gains=np.ones(3))
    model(np.ones((2, 3)))
    with pytest.raises(ValueError, match="read-only"):
        model.gains[0] = 2
    model.gains = np.array([2, 1, 1])
    assert model(np.ones((2, 3)))[0].tolist() == [2, 1, 1]


def test_a_changed_list_of_layers_is_traced_again(net):
    x = images()
    before = net(x)
    net.blocks.append(Block(5))
    assert (net(x) != before).all()
    assert "blocks.2.conv.weight" in net.state_dict()


def test_shared_weights_add_their_gradients_and_are_updated_once():
    layer, x = cnn.Linear(3, 3, bias=False), rng.standard_normal((4, 3))
    model, weight, dy = cnn.Sequential(layer, layer), layer.weight, np.ones((4, 3))
    expected = dy.T @ (x @ weight.T) + (dy @ weight).T @ x
    assert_all_close({"0.weight": passes(model, x, dy)["0.weight"]}, {"0.weight": expected})
    assert list(model.grads) == ["0.weight"]
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    cnn.SGD(lr=0.5).step(model)
    assert_close(layer.weight, weight - 0.5 * expected)


def test_several_inputs_and_outputs_are_arguments_and_tuples():
    model = module(lambda self, a, b, unused: (a + b, F.relu(a)), spare=cnn.Linear(2, 2))
    a, b, c = rng.standard_normal((3, 4, 5)).astype(np.float32)
    for outputs in model(a, b, c), model.forward(a, b, unused=c):
        np.testing.assert_array_equal(outputs, (a + b, np.maximum(a, 0)))
    assert_close(model.backward((b, c)), (b + c * (a > 0), b, 0 * c))
    assert_close(model.backward((None, c))[1], 0 * c)
    assert model.grads == {}
    with pytest.raises(ValueError, match="4 and 3 and 4 samples"):
        model(a, b[:3], c)


def test_a_step_sums_the_losses_of_several_outputs():
    def forward(self, a, b):
        return self.first(a + b), self.second(b), self.unused(a)

    layers = {name: cnn.Linear(5, 3) for name in ("first", "second", "unused")}
    model, loss = module(forward, **layers), cnn.CrossEntropyLoss()
    by_hand, inputs = copy.deepcopy(model), tuple(rng.standard_normal((2, 4, 5)))
    targets = np.array([0, 1, 2, 0]), np.array([2, 2, 1, 1]), None
    values, gradients = zip(*map(loss, by_hand.forward(*inputs), targets[:2]), strict=True)
    by_hand.backward((*gradients, None))
    cnn.SGD(lr=1).step(by_hand)
    trainer = cnn.Trainer(model, cnn.SGD(lr=1), loss)
    assert trainer.step(inputs, targets) == pytest.approx(sum(values))
    assert_all_close(model.state_dict(), by_hand.state_dict())


def test_a_loss_of_your_own_gets_all_outputs():
    class Together(cnn.Loss):
        def compute(self, output, target):
            gap = output[0] - output[1]
            return (target * gap**2).sum() / 2, (target * gap, -target * gap)

    model = module(lambda self, a, b: (self.tower(a), self.tower(b)), tower=cnn.Linear(5, 3))
    (a, b), weights, before = rng.standard_normal((2, 4, 5)), np.ones((4, 1)), model.tower.weight
    cnn.Trainer(model, cnn.SGD(lr=0.1), Together()).step((a, b), weights)
    assert_close(model.tower.weight, before - 0.1 * before @ (a - b).T @ (a - b))


def test_only_the_last_forward_pass_has_a_backward_pass(net):
    first, second = net.forward(images()), net.forward(images())
    net.backward(second)
    with pytest.raises(RuntimeError, match="only the last of several forward passes"):
        net.backward(first)


def test_a_state_without_batch_counts_loads(net):
    state = {k: v for k, v in Net(input_shape=(3, 8, 8)).state_dict().items() if v.ndim}
    net.load_state_dict(state)
    assert_same_bits({key: net.state_dict()[key] for key in state}, state)


def test_statistics_and_weights_freeze_apart(net, reloaded):
    net.get_parameter("blocks.0.norm.running_mean").frozen = True
    net.get_parameter("blocks.1.norm.weight").frozen = True
    for model in net, reloaded(net):
        model.backward(model.forward(images()))
        assert not model.blocks[0].norm.running_mean.any()
        assert model.blocks[1].norm.running_mean.all()
        assert "blocks.0.norm.weight" in model.grads and "blocks.1.norm.weight" not in model.grads
    assert "blocks.0.norm.weight" in cnn.check_gradients(net, images())


@pytest.mark.parametrize("name", ["stem.0", "stem", "blocks.0"])
def test_parts_and_activations_go_by_name(net, reloaded, name):
    x = images(height=9)
    for model in net, reloaded(net):
        middle = model.activations(x, name)
        assert_close(model.up_to(name)(x), middle)
        assert_close(model.from_after(name)(middle), net(x))
    assert (middle.min() < 0) == (name == "stem.0")
    with pytest.raises(ValueError, match="also reads what came before"):
        net.from_after("blocks.0.conv")


def test_a_saved_module_needs_no_class_and_takes_any_size(net, reloaded):
    loaded = reloaded(reloaded(net))
    assert type(loaded) is Traced and loaded.summary() == net.summary()
    loaded.load_random_state(net.random_state())
    for x in images(), images(2, 3, 5, 11):
        dy = np.ones((len(x), 2))
        assert_same_bits(passes(loaded, x, dy), passes(net, x, dy))


def test_layers_of_a_loaded_module_can_be_replaced(net, reloaded):
    loaded, x = reloaded(net), images()
    for model in net, loaded:
        model.head, model.blocks[1] = cnn.Identity(), cnn.Tanh()
    assert loaded(x).shape == (4, 5)
    np.testing.assert_array_equal(loaded(x), net(x))


def test_a_size_that_python_fixed_is_refused_by_name(reloaded):
    model = module(lambda self, x: F.relu(x) if x.size(2) > 6 else F.tanh(x))
    model.build((3, 8, 8))
    loaded, tall, low = reloaded(model), images(height=20), images(height=6)
    np.testing.assert_array_equal(loaded(tall), np.maximum(tall, 0))
    assert_close(model(low), np.tanh(low))
    with pytest.raises(ValueError, match=r"shape \(3, 8, 8\).*\(3, 6, 8\) does not fit"):
        loaded(low)


def test_names_sharing_and_modules_survive_in_a_saved_sequential(reloaded):
    shared = cnn.Conv2d(3, 3, 1)
    layers = OrderedDict(first=shared, block=Block(3), again=shared)
    model, x = cnn.Sequential(layers, input_shape=(3, 8, 8)), images()
    loaded = reloaded(model)
    assert loaded.get_parameter("first.weight") is loaded.get_parameter("again.weight")
    np.testing.assert_array_equal(loaded[1:](x), model[1:](x))


def test_a_built_in_layer_may_get_a_forward_of_its_own(reloaded):
    class Rectified(cnn.Conv2d):
        def forward(self, x):
            return F.relu(super().forward(x))

    model, x = cnn.Sequential(Rectified(3, 4, 3), input_shape=(3, 8, 8)), images()
    plain = cnn.Sequential(cnn.Conv2d(3, 4, 3), cnn.ReLU())
    plain.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(reloaded(model)(x), plain(x))


def test_a_residual_keeps_its_input_from_a_body_that_works_in_place():
    x = images()
    np.testing.assert_array_equal(cnn.Residual(cnn.ReLU(inplace=True))(x), x + np.maximum(x, 0))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x if x.sum(1) > 0 else -x, "branch on a tensor's values"),
        (lambda self, x: np.exp(x), "NumPy cannot"),
        (lambda self, x: np.concatenate([x, x], 1), "NumPy cannot"),
        (lambda self, x: x - x.mean(0), "mix the samples"),
        (lambda self, x: x / x.size(0), "mix the samples"),
        (lambda self, x: x.view(-1, 8), "must keep its 192 values"),
        (lambda self, x: x * x.mean((2, 3)), "mix the samples"),
        (lambda self, x: x[0], "mix the samples"),
        (lambda self, x: cnn.Conv2d(3, 3, 1)(x), "neither trained nor saved"),
        (lambda self, x: F.dropout(x), "training=self.training"),
        (lambda self, x: (x[:, :1].relu_(), x + 1), "changed in place"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused_with_its_line(forward, message):
    with pytest.raises(ValueError, match=message) as caught:
        cnn.Sequential(module(forward))(images())
    assert str(caught.value).startswith("layer 0: ")
    assert f"{__file__}, line {forward.__code__.co_firstlineno}: (lambda" in str(caught.value)


@pytest.mark.parametrize(("name", "value"), [("predict", cnn.ReLU()), ("save", []), ("classes", 9)])
def test_an_attribute_cannot_hide_what_a_model_needs(name, value):
    with pytest.raises(AttributeError, match=f"{name} .* another name"):
        module(lambda self, x: x, **{name: value})


def test_a_module_keeps_its_signature_and_may_have_a_config():
    assert list(inspect.signature(Block).parameters) == ["channels"]
    assert module(lambda self, x: x * self.config["gain"], config={"gain": 2})([[1.0]]) == 2


def test_a_layer_of_your_own_may_have_the_name_of_one_of_ours(tmp_path):
    own, x = type("Tanh", (cnn.Layer,), {"compute": lambda self, x: 2 * x}), images()
    cnn.Sequential(own(), cnn.Tanh()).save(path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers=\[Tanh\]"):
        cnn.load(path)
    assert_close(cnn.load(path, layers=[own])(x), np.tanh(2 * x))
    format_1 = {"layers": ["Tanh"], "own_layers": ["Tanh"]}
    with pytest.raises(ValueError, match=r"layers=\[Tanh\]"):
        rebuild_network(format_1, {})
    assert_close(rebuild_network(format_1, {}, [own])(x), 2 * x)


def test_a_layer_may_be_made_from_a_traced_size():
    model, x = module(lambda self, x: cnn.AvgPool2d(x.size(2))(x)), images()
    assert_close(model(x), x.mean((2, 3), keepdims=True))


def test_only_a_persistent_buffer_is_in_the_state(reloaded):
    model = module(lambda self, x: x * self.gain + self.shift.view(1, 3, 1, 1))
    model.register_buffer("gain", 2.0)
    model.register_buffer("shift", np.arange(3.0), persistent=False)
    model.register_buffer("absent", None)
    assert list(model.state_dict()) == ["gain"] and model.absent is None
    x = images()
    for y in model(x), reloaded(model)(x):
        assert_close(y, 2 * x + np.arange(3)[:, None, None])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x * random.random(), "draws random numbers"),
        (lambda self, x: x * np.random.normal(), "draws random numbers"),
        (lambda self, x: setattr(self, "steps", self.steps + 1) or x, "cannot count in steps"),
    ],
)
def test_what_would_differ_from_step_to_step_is_refused(forward, message):
    with pytest.raises(cnn.TraceError, match=message):
        module(forward, steps=0)(images())


def test_a_block_that_took_settings_cannot_be_replaced(reloaded):
    inner = module(lambda self, x, gain: x * gain / np.sqrt(x.size(1)))
    model, x = module(lambda self, x: self.inner(x, gain=3), inner=inner), images(channels=4)
    assert_close(model(x), 1.5 * x)
    loaded = reloaded(reloaded(model))
    loaded.inner = cnn.Identity()
    with pytest.raises(ValueError, match="inner cannot be replaced"):
        loaded(x)


def test_weights_in_a_plain_list_are_refused():
    model = module(lambda self, x: x * self.gains[0], gains=[cnn.Parameter(np.ones(3))])
    with pytest.raises(cnn.TraceError, match="neither trained nor saved"):
        model(np.ones((2, 3)))


def test_deep_nesting_and_loops_are_refused():
    model = inner = module(lambda self, x: x)
    for _ in range(300):
        model = cnn.Sequential(model)
    with pytest.raises(ValueError, match="nest 100 deep at most"):
        model(images())
    with pytest.raises(ValueError, match="holds the layer"):
        inner.owner = model


def test_inference_plans_are_limited_in_bytes(monkeypatch):
    monkeypatch.setattr(runner, "SPARE_INFERENCE_BYTES", 1 << 20)
    model = cnn.Sequential(cnn.Conv2d(1, 16, 3), cnn.MaxPool2d(3))
    for side in range(100, 110):
        model(images(1, 1, side, side))
    *spare, newest = (plan.bytes for plan in model._runner._inference._kept.values())
    assert newest > 1 << 19 and sum(spare) <= 1 << 20


def test_copies_of_a_block_draw_masks_of_their_own():
    block = cnn.Sequential(cnn.Dropout(0.5))
    model = cnn.Sequential(*(copy.deepcopy(block) for _ in range(3)))
    kept = np.mean(model.forward(np.ones((100, 100), np.float32)) > 0)
    assert kept == pytest.approx(1 / 8, abs=0.03)


def test_append_after_a_deletion_replaces_nothing():
    model = cnn.Sequential(cnn.Tanh(), cnn.ReLU(), cnn.Linear(2, 2))
    delattr(model, "1")
    assert [type(layer) for layer in model.append(cnn.ELU())] == [cnn.Tanh, cnn.Linear, cnn.ELU]
