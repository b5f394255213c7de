"""Time uapjax and its peers in the same run. Needs the `peers` extra.

    python scripts/benchmark.py [NAME ...] --data DIR [--weights DIR] [--out DIR]

`--data` contains mnist/, cifar10/ with its weights/, and imagenet/ with fit/, test/ and sharp/.
`--weights` contains resnet18/, resnet50/, vgg16/ and vit/ in the hub's layout; with it, nothing is
downloaded. A GPU is used if JAX and PyTorch detect one; batch sizes then follow from its memory.
"""

import argparse
import os
import traceback
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

from benchmarks import (
    accelerator,
    audits,
    commands,
    features,
    gradients,
    minimal,
    scaling,
    strength,
    threats,
    translation,
    universal,
)
from benchmarks.harness import BenchmarkRun

BENCHMARKS = {
    "deepfool": minimal.time_pretrained_models,
    "deepfool-digits": minimal.time_lenet,
    "deepfool-vmap": minimal.time_under_vmap,
    "superdeepfool": minimal.compare_superdeepfool,
    "universal": universal.time_pretrained_models,
    "universal-digits": universal.time_lenet,
    "universal-fast": universal.compare_fast_variant,
    "universal-loop": universal.time_to_goal,
    "features": features.time_features,
    "gradient": gradients.time_input_gradient,
    "noise-step": gradients.time_classic_steps,
    "default-step": accelerator.time_default_steps,
    "default-command": accelerator.time_default_command,
    "precision-rates": accelerator.compare_precisions,
    "torch-bridge": gradients.time_torch_bridge,
    "translation-survey": translation.survey_families,
    "translation-gradient": translation.time_input_gradient,
    "translation-built-in": translation.compare_with_builtin,
    "evaluate": scaling.time_evaluation,
    "scaling": scaling.measure_scaling,
    "svd": scaling.time_svd,
    "start-up": commands.time_start_up,
    "sweep": commands.time_sweep,
    "time-to-90": commands.time_to_target_rate,
    "audit": audits.measure_audits,
    "strength-parts": strength.run_ablations,
    "strength-default": threats.measure_default,
    "strength-scales": threats.measure_logit_scales,
    "strength-budgets": threats.measure_budgets,
    "strength-targeted": threats.measure_targeted,
    "strength-transfer": threats.measure_transfer,
    "strength-patches": threats.measure_patches,
    "strength-data-free": threats.measure_data_free,
    "strength-jpeg": threats.measure_through_jpeg,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(BENCHMARKS)}"
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("UAPJAX_DATA", "data"))
    parser.add_argument(
        "--weights", type=Path, help="a directory of model directories, used instead of the hub"
    )
    parser.add_argument("--models", nargs="+", help="replaces each benchmark's default models")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    for name in options.names:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name!r}")
    return options


def main() -> None:
    options = parse_arguments()
    failed_names = []
    for name in options.names or BENCHMARKS:
        run = BenchmarkRun(name, options.data, options.weights, options.out, options.models)
        try:
            BENCHMARKS[name](run)
        except Exception:  # A missing peer or model must not stop the other benchmarks.
            traceback.print_exc()
            failed_names.append(name)
    if failed_names:
        raise SystemExit(f"failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
