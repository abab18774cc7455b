"""Arguments are PyTorch's, and are honoured or refused, never ignored."""

import inspect

import numpy as np
import pytest

import cnn
from cnn.nn import BUILT_IN

REFUSED = [
    ("Conv2d(1, 0, 3)", ValueError, "out_channels must be at least 1, not 0"),
    ("Conv2d(1, 8.0, 3)", TypeError, "out_channels must be a whole number, not 8.0"),
    ("Conv2d(1, 8, (3, 3, 3))", ValueError, "kernel_size must be one number or two"),
    ("Conv2d(1, 8, 3, stride=0)", ValueError, "stride"),
    ("Conv2d(1, 8, 3, padding=-1)", ValueError, "padding"),
    ("Conv2d(1, 8, 3, padding='full')", ValueError, "'same' or 'valid', not 'full'"),
    ("Conv2d(1, 8, 3, padding_mode='mirror')", ValueError, "padding_mode"),
    ("Conv2d(3, 8, 3, groups=2)", ValueError, r"in_channels \(3\) must be a multiple of groups"),
    ("Conv2d(4, 7, 3, groups=2)", ValueError, r"out_channels \(7\)"),
    ("Conv2d(1, 8, 3, bias='no')", TypeError, "bias must be True or False"),
    ("Conv2d(1, 8, 3, init='zeros')", ValueError, "init"),
    ("Linear(3, 4, device='cuda')", TypeError, "device"),
    ("MaxPool2d(2, padding=2)", ValueError, "at most half"),
    ("MaxPool2d(2, return_indices=True)", ValueError, "return_indices"),
    ("AvgPool2d(2, divisor_override=0)", ValueError, "divisor_override"),
    ("AdaptiveAvgPool2d(0)", ValueError, "output_size"),
    ("BatchNorm2d(3, track_running_stats=False)", ValueError, "track_running_stats"),
    ("BatchNorm2d(3, eps=-1)", ValueError, "eps"),
    ("Dropout(1.5)", ValueError, "p must be finite from 0 to 1, not 1.5"),
    ("Dropout(float('nan'))", ValueError, "p must be"),
    ("LeakyReLU(True)", TypeError, "negative_slope"),
    ("GELU('fast')", ValueError, "approximate"),
    ("Softmax(0)", ValueError, "dim=0"),
    ("Flatten(0)", ValueError, "start_dim"),
    ("Upsample(4, 2)", ValueError, "either size or scale_factor"),
    ("Upsample(4, mode='bicubic')", ValueError, "mode"),
    ("GroupNorm(3, 4)", ValueError, "multiple of num_groups"),
    ("InstanceNorm2d(3, track_running_stats=True)", ValueError, "track_running_stats"),
    ("Normalize(0, [1, 0])", ValueError, "std must be positive"),
    ("Residual(ReLU)", TypeError, r"write ReLU\(\)"),
    ("Sequential([ReLU()])", TypeError, "layer 0 must be a cnn.Layer"),
    ("Sequential(input_shape=784)", TypeError, "input_shape"),
    ("Sequential(seed=-1)", ValueError, "seed"),
    ("CrossEntropyLoss(reduction='none')", ValueError, "reduction"),
    ("CrossEntropyLoss(label_smoothing=2)", ValueError, "label_smoothing"),
    ("CrossEntropyLoss([1, -1])", ValueError, "weight"),
    ("SGD(lr=-1)", ValueError, "lr"),
    ("SGD(lr=10**400)", ValueError, "lr must be finite"),
    ("SGD(lr='0.1')", TypeError, "lr must be a number"),
    ("SGD(nesterov=True)", ValueError, "nesterov needs a momentum"),
    ("Adam(betas=(0.9, 1))", ValueError, "betas"),
    ("AdamW(amsgrad=True)", TypeError, "amsgrad"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        eval(call, {name: getattr(cnn, name) for name in dir(cnn)})


@pytest.mark.parametrize(
    "name",
    sorted({*BUILT_IN, "SGD", "Adam", "AdamW"} - {"Normalize", "Residual", "StochasticDepth"}),
)
def test_order_and_defaults_are_those_of_pytorch(torch, name):
    def positional(kind):
        parameters = inspect.signature(kind.__init__).parameters.values()
        return [
            (p.name, p.default)
            for p in parameters
            if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "params"
        ]

    ours = positional(getattr(cnn, name))
    theirs = positional(getattr(torch.nn if name in BUILT_IN else torch.optim, name))
    shared = min(len(ours), len(theirs))
    assert ours[:shared] == theirs[:shared]


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (cnn.Conv2d(3, 4, 3), (3, 8, 8), r"\(N, channels, height, width\), not \(N, 8, 8\)"),
        (cnn.Conv2d(3, 4, 3), (1, 8, 8, 3), "expects 3 channels, but its input has 8"),
        (cnn.Conv2d(3, 4, 3), (1, 3, 8, 2), "spans 3 pixels, but the width of its input is 2"),
        (cnn.Conv2d(None, 4, 3, groups=2), (1, 3, 8, 8), "multiple of groups"),
        (cnn.Linear(4, 2), (1, 2, 2), "put a Flatten before it"),
        (cnn.Linear(4, 2), (1, 5), "expects 4 features, but its input has 5"),
        (cnn.Linear(4, 2), (4,), r"\(N, features\), not \(N\)"),
        (cnn.MaxPool2d(2), (1, 1, 1, 4), "height of its input is 1"),
        (cnn.BatchNorm2d(3), (2, 3), "height, width"),
        (cnn.BatchNorm1d(3), (2, 3, 4, 4), "features"),
        (cnn.Dropout2d(), (2, 3), "height, width"),
        (cnn.Softmax(-4), (2, 3, 4, 4), "would mix the samples"),
        (cnn.Softmax(), (2, 3, 4), "would mix the samples"),
        (cnn.Conv2d(None, 4, 3), (1, 28, 28, 3), "channels last"),
        (cnn.Linear(None, 2), (1, 2, 2), "put a Flatten before it"),
        (cnn.Normalize([0, 0, 0], 1), (2, 1, 4, 4), "3 means, but its input has 1 channels"),
        (cnn.Residual(cnn.Linear(3, 4)), (2, 3), r"body gives \(4,\), but its input is \(3,\)"),
        (cnn.ReLU(), (), "must be a batch"),
        (cnn.ReLU(), (2, 0), "samples are empty"),
    ],
    ids=lambda value: repr(value) if isinstance(value, cnn.Layer) else "",
)
def test_a_wrong_shape_is_refused(layer, shape, message):
    for call in (layer, layer.forward):
        with pytest.raises(ValueError, match=message):
            call(np.zeros(shape, np.float32))


