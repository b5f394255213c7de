"""Compile uapjax for an H100 on a machine without a GPU, and count kernels and memory traffic.

    python scripts/compile_for_h100.py gradient [MODEL ...]    # the input gradient of 128 images
    python scripts/compile_for_h100.py attacks [MODEL ...]     # every attack, and `evaluate`

This needs the `cuda` extra. XLA's CUDA compiler runs without autotuning, which needs the device.
Nothing is executed, so the counts are not timings.
"""

import argparse
import importlib.util
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["UAPJAX_ACCELERATOR_REWRITE"] = "1"

import jax
import numpy as np
from jax.experimental import topologies

import uapjax
from uapjax.attacks import presets, steps
from uapjax.attacks.deepfool.search import DeepFool
from uapjax.backend import sharding, sizing
from uapjax.run import inference, minimal
from uapjax.run.device_loop import StepRange, run_steps

Program = tuple[str, Callable[..., Any], tuple[Any, ...]]  # a name, a function and its arguments
MODELS = (
    "resnet18",
    "resnet50",
    "vit",
    "timm/convnext_tiny.fb_in1k",
    "microsoft/swin-tiny-patch4-window7-224",
)
DEVICE_NAME = b"NVIDIA H100 80GB HBM3"
DEVICE_BYTES = 60 * 2**30  # the 75% that JAX allocates by default
GRADIENT_BATCH_SIZE = 128
FIT_IMAGE_COUNT = 2000
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)", re.MULTILINE)


def find_package_file(package: str, pattern: str) -> Path:
    spec = importlib.util.find_spec(package)
    directories = spec.submodule_search_locations if spec else None
    paths = [path for directory in directories or () for path in Path(directory).glob(pattern)]
    if not paths:
        raise SystemExit(f"{package}/{pattern} is missing; in the clone, pip install '.[cuda]'")
    return paths[0]


@cache
def get_h100_sharding() -> Any:
    """Return the replicated sharding of a compile-only H100."""
    # The CUDA plugin contains the description of each GPU as a null-terminated text proto.
    library = find_package_file("jax_plugins", "xla_cuda13/*.so").read_bytes()
    description = next(
        text
        for text in re.findall(rb"gpu_device_info \{\n[^\0]+", library)
        if b'device_description_str: "%s"' % DEVICE_NAME in text
    )
    options = {"target_config": description.decode(), "topology": "1x1x1"}
    devices = topologies.get_topology_desc(platform="cuda", **options).devices
    return jax.NamedSharding(sharding.make_mesh(devices), sharding.REPLICATED)


def compile_program(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    def get_abstract_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=get_h100_sharding())

    cuda_directory = find_package_file("nvidia", "cu13/bin/ptxas").parents[1]
    abstract_args = jax.tree.map(get_abstract_leaf, jax.eval_shape(lambda tree: tree, args))
    lowered = jax.jit(function).lower(*abstract_args)
    return lowered.compile({"xla_gpu_cuda_data_dir": str(cuda_directory)})


def count_bytes(result_type: str) -> int:
    """Return the size of an HLO array or tuple, without a library call's trailing workspace."""
    result_type = re.sub(r", [su]8\[\d+\]\S*\)$", ")", result_type)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result_type)
    )


def summarize_executable(executable: Any) -> dict[str, Any]:
    """Count the kernels, and sum the bytes of their operands and results. A loop counts once."""
    text = executable.as_text()
    fusion_names = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    kernel_bytes = []
    for name, body in re.findall(r"^(?:ENTRY )?(%\S+) (.+?)^\}", text, re.MULTILINE | re.DOTALL):
        instructions = [] if name in fusion_names else INSTRUCTION.findall(body)
        sizes = {result: count_bytes(result_type) for result, result_type, _, _ in instructions}
        kernel_bytes += [
            sizes[result] + sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
            for result, _, opcode, operands in instructions
            if opcode in ("fusion", "custom-call", "copy")
        ]
    return {
        "kernels": len(kernel_bytes),
        "traffic_gb": round(sum(kernel_bytes) / 1e9, 2),
        "temporary_gb": round(executable.memory_analysis().temp_size_in_bytes / 1e9, 2),
        "has_bfloat16": "bf16[" in text,
    }


