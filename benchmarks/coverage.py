"""How many of timm's convolutional families `from_torch` takes: `python -m benchmarks.coverage`.

A small member of each gets random weights. It counts if its output matches PyTorch's at two image
sizes to 1e-3, and the gradient of its input in training to 2e-2.
"""

import sys
from typing import Any

import numpy as np
import torch

import cnn
from benchmarks.torch_networks import library, randomised

MEMBERS = (
    "convmixer_768_32", "convnext_atto", "convnextv2_atto", "cs3darknet_focus_s", "cspresnet50",
    "densenet121", "dla34", "dpn48b", "ecaresnet26t", "efficientnet_es", "efficientnet_lite0",
    "efficientnetv2_rw_t", "ese_vovnet19b_dw", "fasternet_t0", "fbnetc_100", "focalnet_tiny_srf",
    "gcresnext26ts", "gernet_s", "ghostnet_050", "ghostnetv2_100", "hardcorenas_a", "hgnetv2_b0",
    "hrnet_w18_small", "inception_next_atto", "inception_v3", "lcnet_035", "legacy_seresnet18",
    "legacy_xception", "mambaout_femto", "mixnet_s", "mnasnet_small", "mobilenetv1_100",
    "mobilenetv4_conv_small", "mobileone_s0", "nf_regnet_b0", "poolformer_s12", "rdnet_tiny",
    "regnetx_002", "regnetz_005", "repghostnet_050", "repvgg_a0", "repvit_m0_9", "res2next50",
    "resnest14d", "resnet10t", "resnetblur18", "resnetrs50", "resnetv2_18", "resnetv2_50d_evos",
    "resnetv2_50d_gn", "resnetv2_50x1_bit", "rexnet_100", "selecsls42", "skresnet18",
    "spnasnet_100", "starnet_s050", "tf_efficientnet_b0", "tinynet_e", "tresnet_m", "xception41",
    "convformer_s18", "cspdarknet53", "dm_nfnet_f0", "eca_resnext26ts", "efficientnet_cc_b0_4e",
    "inception_resnet_v2", "inception_v4", "mobilenet_edgetpu_v2_xs", "pnasnet5large",
    "resnetv2_50d_frn", "resnetaa34d", "bat_resnext26ts",
)  # fmt: skip
SIDES = 96, 128
TOLERANCE = 1e-3


def _error(actual: Any, expected: torch.Tensor) -> float:
    wanted = expected.detach().numpy()
    return float(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))


def check(name: str) -> str | None:
    """What went wrong, if anything."""
    torch.manual_seed(0)
    module = randomised(library("timm").create_model(name, num_classes=10))
    x = torch.randn(2, 3, SIDES[0], SIDES[0], requires_grad=True)
    for part in module.modules():
        # Draws would differ, and the statistics of two small images would magnify rounding.
        if "Drop" in type(part).__name__ or hasattr(part, "running_mean"):
            part.eval()
    module.drop_rate = 0.0  # some call F.dropout themselves
    try:
        model = cnn.from_torch(module, x.shape[1:])
        model.forward(x.detach().numpy())
        dy = torch.randn(2, 10)
        (dx,) = torch.autograd.grad(module(x), x, dy)
        errors = [_error(model.backward(dy.numpy()), dx) / 20]  # a ReLU near 0 may go either way
        with torch.no_grad():
            for side in SIDES:
                x = torch.randn(1, 3, side, side)
                errors.append(_error(model(x.numpy()), module.eval()(x)))
    except ValueError as refusal:
        return "refused: " + str(refusal).splitlines()[0]
    return None if np.max(errors) < TOLERANCE else f"differs by {np.max(errors):.1e}"


def main() -> None:
    names, matching = sys.argv[1:] or MEMBERS, 0
    for name in names:
        print(name, (fault := check(name)) or "matches", flush=True)
        matching += fault is None
    print(f"{matching} of {len(names)} match")


if __name__ == "__main__":
    main()
