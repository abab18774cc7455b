"""`python -m cnn.export` is `cnn export`."""

from cnn.app.cli import run
from cnn.app.commands.export import main

if __name__ == "__main__":
    run(main)
