"""Communication, batch sizes, pipelining and memory use, with the sizes for a GPU or a TPU."""

import collections
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, Batch, ProjectedNoise, UniversalDeepFool
from uapjax.attacks import steps
from uapjax.attacks.deepfool.search import DeepFool
from uapjax.backend import sharding, sizing
from uapjax.core.adapters import split_nnx
from uapjax.models.architectures import resnet, vgg
from uapjax.models.architectures.layers import make_conv
from uapjax.run import feed, inference, minimal
from uapjax.run.prefetch import delay_by_one
from uapjax.run.state import Run

BALL = Ball("linf", 10 / 255)
SHAPE = (128, 128, 3)
IMAGE_BYTES = 4 * math.prod(SHAPE)
DEVICE_COUNT = 8
DEVICE_MEMORY_BYTES = 16 * 2**30
KEY = jax.random.key(0)
COLLECTIVES = "all_gather|all_reduce|reduce_scatter|all_to_all|collective_permute"


def make_abstract_batch(image_count, image_shape):
    return Batch(
        jax.ShapeDtypeStruct((image_count, *image_shape), np.uint8),
        *(jax.ShapeDtypeStruct((image_count,), dtype) for dtype in (np.int32, bool, np.int32)),
    )


def count_collective_bytes(text):
    """Sum, by collective name, the bytes of the largest operand or result of each call."""
    bytes_by_collective = collections.Counter()
    pattern = rf'"stablehlo\.({COLLECTIVES})".*?: (\(tensor<[^\n]*-> [^\n]*)'
    for name, signature in re.findall(pattern, text, re.S):
        bytes_by_collective[name] += max(
            math.prod(map(int, re.findall(r"\d+", dimensions))) * math.ceil(int(bits) / 8)
            for dimensions, bits in re.findall(r"tensor<((?:\d+x)*)[a-z]+(\d+)>", signature)
        )
    return bytes_by_collective


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("attack", "gathered_image_count"),
    [
        (ProjectedNoise(BALL), 0),
        (ProjectedNoise(uapjax.Patch(4), target=1), 0),
        (ProjectedNoise(BALL, through="jpeg:75"), 0),
        (uapjax.DataFree(BALL), 0),
        (UniversalDeepFool(BALL, block_size=32), 0),
        (uapjax.FastUniversalDeepFool(BALL, block_size=32), 0),
        (ProjectedNoise(BALL, batch_size=8, estimator=uapjax.estimators.NearestFirst()), 8),
    ],
    ids=["noise", "patch", "jpeg", "data-free", "blocks", "fast", "nearest"],
)
def test_step_on_eight_devices_communicates_one_gradient(
    accelerator, attack, gathered_image_count, platform
):
    model = make_random_affine_model(shape=SHAPE)
    attack = attack.with_defaults(model, 1000)
    plan = attack.plan(model, 1000)
    mesh = AbstractMesh((DEVICE_COUNT,), (sharding.AXIS,), (AxisType.Auto,))
    assert plan.sharded
    assert plan.batch_size >= 3 * DEVICE_COUNT

    def run_step(*leaves):
        state = steps.init_state(attack, KEY, model)
        batch = Batch(*leaves, sharding.AXIS)
        result = steps.take_step(attack, KEY, 0, state, model.prepare(plan.precision), batch)
        return jax.tree.leaves(result)

    sharded_step = sharding.map_over_devices(run_step, mesh, sharding.SHARDED, sharding.REPLICATED)
    leaves = jax.tree.leaves(make_abstract_batch(plan.batch_size, SHAPE))
    text = jax.jit(sharded_step).trace(*leaves).lower(lowering_platforms=(platform,)).as_text()
    bytes_by_collective = count_collective_bytes(text)
    assert "callback" not in text
    assert ("all_gather" in bytes_by_collective) == (gathered_image_count > 0)
    assert 0 < bytes_by_collective.total() < (gathered_image_count + 1.5) * IMAGE_BYTES


def test_projected_noise_on_accelerator_scales_batch_size_with_gradient_budget(accelerator):
    model = make_random_affine_model(shape=SHAPE)
    assert ProjectedNoise(BALL).plan(model, 1000)[:2] == (32, 500)
    assert ProjectedNoise(BALL, gradients=400).plan(model, 1000)[:2] == (4, 100)


