"""Check a config's shapes, and each layer's gradients against central differences."""

import numpy as np

from cnn.app.cli import Parser
from cnn.app.commands.train import add_config_arguments, options_in
from cnn.app.job import Job
from cnn.models.gradcheck import GradientError, check_gradients
from cnn.models.pretrained.classifier import Classifier
from cnn.models.sequential import Sequential
from cnn.models.unet import UNet

BATCH, SIDE = 4, 32


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn check", description=__doc__)
    add_config_arguments(parser)
    arguments = parser.parse_args(argv)
    model = Job.prepare(arguments.preset, arguments.config, options_in(arguments)).model
    print(f"{model.summary()}\n\nLargest relative error of each layer's gradients")
    rng, shape, wrong = np.random.default_rng(0), model.input_shape, []
    for index, layer in enumerate(model if isinstance(model, Sequential) else [model]):
        # A whole network would take minutes: it gets a small image, and fewer single entries.
        small = (shape[0], *(min(side, SIDE) for side in shape[1:]))
        sample, entries = (small, 0) if isinstance(layer, UNet | Classifier) else (shape, 24)
        try:
            # Random inputs, as the flat areas of real images sit on the kinks of ReLU and pooling.
            errors = check_gradients(layer, rng.standard_normal((BATCH, *sample)), entries=entries)
            verdict = f"{max(errors.values()):.1e}  ok"
        except GradientError as error:
            verdict = f"WRONG: {error}"
            wrong.append(str(index))
        print(f"{index:>3}  {type(layer).__name__:<18} {verdict}", flush=True)
        shape = layer.output_shape(shape)
    if wrong:
        raise ValueError(f"the gradients are wrong in layer {', '.join(wrong)}")
