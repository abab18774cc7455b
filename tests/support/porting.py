"""One source text, run with PyTorch's names or with ours."""

import re
import textwrap

import cnn


def classes(text, library=cnn):
    """What `text` defines. It is ported as the docs say: `nn.` and `torch.` become `cnn.`."""
    text = re.sub(r"^(import|from) torch.*", "", textwrap.dedent(text), flags=re.MULTILINE)
    if library is cnn:
        ported = re.sub(r"\b(nn|torch)\.", "cnn.", text)
        names = {"cnn": cnn, "F": cnn.functional}
    else:
        ported, names = text, {"torch": library, "nn": library.nn, "F": library.nn.functional}
    names["__name__"] = "written"
    exec(compile(ported, "<written>", "exec"), names)
    return names


def module(text, name="Net", seed=None):
    """Our module, which remembers its text so that `twin` can make PyTorch's."""
    kind = classes(text)[name]
    kind.source = text
    made = kind()
    made.seed = seed
    return made


def source(forward, members=(), inputs="x"):
    """The class `Net`, from the lines of its `forward` and of its constructor."""
    lines = ["class Net(nn.Module):", "    def __init__(self):"]
    lines += [f"        {line}" for line in ("super().__init__()", *members)]
    lines += ["", f"    def forward(self, {inputs}):"]
    return "\n".join(lines + [f"        {line}" for line in forward]) + "\n"


def expression(text, **members):
    """A module that returns `text`, an expression of x."""
    return module(source([f"return {text}"], [f"self.{k} = {v}" for k, v in members.items()]))
