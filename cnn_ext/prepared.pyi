from typing import Self

from cnn_ext.engine import Program

class Prepared:
    input_size: int
    output_size: int
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    def __new__(
        cls, program: Program, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> Self: ...
