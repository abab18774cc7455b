"""A network's architecture as plain data, for its file. `specs` reads it back."""

from collections.abc import Mapping
from typing import Any

from cnn.core.arguments import Shape
from cnn.core.parameter import Parameter
from cnn.models.network import Network
from cnn.models.recording import is_declared, record
from cnn.nn.base import Layer
from cnn.nn.compiled import BuiltIn
from cnn.nn.containers import Chain, Residual
from cnn.nn.tracing import trace_layer

MAX_DEPTH = 32
OWN = "own:"  # before the name of a user's class, which may also be that of one of ours


def plain(value: Any) -> Any:
    """`value` with tuples and arrays as lists, as JSON and YAML will give it back."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def describe_network(network: Network) -> dict[str, Any]:
    own = sorted({type(one).__name__ for one in network.modules() if not one._is_compiled})
    shapes: dict[int, list[Shape]] = {}
    if not is_declared(network):
        _, trace = trace_layer(network, network._built("saving a Module"), False)
        shapes = {id(call.layer): [x.shape for x in call.inputs] for call in reversed(trace.calls)}
    parameters = network._named_parameters()
    first_keys: dict[Parameter, str] = {p: key for key, p in reversed(parameters.items())}
    return {
        "network": describe_layer(network, shapes),
        "own_layers": own,
        "input_shape": plain(network.input_shape),
        "shared": {key: first_keys[p] for key, p in parameters.items() if first_keys[p] != key},
        "frozen": [key for key, parameter in parameters.items() if parameter.frozen],
    }


def describe_layer(
    layer: Layer, shapes: Mapping[int, list[Shape]] | None = None, depth: int = 0
) -> Any:
    """The spec of `layer`. A frozen one has `"frozen": True` beside its name.

    The outermost Modules are recorded, for the input `shapes` that are listed under their ids.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"layers may nest {MAX_DEPTH} deep at most to be saved")
    if not layer._is_container and not layer._has_users_forward:
        if isinstance(layer, BuiltIn):
            spec = {layer._built_in().__name__: plain(layer._built_in_config())}
        else:
            spec = {OWN + type(layer).__name__: plain(layer.config())}
        return {**spec, "frozen": True} if layer.frozen else spec
    ours = isinstance(layer, Chain | Residual) and not (
        layer._has_users_forward or layer._parameters
    )
    children = {
        name: describe_layer(child, shapes if ours else None, depth + 1)
        for name, child in layer.named_children()
    }
    if ours and isinstance(layer, Chain):
        return {"Sequential": list(children.values()) if layer._is_numbered else children}
    if ours:
        return {"Residual": children}
    module = {
        "class": layer._kind,
        "layers": children,
        "stream": "_stream" in layer._parameters,
        "parameters": {
            name: {"shape": list(p.shape), "whole": p.dtype.kind == "i", "learned": p.learned}
            for name, p in layer._parameters.items()
            if p.stored
        },
    }
    return {"Module": module | ({"forward": record(layer, shapes[id(layer)])} if shapes else {})}
