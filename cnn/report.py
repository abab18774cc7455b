"""`python -m cnn.report` is `cnn report`."""

from cnn.app.cli import run
from cnn.app.commands.report import main

if __name__ == "__main__":
    run(main)
