"""IDX, the format of the MNIST family.

Two zero bytes, a type code and a number of dimensions; each dimension's size as a big-endian
32-bit integer; then the values, big-endian, in C order.
"""

import os

import numpy as np

from cnn.core.arrays import Array
from cnn.data.streams import open_data, read_array

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES


def read_idx(path: str | os.PathLike[str]) -> Array:
    """The array in an IDX file, plain or compressed, in the machine's byte order."""
    with open_data(os.fspath(path)) as stream:
        magic = stream.read(4)
        if not is_idx(magic):
            cause = (
                "it was compressed twice: unpack it once"
                if magic.startswith(b"\x1f\x8b")
                else "this is not an IDX file, which starts 0x0000 and a type from 08 to 0e"
            )
            raise ValueError(f"wrong magic number 0x{magic.hex()} at byte 0: {cause}")
        sizes = stream.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise ValueError(
                f"the file is cut short at byte {4 + len(sizes)}, in its header: download it again"
            )
        shape = tuple(np.frombuffer(sizes, ">u4").tolist())
        array = read_array(stream, shape, np.dtype(_TYPES[magic[2]]), os.path.getsize(path))
    return array.astype(array.dtype.newbyteorder("="), copy=False)
