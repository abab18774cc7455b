import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import fuzzing

import cnn
from cnn.app import adapt, config

TEXT = """\
model:
  - Conv2d: {out_channels: 4, kernel_size: 3, padding: same}
    frozen: true
  - Residual:
      body:
        - Conv2d: {out_channels: 6, kernel_size: [3, 1], padding: [1, 0]}
        - BatchNorm2d
      shortcut: {Conv2d: {out_channels: 6, kernel_size: 1}}
  - Sequential: [ReLU, {MaxPool2d: {kernel_size: 2}}, {Dropout: {p: 0.1}}]
  - Flatten
  - Linear: {out_features: classes}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 1e-4, betas: [0.8, 0.95], clip_norm: 1}}
schedule: {Cosine: {final_lr: 1E-6}}
augment: [{Shift: {pixels: 2}}, Flip]
picture: {mode: crop, shape: [1, 8, 8]}
epochs: 10
patience: 2
average: 0.2
validation: 0.1
batch_size: 8
seed: 3
data: "1e5"
"""


def test_a_config_builds_what_python_would():
    parsed = config.parse(TEXT)
    body = cnn.Sequential(cnn.Conv2d(4, 6, (3, 1), padding=(1, 0)), cnn.BatchNorm2d(6))
    expected = cnn.Sequential(
        cnn.Conv2d(1, 4, 3, padding="same"), cnn.Residual(body, cnn.Conv2d(4, 6, 1)),
        cnn.Sequential(cnn.ReLU(), cnn.MaxPool2d(2), cnn.Dropout(0.1)), cnn.Flatten(),
        cnn.Linear(None, 5), input_shape=(1, 8, 8), seed=3,
    )  # fmt: skip
    model, x = parsed.make_model((1, 8, 8), 5), np.random.default_rng(0).random((2, 1, 8, 8))
    np.testing.assert_array_equal(model(x), expected(x))
    assert model[0].frozen and not model[1].frozen
    assert parsed.make_optimizer().lr == 0.0001
    assert parsed.make_recipe().schedule == cnn.Cosine(0.000001)
    assert parsed.make_recipe().augment == [cnn.Shift(2), cnn.Flip()]
    assert config.parse(parsed.to_yaml()) == parsed


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.upper().replace("SAME", "same"),
        lambda text: text.lower().replace("epochs: 10", "epochs: 010"),
    ],
)
def test_other_ways_of_saving_or_typing_it(retype):
    clean, other = config.parse(TEXT), config.parse(retype(TEXT))
    assert other.make_model((1, 8, 8), 5).summary() == clean.make_model((1, 8, 8), 5).summary()
    assert other.make_recipe() == clean.make_recipe()
    assert other.make_optimizer().config() == clean.make_optimizer().config()


def test_none_turns_a_key_off():
    parsed = config.parse("augment: none\npatience: None\nvalidation: none")
    assert parsed == config.Config(validation=0)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
CHAIN = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "did you mean epochs"),
        ("model: [ReLU, Conv2]", "model: layer 1: .*did you mean Conv2d"),
        ("model: [{MaxPool2d: {kernel: 2}}]", "did you mean kernel_size"),
        ("model: [{Conv2d: {kernel_size: 3}}]", "needs the argument out_channels"),
        ("model: [{MaxPool2d: 2}]", "argument: value"),
        ("model: []", "at least one layer"),
        ("optimizer: {SGD: {lr: 0.1, momentun: 0.9}}", "did you mean momentum"),
        ("optimizer: {SGD: {lr: 0,01}}", "point, not a comma"),
        ("optimizer: {SGD: {lr: fast}}", "lr"),
        ("optimizer: {SGD: {lr:0.01}}", "a space after the colon"),
        ("learning_rate: 0.01", "the optimiser's lr"),
        ("model: [{MaxPool2d: {kernel_size: (2, 2)}}]", "square brackets"),
        ("model:\n- MaxPool2d:\n  kernel_size: 2", "indent the arguments"),
        ("picture: {strok: 0.2}", "no key 'strok'.* stroke"),
        ("schedule: Cosin", "did you mean Cosine"),
        ("epochs: 2.5", "epochs must be a whole number"),
        ("validation: 10%", "validation must be a number"),
        ("epochs: 1\nEpochs: 2", "line 2: .*twice"),
        ("model:\n\t- ReLU", "line 2: .*spaces"),
        ("seed: 1\nepochs:\xa02\n", "no-break"),
        ("seed: 1\nmodel:\xa0x\n  - a: 1", "no-break"),
        ("```yaml\nseed: 1\n```", "backticks"),
        ("", "empty: expected keys"),
        ("task: regresion", "did you mean regression"),
        ("precision: bf16", "bfloat16"),
        ("target: {age: 1}", "must name columns"),
        ("freeze: 2", "freeze"),
        ("model: [{UNet: {out_channels: 2, channels: 16}}]", "must list"),
        pytest.param(CHAIN, "nests too deeply", id="deep aliases"),
        ("data: !!python/object/apply:os.getcwd []", "remove the tag"),
        (b"data: caf\xe9", "UTF-8"),
        pytest.param(LAUGHS, "at most", id="aliases"),
        ("model: &m [*m]", "at most"),
        pytest.param("model: " + "[" * 900 + "]" * 900, "nests too deeply", id="deep"),
        pytest.param("#" * 1_000_001, "at most", id="large"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        config.parse(text)


@pytest.mark.parametrize(
    "name", sorted({*config.preset_names()} - {"finetune", "masks", "signals"})
)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 48), (1, 20, 20), (1, 8, 8), (2, 1, 30)])
def test_presets_adapt_to_any_images(name, shape):
    preset = adapt.to_images(config.preset(name), shape, 7)
    assert preset.make_model(shape, 7).output_shape(shape) == (7,)
    assert config.parse(preset.to_yaml()) == preset


@pytest.mark.parametrize("length", [1, 3, 150, 513, 16_000])
def test_the_preset_for_signals_takes_any_length(length):
    preset = adapt.to_signals(config.preset("signals"), length)
    graph = preset.make_model((3, length), 7).graph()
    assert graph.outputs[0].shape == (7,)
    assert max(node.shape[-1] for node in graph.nodes if node.shape[0] == 64) <= 512


def parses_or_is_refused(text):
    try:
        parsed = config.parse(text)
    except ValueError as error:
        assert str(error)
    else:
        assert config.parse(parsed.to_yaml()).to_yaml() == parsed.to_yaml()


@fuzzing.quick
@given(fuzzing.spliced(TEXT, st.text("{}[]:,-&*!?|>#<=\"'\n\t .0e_x\0", max_size=4)))
def test_fuzzed_text(text):
    parses_or_is_refused(text)


@fuzzing.quick
@given(fuzzing.altered(vars(config.parse(TEXT))))
def test_fuzzed_values(values):
    parses_or_is_refused(yaml.safe_dump(values))
