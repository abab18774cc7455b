"""The parts of `Trainer.fit` and of the training commands."""
