"""Every layer family in one module, which is compiled once for each target.

Joining them shares Cython's memoryview support, which takes longer to compile than a kernel.
"""

from cnn_ext.simd cimport LANES

include "product.pyx"
include "layout.pyx"
include "sums.pyx"
include "pool.pyx"
include "conv.pyx"
include "strips.pyx"
include "depthwise.pyx"
include "scatter.pyx"
include "patches.pyx"
include "winners.pyx"
include "winograd.pyx"
include "linear.pyx"
include "norm.pyx"
include "planes.pyx"
include "activation.pyx"
include "dropout.pyx"
include "loss.pyx"
include "optim.pyx"

lanes = LANES