def list_gradient_programs(classifier: uapjax.Classifier) -> Iterator[Program]:
    def compute_gradient(classifier: uapjax.Classifier, images: jax.Array) -> jax.Array:
        return jax.grad(lambda x: jax.nn.logsumexp(classifier(x), axis=1).sum())(images)

    images = jax.ShapeDtypeStruct((GRADIENT_BATCH_SIZE, *classifier.input_shape), np.float32)
    yield "input gradient", compute_gradient, (classifier.prepare("fast"), images)


def list_step_programs(name: str, classifier: uapjax.Classifier, attack: Any) -> Iterator[Program]:
    """Yield `craft`'s device loop for one run and, if it would use `vmap`, for all restarts."""
    attack = attack.with_defaults(classifier, FIT_IMAGE_COUNT)
    plan = attack.plan(classifier, FIT_IMAGE_COUNT)
    model = classifier.prepare(plan.precision)
    state = steps.init_state.eval_shape(attack, jax.random.key(0), classifier)
    step_range = StepRange(attack, np.uint32(0), state, *np.zeros(3, np.int32))
    pixels = jax.ShapeDtypeStruct((plan.batch_size, *classifier.input_shape), np.uint8)
    batch = jax.eval_shape(uapjax.Batch.of, classifier, pixels).replace(images=pixels)
    batches = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype), batch)
    block_length = sizing.get_block_length(model, plan, 2)
    function = partial(
        run_steps, mesh=sharding.get_local_mesh(), include_arrays=False, block_length=block_length
    )
    yield name, function, (model, [step_range], [batches])
    if name == "noise" and sizing.should_vmap_restarts(model, plan, runs_per_device=1):
        args = (model, [step_range] * plan.restarts, [batches] * plan.restarts)
        yield f"{name}, {plan.restarts} restarts", function, args


def list_attack_programs(classifier: uapjax.Classifier) -> Iterator[Program]:
    ball = uapjax.Ball("linf", 10 / 255)
    attacks = {name: make_attack(ball) for name, make_attack in presets.BY_NAME.items()} | {
        "patch": uapjax.ProjectedNoise(uapjax.Patch(classifier.input_shape[0] // 4), target=1),
        "through JPEG": uapjax.ProjectedNoise(ball, through="jpeg:75"),
        "deepfool in blocks": uapjax.UniversalDeepFool(ball, block_size=32, screen=True),
    }
    for name, attack in attacks.items():
        yield from list_step_programs(name, classifier, attack)

    mesh = sharding.get_local_mesh()
    chunk = (
        jax.ShapeDtypeStruct((128, *classifier.input_shape), np.uint8),
        np.array([128], np.int32),
    )
    solve = partial(minimal.solve_chunk, slots=128, mesh=mesh)
    for name, screen in (("minimal perturbations", False), ("the same, screened", True)):
        yield name, solve, (DeepFool(screen=screen), classifier.prepare("mixed"), *chunk)
    condition = inference.EvaluationCondition(np.zeros(classifier.input_shape, np.float32))
    classify = partial(inference.classify_chunk, batch_size=128, mesh=mesh)
    yield "evaluate", classify, (classifier.prepare(), condition, *chunk)


def main() -> None:
    list_functions = {"gradient": list_gradient_programs, "attacks": list_attack_programs}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", choices=list_functions)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="as for --model")
    options = parser.parse_args()
    default_models = MODELS if options.programs == "gradient" else MODELS[:1]
    for model_name in options.models or default_models:
        classifier = uapjax.load_model(model_name)
        # These mocks select the budgets and batch sizes of an H100.
        with (
            mock.patch.object(jax, "default_backend", return_value="gpu"),
            mock.patch.object(sizing, "get_device_memory", return_value=DEVICE_BYTES),
        ):
            for name, function, args in list_functions[options.programs](classifier):
                summary = summarize_executable(compile_program(function, args))
                print(json.dumps({"model": model_name, "program": name} | summary), flush=True)


if __name__ == "__main__":
    main()
