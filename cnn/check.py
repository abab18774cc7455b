"""Check a config's shapes, and each layer's gradients against central differences."""

import numpy as np

from cnn.app.cli import Parser, run
from cnn.app.job import Job
from cnn.models.gradcheck import GradientError, check_gradients
from cnn.train import add_config_arguments

BATCH = 4


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="cnn check", description=__doc__)
    add_config_arguments(parser)
    arguments = parser.parse_args(argv)
    job = Job.prepare(
        arguments.preset, arguments.config, data=arguments.data, image_size=arguments.image_size
    )
    print(f"{job.trainer.model.summary()}\n\nLargest relative error of each layer's gradients")
    rng, shape, wrong = np.random.default_rng(0), job.task.input_shape, []
    for index, layer in enumerate(job.trainer.model):
        try:
            # Random inputs, as the flat areas of real images sit on the kinks of ReLU and pooling.
            errors = check_gradients(layer, rng.standard_normal((BATCH, *shape)))
            verdict = f"{max(errors.values()):.1e}  ok"
        except GradientError as error:
            verdict = f"WRONG: {error}"
            wrong.append(str(index))
        print(f"{index:>3}  {type(layer).__name__:<18} {verdict}", flush=True)
        shape = layer.output_shape(shape)
    if wrong:
        raise ValueError(f"the gradients are wrong in layer {', '.join(wrong)}")


if __name__ == "__main__":
    run(main)
