from cnn.core.arrays import fill

__all__ = ["fill"]
