"""The CPU and accelerator rewrites in float32, compared with the model as it was written."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

from tests.helpers import compute_relative_error
from uapjax.backend import rewrite
from uapjax.backend.accelerator.rules import AcceleratorRules
from uapjax.backend.cpu.rules import CpuRules
from uapjax.backend.precision import PRECISIONS

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
CPU_RULES = CpuRules(PRECISIONS["float32"])
ACCELERATOR_RULES = AcceleratorRules(PRECISIONS["float32"])
parametrize_rules = pytest.mark.parametrize(
    "rules", [CPU_RULES, ACCELERATOR_RULES], ids=["cpu", "accelerator"]
)
requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects a CPU program")


@pytest.fixture(autouse=True, scope="module")
def use_full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def integer_pairs(min_value, max_value):
    return st.tuples(st.integers(min_value, max_value), st.integers(min_value, max_value))


def sample_normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def convolve(kernel, images, strides=(1, 1), padding="SAME", dilation=(1, 1), groups=1):
    return lax.conv_general_dilated(
        images, kernel, strides, padding, None, dilation, DIMENSION_NUMBERS, groups
    )


def apply_layer(kernel, images):
    return jnp.tanh(convolve(kernel, images))


def apply_layer_and_pool(kernel, images):
    features = apply_layer(kernel, images)
    return lax.reduce_window(features, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")


def assert_rewrites_match(apply, params, images, should_prepare=False):
    """Compare outputs and both gradients with `apply`'s. Return the CPU's prepared layers."""

    def compute_outputs_and_gradients(function):
        outputs, pullback = jax.vjp(function, params, images)
        return jax.tree.leaves((outputs, pullback(sample_normal(*outputs.shape))))

    expected_arrays = jax.jit(partial(compute_outputs_and_gradients, apply))()
    prepared = None
    for rules in (ACCELERATOR_RULES, CPU_RULES):
        if should_prepare:
            prepared = rewrite.prepare_model(rules, apply, params, images.shape[1:])
        rewritten = partial(rewrite.run_rewritten, rules, apply, prepared=prepared)
        actual_arrays = jax.jit(partial(compute_outputs_and_gradients, rewritten))()
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max() + 1e-6)
    return prepared


@given(
    image_size=integer_pairs(5, 12),
    kernel_size=integer_pairs(1, 5),
    strides=integer_pairs(1, 3),
    padding=st.tuples(integer_pairs(0, 3), integer_pairs(-1, 2)),
    dilation=integer_pairs(1, 2),
    groups=st.sampled_from([1, 1, 2]),
    channels=st.sampled_from([1, 3, 8, 20, 64]),
)
def test_convolution_with_any_geometry_matches_lax(
    image_size, kernel_size, strides, padding, dilation, groups, channels
):
    for axis in (0, 1):  # the dilated kernel must fit in the padded image
        assume(image_size[axis] + sum(padding[axis]) > (kernel_size[axis] - 1) * dilation[axis])
    assert_rewrites_match(
        partial(convolve, strides=strides, padding=padding, dilation=dilation, groups=groups),
        sample_normal(*kernel_size, channels, 4),
        sample_normal(2, *image_size, channels * groups),
    )


@given(
    image_size=integer_pairs(4, 11),
    window=integer_pairs(2, 4),
    strides=integer_pairs(1, 3),
    padding=st.tuples(integer_pairs(0, 1), integer_pairs(0, 1)),
)
def test_max_pool_with_ties_matches_lax(image_size, window, strides, padding):
    def apply(_, x):
        return lax.reduce_window(
            x, -jnp.inf, lax.max, (1, *window, 1), (1, *strides, 1), ((0, 0), *padding, (0, 0))
        )

    assert_rewrites_match(apply, None, sample_normal(2, *image_size, 3).round())


@pytest.mark.parametrize(
    ("kernel_size", "in_channels", "out_channels", "stride", "padding"),
    [
        (5, 20, 50, 1, "VALID"),
        (3, 40, 16, 1, "SAME"),
        (3, 128, 128, 2, "SAME"),
        (1, 64, 128, 2, "VALID"),
    ],
)
def test_convolution_with_each_direct_method_matches_lax(
    kernel_size, in_channels, out_channels, stride, padding
):
    assert_rewrites_match(
        partial(convolve, strides=(stride, stride), padding=padding),
        sample_normal(kernel_size, kernel_size, in_channels, out_channels),
        sample_normal(2, 12, 9, in_channels),
    )


@pytest.mark.parametrize(
    ("kernel_size", "strides", "padding", "dilation"),
    [
        ((3, 3), (1, 1), "SAME", (1, 1)),
        ((5, 3), (2, 2), ((2, 2), (0, 1)), (1, 1)),
        ((2, 3), (3, 1), ((3, 0), (-1, 2)), (1, 2)),
    ],
)
def test_depthwise_convolution_matches_lax(kernel_size, strides, padding, dilation):
    assert_rewrites_match(
        partial(convolve, strides=strides, padding=padding, dilation=dilation, groups=5),
        sample_normal(*kernel_size, 1, 5),
        sample_normal(2, 9, 8, 5),
        should_prepare=True,
    )


@pytest.mark.parametrize(("in_channels", "stride"), [(3, 2), (16, 1)])
def test_convolution_with_at_most_16_channels_matches_lax(in_channels, stride):
    assert_rewrites_match(
        partial(convolve, strides=(1, stride)),
        sample_normal(3, 3, in_channels, 16),
        sample_normal(2, 5, 17, in_channels),
    )


@pytest.mark.parametrize(
    ("kernel_size", "padding"), [(7, ((3, 3), (3, 3))), (3, "SAME"), (4, "VALID")]
)
def test_strided_first_layer_matches_lax(kernel_size, padding):
    assert_rewrites_match(
        partial(convolve, strides=(2, 2), padding=padding),
        sample_normal(kernel_size, kernel_size, 3, 64),
        sample_normal(2, 38, 45, 3),
        should_prepare=True,
    )


@pytest.mark.parametrize(("channels", "stride", "padding"), [(1, 2, "VALID"), (4, 1, "SAME")])
def test_sum_pool_matches_lax(channels, stride, padding):
    def apply(_, x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, stride, stride, 1), padding)

    assert_rewrites_match(apply, None, sample_normal(2, 8, 7, channels))


def test_layer_norm_relu_and_softmax_on_large_arrays_match_jax():
    def apply(scale, x):
        return jax.nn.softmax(jax.nn.relu(jax.nn.standardize(x)) * scale)

    assert_rewrites_match(apply, sample_normal(64), sample_normal(2, 16, 16, 64))


def test_user_function_named_relu_keeps_its_custom_gradient():
    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
    assert_rewrites_match(lambda _, x: relu(x) + jax.nn.relu(x), None, sample_normal(2, 16, 16, 64))


@pytest.mark.parametrize(
    ("shape", "products_per_tile"),
    [((1, 7, 7, 64), 36), ((3, 9, 14, 64), 36), ((4, 56, 56, 64), 36), ((2, 7, 7, 256), 16)],
)
@requires_cpu
def test_winograd_selects_tile_size_and_matches_lax(shape, products_per_tile):
    def apply(kernel, x):
        return convolve(kernel * 2, x)

    kernel = sample_normal(3, 3, shape[3], shape[3] + 16)
    images = sample_normal(*shape)
    prepared = assert_rewrites_match(apply, kernel, images, should_prepare=True)
    assert prepared.layers[0].forward.shape == (products_per_tile, *kernel.shape[2:])
    mapped_apply = jax.vmap(
        lambda x: rewrite.run_rewritten(CPU_RULES, apply, kernel, x[None], prepared)[0]
    )
    assert compute_relative_error(jax.jit(mapped_apply)(images), apply(kernel, images)) < 1e-5


def apply_channels_first(kernel, images):
    features = lax.conv(images.transpose(0, 3, 1, 2), kernel, (2, 1), "SAME")
    return lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def apply_scanned_layers(kernel, images):
    kernels = jnp.stack([kernel, -kernel])
    return lax.scan(lambda x, kernel: (apply_layer(kernel, x), None), images, kernels)[0]


MODELS = {
    "channels first": apply_channels_first,
    "jit": jax.jit(apply_layer),
    "remat": jax.checkpoint(apply_layer),
    "scan": apply_scanned_layers,
    "vmap": lambda kernel, x: jax.vmap(lambda image: apply_layer(kernel, image[None])[0])(x),
    "input-dependent kernel": lambda kernel, x: apply_layer(
        kernel * x.mean(), apply_layer(kernel, x)
    ),
    "loop over the batch": lambda kernel, x: jnp.concatenate(
        [apply_layer(kernel * (1 + i), x[i : i + 1]) for i in range(len(x))]
    ),
}


@pytest.mark.parametrize("name", MODELS)
@requires_cpu
def test_rewrite_applies_to_any_model_structure(name):
    apply = MODELS[name]
    kernel = sample_normal(3, 3, 3, 3) / 4
    images = sample_normal(2, 8, 8, 3)
    assert_rewrites_match(apply, kernel, images, should_prepare=True)
    gradient = jax.grad(lambda x: rewrite.run_rewritten(CPU_RULES, apply, kernel, x, None).sum())
    text = jax.jit(gradient).lower(images).as_text()
    assert "optimization_barrier" in text, "the convolution was not rewritten"


@pytest.mark.parametrize("outer_jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner_jacobian", [jax.jacfwd, jax.jacrev])
@parametrize_rules
def test_hessian_in_every_mode_matches_original(rules, outer_jacobian, inner_jacobian):
    args = (sample_normal(3, 3, 2, 2) / 4, sample_normal(1, 3, 3, 2))

    def compute_original_loss(kernel, x):
        return jnp.square(apply_layer_and_pool(kernel, x)).sum()

    def compute_rewritten_loss(kernel, x):
        prepared = rewrite.prepare_model(rules, apply_layer_and_pool, kernel, x.shape[1:])
        return jnp.square(
            rewrite.run_rewritten(rules, apply_layer_and_pool, kernel, x, prepared)
        ).sum()

    actual = jax.jit(outer_jacobian(inner_jacobian(compute_rewritten_loss, (0, 1)), (0, 1)))(*args)
    expected = jax.jit(jax.hessian(compute_original_loss, (0, 1)))(*args)
    assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))) < 1e-5


def compute_original_gradient(kernel, images):
    return jax.grad(lambda x: apply_layer_and_pool(kernel, x).sum())(images)


@parametrize_rules
def test_gradient_under_vmap_over_kernels_matches_original(rules):
    kernels = sample_normal(2, 3, 3, 64, 64) / 24
    images = sample_normal(1, 4, 4, 64)

    def compute_gradient(kernel):
        prepared = rewrite.prepare_model(rules, apply_layer_and_pool, kernel, images.shape[1:])
        rewritten = partial(
            rewrite.run_rewritten, rules, apply_layer_and_pool, kernel, prepared=prepared
        )
        return jax.grad(lambda x: rewritten(x).sum())(images)

    expected = np.stack([compute_original_gradient(kernel, images) for kernel in kernels])
    assert compute_relative_error(jax.jit(jax.vmap(compute_gradient))(kernels), expected) < 1e-4


@parametrize_rules
def test_export_with_symbolic_batch_size_matches_original(rules):
    kernel = sample_normal(3, 3, 3, 3) / 4
    images = sample_normal(2, 4, 4, 3)
    input_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 3"), jnp.float32)
    rewritten = jax.jit(
        lambda x: rewrite.run_rewritten(rules, apply_layer_and_pool, kernel, x, None)
    )
    exported = jax.export.export(rewritten)(input_type)
    assert (
        compute_relative_error(exported.call(images), apply_layer_and_pool(kernel, images)) < 1e-6
    )


@parametrize_rules
def test_gradient_inside_shard_map_matches_original(rules):
    kernel = sample_normal(3, 3, 3, 3) / 4
    images = sample_normal(2, 4, 4, 3)
    prepared = rewrite.prepare_model(rules, apply_layer_and_pool, kernel, (4, 4, 3))
    sharded_gradient = jax.shard_map(
        jax.grad(
            lambda x: rewrite.run_rewritten(rules, apply_layer_and_pool, kernel, x, prepared).sum()
        ),
        mesh=jax.sharding.Mesh(jax.devices()[:1], ("x",)),
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    actual = jax.jit(sharded_gradient)(images)
    assert compute_relative_error(actual, compute_original_gradient(kernel, images)) < 1e-5


def apply_with_two_consumers(kernel, scale, images):
    features = convolve(kernel, images)
    return features * scale + features


# Each model takes (kernel w, per-channel scale s, images x). The list has one entry per prepared
# layer: whether a multiplication is folded into its kernel.
FOLDING_CASES = {
    "batch norm": (lambda w, s, x: (convolve(w, x) + s**2 - 2 * s) * s + s, [True]),
    "under jit": (jax.jit(lambda w, s, x: convolve(w, x) * s), [True]),
    "input-dependent scale": (lambda w, s, x: convolve(w, x) * (s * x.mean()), [False]),
    "input-dependent shift": (lambda w, s, x: (convolve(w, x) - s * x.mean()) * s, [False]),
    "per-image scale": (lambda w, s, x: convolve(w, x) * (s * x[:, :1, :1, :1]), [False]),
    "per-pixel scale": (lambda w, s, x: convolve(w, x) * x[:1], [False]),
    "reversed subtraction": (lambda w, s, x: (s - convolve(w, x)) * s, [False]),
    "division": (lambda w, s, x: 2 * (s + convolve(w, x)) / (2 + s**2) - 1, [True]),
    "dense": (lambda w, s, x: (x @ w[0, 0] + s) * s, [True]),
    "two consumers": (apply_with_two_consumers, [False]),
    "scale from a constant layer": (
        lambda w, s, x: convolve(w, x) * convolve(-w, s[None, None, None]),
        [True],
    ),
}


@pytest.mark.parametrize("channels", [3, 64])
@pytest.mark.parametrize("name", FOLDING_CASES)
def test_prepare_model_folds_only_constant_per_channel_scales(name, channels):
    model, expected_is_folded = FOLDING_CASES[name]
    prepared = assert_rewrites_match(
        lambda params, x: model(*params, x),
        (sample_normal(3, 3, channels, channels), sample_normal(channels)),
        sample_normal(2, 6, 6, channels),
        should_prepare=True,
    )
    assert ["mul" in layer[1:] for layer in prepared.signature] == expected_is_folded
