"""YAML as people type it, within limits that no file can get round."""

import re
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases written out, since a few lines of them can stand for billions
MAX_DEPTH = 150

_SLIPS = {  # what a paste leaves in a file, and the remedy
    "\t": "use spaces, not tabs",
    "\xa0": "replace the no-break spaces with plain ones",
    "```": "remove the lines of backticks",
}


def load(text: str | bytes) -> Any:
    """The plain data in `text`. Whatever is wrong with it is a ValueError."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"a config may have {MAX_BYTES:,} bytes at most; is this another file?")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        whole = text if isinstance(text, bytes) else text.encode(errors="replace")
        remedy = "".join(f"; {advice}" for sign, advice in _SLIPS.items() if sign.encode() in whole)
        raise ValueError(f"{line}not valid YAML: {error.problem}{remedy}") from error
    except yaml.YAMLError as error:
        raise ValueError("it is not UTF-8 text: save it as that") from error
    except RecursionError as error:
        raise ValueError("it nests too deeply") from error


class _Loader(yaml.SafeLoader):
    """Safe YAML without tags, repeated keys or unbounded aliases."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None):
            raise ValueError(f"line {event.start_mark.line + 1}: remove the tag {event.tag!r}")
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [(node, 0)]
        for item, depth in nodes:
            if isinstance(item, yaml.SequenceNode):
                nodes += ((part, depth + 1) for part in item.value)
            elif isinstance(item, yaml.MappingNode):
                seen = set()
                for key, value in item.value:
                    nodes += ((key, depth + 1), (value, depth + 1))
                    name = key.value.lower() if isinstance(key, yaml.ScalarNode) else key
                    if name in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(f"line {line}: a key is given twice: remove one")
                    seen.add(name)
            if len(nodes) > MAX_VALUES:
                raise ValueError(f"a config may hold {MAX_VALUES:,} values at most")
            if depth > MAX_DEPTH:  # aliases can nest further than the text does
                raise ValueError(f"it nests too deeply: {MAX_DEPTH} levels at most")
        return super().construct_document(node)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML follows YAML 1.1, where 1e-4 is text and 010 is eight.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
        list("-+.0123456789"),
    )
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:int", re.compile(r"^[0-9]+$"), list("0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def flow(value: Any) -> str:
    """`value` on one line."""
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": MAX_BYTES}
    return str(yaml.dump([value], Dumper=_Dumper, **options)).strip()[1:-1]
