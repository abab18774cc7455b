"""What inference works out from the weights alone, which all plans of those weights share."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from cnn.core.parameter import Parameter
from cnn.plan.schedule import Step


@dataclass(eq=False)
class Packing:
    """`steps` fill `result` from `parameters`, and last did so at these `versions`."""

    parameters: tuple[Parameter, ...]
    steps: list[Step]
    result: Any
    versions: list[int] | None = None


packings: weakref.WeakValueDictionary[Hashable, Packing] = weakref.WeakValueDictionary()


def stale(wanted: Iterable[Packing]) -> dict[Packing, list[int]]:
    """Those whose weights have changed, with the versions that they have now."""
    now = {one: [parameter.version for parameter in one.parameters] for one in wanted}
    return {one: versions for one, versions in now.items() if versions != one.versions}