def test_numpy_numbers_are_taken_without_a_warning(recwarn):
    assert cnn.SGD(np.float32(0.5)).lr == cnn.Dropout(np.float16(0.5)).p == 0.5
    assert cnn.Linear(np.int64(3), np.uint8(2)).out_features == 2
    assert not recwarn


def test_the_switches_of_pytorch_are_refused_with_the_remedy():
    with pytest.raises(AttributeError, match=r"set layer\.frozen"):
        cnn.Linear(2, 2).requires_grad = False
    with pytest.raises(AttributeError, match=r"layer\(x\) infers"):
        cnn.Sequential().eval()


def test_arguments_cannot_be_changed_behind_a_plan():
    with pytest.raises(AttributeError, match="p is fixed"):
        cnn.Dropout().p = 0.1
    with pytest.raises(AttributeError, match="label_smoothing is fixed"):
        cnn.CrossEntropyLoss().label_smoothing = 0.1


@pytest.mark.parametrize("layer", [cnn.Linear(2, 2, False), cnn.BatchNorm1d(2, affine=False)])
def test_a_parameter_that_was_left_out_is_none_and_cannot_be_set(layer):
    assert layer.bias is None
    with pytest.raises(AttributeError, match="without a bias"):
        layer.bias = np.ones(2)


@pytest.mark.parametrize("owner", [cnn.Sequential(cnn.ReLU()), cnn.Layer()])
def test_a_layer_cannot_hide_weights_in_an_attribute(owner):
    with pytest.raises(TypeError, match="neither trained nor saved"):
        owner.head = cnn.Linear(2, 2)


def test_a_subclass_may_have_arguments_of_its_own():
    class Pointwise(cnn.Conv2d):
        def __init__(self, width):
            super().__init__(None, width, 1)

    model = cnn.Sequential(Pointwise(4), input_shape=(3, 2, 2))
    assert model[0].config() == {"width": 4}
    assert "Pointwise(width=4)" in model.summary()


@pytest.mark.parametrize(
    ("shape", "remedy"), [((4, 8, 8), r"x\[:, None\]"), ((4, 8, 8, 1), r"transpose\(0, 3, 1, 2\)")]
)
def test_images_in_another_order_of_axes_get_the_remedy(shape, remedy):
    with pytest.raises(ValueError, match=remedy):
        cnn.Conv2d(1, 2, 3)(np.zeros(shape))
