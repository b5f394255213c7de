"""The accelerator rewrite in bfloat16, enabled on any device, compared with the original model."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.flatten_util import ravel_pytree

import uapjax
from tests.helpers import compute_relative_error, make_random_affine_model, make_random_images
from uapjax.backend.cpu.convolution import Convolution
from uapjax.backend.graph import PRODUCTS, walk_equations
from uapjax.models.architectures.layers import make_batch_norm, make_conv, max_pool
from uapjax.models.architectures.resnet import BasicBlock

SHAPE = (24, 24, 3)
IMAGES = make_random_images(4, SHAPE)


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = make_conv(3, 64, 7, rngs, stride=2)
        self.norm = make_batch_norm(64, rngs)
        self.norm.mean[...] = jnp.linspace(-1, 1, 64)
        self.norm.var[...] = jnp.linspace(0.5, 2, 64)
        self.block = BasicBlock(64, 64, 2, rngs)
        self.head = nnx.Linear(64, 5, rngs=rngs)

    def __call__(self, x):
        x = max_pool(jax.nn.relu(self.norm(self.stem((x - 0.5) / 0.1))), 3, 2, 1)
        return self.head(self.block(x).mean(axis=(1, 2)))


class TransformerBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        return x + linen.Dense(64)(linen.gelu(linen.Dense(128)(linen.LayerNorm()(x)))), None


class Transformer(linen.Module):
    is_scanned: bool = False

    @linen.compact
    def __call__(self, images):
        x = linen.Conv(64, (4, 4), 4)(images - 0.5).reshape(len(images), -1, 64)
        block = TransformerBlock
        if self.is_scanned:
            block = linen.scan(
                linen.remat(block), {"params": 0}, split_rngs={"params": True}, length=2
            )
        return linen.Dense(5)(linen.LayerNorm()(block()(x, None)[0]).mean(axis=1))


def make_transformer(is_scanned=False):
    module = Transformer(is_scanned)
    variables = jax.jit(module.init)(jax.random.key(0), IMAGES)
    return uapjax.Classifier.from_linen(module, variables, SHAPE)


def make_translated_convnext():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    settings = {"dims": (64,) * 4, "depths": (1,) * 4, "patch_size": 3, "ls_init_value": 0.5}
    module = pytest.importorskip("timm").models.ConvNeXt(**settings)
    return uapjax.Classifier.from_torch(module, SHAPE)


MODELS = {
    "nnx": lambda: uapjax.Classifier.from_nnx(ResNet(nnx.Rngs(0)), SHAPE),
    "linen": make_transformer,
    "scan": lambda: make_transformer(is_scanned=True),
    "pytorch": make_translated_convnext,
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]().replace(accelerator_rewrite=True)


def compute_logits_and_gradient(classifier, images):
    logits, pullback = jax.vjp(classifier, images)
    return logits, pullback(jnp.ones_like(logits).at[:, 0].set(-3))[0]


def compute_errors(classifier, precision):
    compute = jax.jit(compute_logits_and_gradient)
    actual = compute(classifier.prepare(precision), IMAGES)
    assert {array.dtype.name for array in actual} == {"float32"}
    return list(map(compute_relative_error, actual, compute(classifier.disable_rewrite(), IMAGES)))


def list_equations(function, *args):
    return list(walk_equations(jax.make_jaxpr(function)(*args).eqns))


def list_product_dtypes(function, *args):
    return [
        eqn.outvars[0].aval.dtype.name
        for eqn in list_equations(function, *args)
        if eqn.primitive.name in PRODUCTS or isinstance(eqn.params.get("operation"), Convolution)
    ]


def test_each_precision_rounds_only_its_own_passes(model):
    assert max(compute_errors(model, "float32")) < 1e-4
    logit_error, gradient_error = compute_errors(model, "mixed")
    assert logit_error < 1e-5 < gradient_error < 0.03
    logit_error, gradient_error = compute_errors(model, "fast")
    assert 1e-5 < logit_error < 0.03
    assert 1e-5 < gradient_error < 0.25  # rounding changes some ReLU masks and pool argmaxes


def test_fast_keeps_only_the_last_product_and_the_sums_in_float32(model):
    fast = model.prepare("fast")
    *hidden, last = list_product_dtypes(fast, IMAGES)
    assert (set(hidden), last) == ({"bfloat16"}, "float32")
    assert list_product_dtypes(compute_logits_and_gradient, fast, IMAGES).count("float32") == 2
    sums = [eqn for eqn in list_equations(fast, IMAGES) if eqn.primitive.name == "reduce_sum"]
    assert {eqn.outvars[0].aval.dtype.name for eqn in sums} == {"float32"}


def test_mixed_has_a_float32_forward_pass_and_a_bfloat16_backward_pass():
    mixed = MODELS["nnx"]().replace(accelerator_rewrite=True).prepare("mixed")
    dtypes = list_product_dtypes(compute_logits_and_gradient, mixed, IMAGES)
    assert dtypes == ["float32"] * 6 + ["bfloat16"] * 4


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowered_gradient_has_no_scatter_and_no_batch_norm(platform):
    fast = MODELS["nnx"]().replace(accelerator_rewrite=True).prepare("fast")
    traced = jax.jit(compute_logits_and_gradient).trace(fast, IMAGES)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    convolutions = re.findall(r"stablehlo\.convolution.*", text)
    assert len(convolutions) == 8
    assert all(line.endswith("bf16>") and "HIGHEST" not in line for line in convolutions)
    assert "select_and_scatter" not in text
    assert "inlineable" not in text
    assert not re.search(r"stablehlo\.multiply.*tensor<4x\d+x\d+x64x", text)


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_reduced_precision_supports_jvp_hessians_and_weight_gradients(precision):
    model = make_transformer().replace(accelerator_rewrite=True)

    def compute_loss(params, images, precision):
        classifier = model.with_params(params)
        classifier = classifier.prepare(precision) if precision else classifier.disable_rewrite()
        return jax.nn.logsumexp(classifier(images), axis=1).sum()

    @jax.jit(static_argnums=0)
    def differentiate(precision):
        gradient = jax.grad(lambda images: compute_loss(model.params, images, precision))
        weight_gradient = jax.grad(compute_loss)(model.params, IMAGES, precision)
        hessian_product = jax.jvp(gradient, (IMAGES,), (IMAGES,))[1]
        return ravel_pytree(weight_gradient)[0], hessian_product

    assert max(map(compute_relative_error, differentiate(precision), differentiate(None))) < 0.1


def make_wrapped_resnet(preprocess, postprocess):
    inner = MODELS["nnx"]()
    return uapjax.Classifier(
        lambda params, x: postprocess(inner.apply(params, preprocess(x))), inner.params, SHAPE
    ).replace(accelerator_rewrite=True)


def test_fast_keeps_preprocessing_and_logit_offsets_in_float32():
    # bfloat16 would round away both the pixels and the differences between the logits.
    model = make_wrapped_resnet(lambda x: (x + 300) - 300, lambda logits: logits + 3000)
    expected = MODELS["nnx"]()(IMAGES)
    assert compute_relative_error(model.prepare("fast")(IMAGES) - 3000, expected) < 0.03


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_reduced_precision_keeps_custom_gradients_and_unknown_primitives(precision):
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def apply(weights, images):
        x = reverse_gradient(jnp.tanh(images @ weights[0]) @ weights[1])
        x = lax.cond(x.sum() > -1e9, jnp.sin, jnp.cos, jnp.fft.fft(x).real / 8)
        x = (x @ weights[1]).astype(jnp.float16).astype(jnp.float32)
        return x.mean(axis=(1, 2)) @ weights[1]

    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((size, 64), np.float32) / size**0.5 for size in (3, 64)]
    model = uapjax.Classifier(apply, weights, SHAPE).replace(accelerator_rewrite=True)
    assert 1e-5 < compute_errors(model, precision)[1] < 0.05


def test_model_without_a_wide_layer_stays_in_float32(lenet):
    for model in (make_random_affine_model(shape=SHAPE, classes=100), lenet):
        fast = model.replace(accelerator_rewrite=True).prepare("fast")
        images = make_random_images(2, model.input_shape)
        assert set(list_product_dtypes(compute_logits_and_gradient, fast, images)) == {"float32"}


def test_mixed_deepfool_matches_float32_and_changes_the_prediction():
    model = MODELS["nnx"]().replace(accelerator_rewrite=True)
    mixed = uapjax.minimal_perturbations(model, IMAGES, screen=True)
    exact = uapjax.minimal_perturbations(model.disable_rewrite(), IMAGES, screen=True)
    norms = [
        np.linalg.norm(result.perturbation.reshape(4, -1), axis=1) for result in (mixed, exact)
    ]
    np.testing.assert_allclose(*norms, rtol=0.05)
    reference = model.disable_rewrite()
    assert (reference(IMAGES + mixed.perturbation).argmax(1) != reference(IMAGES).argmax(1)).all()


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False)])
def test_environment_variable_sets_accelerator_rewrite(value, expected, monkeypatch):
    monkeypatch.setenv("UAPJAX_ACCELERATOR_REWRITE", value)
    assert make_random_affine_model().accelerator_rewrite == expected


def attend_with_matmul(query, key, value, normalize=jax.nn.softmax):
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    return (normalize(query @ key.swapaxes(2, 3) / 3) @ value).swapaxes(1, 2)


ATTENTIONS = {
    "matmul": attend_with_matmul,
    "jax": jax.nn.dot_product_attention,
    "causal": lambda *args: jax.nn.dot_product_attention(*args, is_causal=True),
    "other axis": lambda *args: attend_with_matmul(*args, partial(jax.nn.softmax, axis=2)),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_bfloat16_matches_float32(name):
    attend = ATTENTIONS[name]

    def apply(weights, images):
        tokens = images.reshape(len(images), 36, 48) - 0.5
        hidden = tokens @ weights["embed"]
        heads = [(hidden @ matrix).reshape(-1, 36, 2, 32) for matrix in weights["projections"]]
        return attend(*heads).reshape(len(images), -1) @ weights["head"]

    rng = np.random.default_rng(0)
    shapes = {"embed": (48, 64), "projections": (3, 64, 64), "head": (36 * 64, 5)}
    weights = {key: rng.standard_normal(shape, np.float32) / 3 for key, shape in shapes.items()}
    model = uapjax.Classifier(apply, weights, SHAPE).replace(accelerator_rewrite=True)
    fast = model.prepare("fast")
    assert max(compute_errors(model, "fast")) < 0.05
    if name == "matmul":

        @jax.jit
        def differentiate(classifier):
            pairs = IMAGES.reshape(2, 2, *SHAPE)
            mapped = jax.vmap(compute_logits_and_gradient, (None, 0))(classifier, pairs)[1]
            gradient = jax.grad(lambda x: jnp.sin(classifier(x) / 20).sum())
            tangents = [jax.jvp(f, (IMAGES,), (IMAGES,))[1] for f in (classifier, gradient)]
            return mapped, jax.jacrev(classifier)(IMAGES), *tangents

        errors = map(
            compute_relative_error, differentiate(fast), differentiate(model.disable_rewrite())
        )
        assert max(errors) < 0.1