def test_craft_with_few_steps_does_not_pad_labelling_to_dataset_size(accelerator, monkeypatch):
    original_classify = inference.classify_chunk
    recorded_sizes = []

    def record_sizes(classifier, condition, pixels, image_counts, batch_size, *args):
        recorded_sizes.append((batch_size, len(pixels), int(image_counts.sum())))
        return original_classify(classifier, condition, pixels, image_counts, batch_size, *args)

    monkeypatch.setattr(inference, "classify_chunk", record_sizes)
    attack = ProjectedNoise(BALL, gradients=1024, trials=1)
    uapjax.craft(make_random_affine_model(), make_random_images(60_000), attack, check=False)
    assert recorded_sizes == [(4096, 4096, 3072)]


def test_craft_reads_next_batches_before_fetching_current_result(monkeypatch):
    events = []

    def log_calls(event, function):
        def call_and_log(*args):
            events.append(event)
            return function(*args)

        return call_and_log

    monkeypatch.setattr(sizing, "get_batches_per_call", lambda *_: 1)
    monkeypatch.setattr(feed, "prefetch", iter)
    monkeypatch.setattr(feed.Feed, "_read_pixels", log_calls("read", feed.Feed._read_pixels))
    monkeypatch.setattr(Run, "record_steps", log_calls("fetch", Run.record_steps))
    uapjax.craft(
        make_random_affine_model(), make_random_images(12), ProjectedNoise(BALL, gradients=12)
    )
    assert events == ["read", "read", "fetch", "read", "fetch", "fetch"]


def test_delay_by_one_yields_each_item_after_the_next_has_started():
    started_items = []

    def generate_items():
        for item in range(3):
            started_items.append(item)
            yield item

    actual = [(item, len(started_items)) for item in delay_by_one(generate_items())]
    assert actual == [(0, 2), (1, 3), (2, 3)]
    assert not list(delay_by_one([]))


@pytest.mark.parametrize("attack_class", [UniversalDeepFool, uapjax.FastUniversalDeepFool])
def test_step_with_block_above_max_batch_size_gives_same_result_in_chunks(
    attack_class, monkeypatch
):
    model = make_random_affine_model()
    attack = attack_class(BALL, block_size=23)

    def run_step():
        return attack.step(
            KEY, attack.init(KEY, model), model, Batch.of(model, make_random_images(23))
        )

    expected_state, expected_info = run_step()
    monkeypatch.setattr(sizing, "get_max_batch_size", lambda _: 18)
    assert "scan" in str(jax.make_jaxpr(run_step)())
    state, info = run_step()
    assert expected_state.delta.any()
    np.testing.assert_allclose(state.delta, expected_state.delta, atol=1e-6)
    assert info["fooling_rate"] == expected_info["fooling_rate"]


def build_vgg19(rngs):
    layers = []
    in_channels = 3
    for out_channels, depth in zip((64, 128, 256, 512, 512), vgg._STAGE_DEPTHS[16], strict=True):
        for _ in range(depth):
            layers += [make_conv(in_channels, out_channels, 3, rngs, bias=True), jax.nn.relu]
            in_channels = out_channels
        layers.append(vgg._apply_vgg_pooling)
    return vgg.PlainNet(layers, 512 * 49, 1000, rngs)


@pytest.mark.parametrize(
    "build_network",
    [build_vgg19, partial(resnet.ResNet, resnet.Bottleneck, (3, 8, 36, 3), 1000)],
    ids=["vgg19", "resnet152"],
)
def test_deepfool_on_largest_paper_networks_fits_in_16_gib(accelerator, build_network):
    """Uses XLA's buffer assignment for the local device. The program is compiled, but not run."""
    shape = (224, 224, 3)
    apply, params = split_nnx(nnx.eval_shape(lambda: build_network(nnx.Rngs(0))), {})
    model = uapjax.Classifier(apply, params, shape)
    slot_count, capacity = minimal._get_queue_sizes(model, 10_000, DeepFool())
    mesh = sharding.make_mesh(jax.devices()[:1])
    image_counts = jnp.ones(1, jnp.int32)
    images = make_abstract_batch(capacity, shape).images
    # A full pool of DeepFool searches is the peak memory use of the paper preset's scripts.
    program = minimal.solve_chunk.lower(DeepFool(), model, images, image_counts, slot_count, mesh)
    memory = program.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    total_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    )
    assert DEVICE_MEMORY_BYTES / 64 < total_bytes < 0.75 * DEVICE_MEMORY_BYTES
