"""PyTorch modules that are translated to JAX, compared with PyTorch."""

import copy
import hashlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import compute_relative_error, make_random_images
from uapjax import Ball, Classifier
from uapjax.store import digests

torch = pytest.importorskip("torch")
nn = torch.nn
F = torch.nn.functional
SHAPE = (8, 6, 3)


class ConvNet(nn.Module):
    def __init__(self, activation=torch.tanh, postprocess=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.activation = activation
        self.postprocess = postprocess
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.stem[1].running_mean.normal_()
        self.stem[1].running_var.uniform_(0.5, 1.5)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.postprocess(self.head(self.activation(self.stem(x)).mean((2, 3))))


class OperatorSuite(nn.Module):
    """Concatenates the results of many operators, so that one translation tests them all."""

    def __init__(self, compute_results, **layers):
        super().__init__()
        self.compute_results = compute_results
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        results = [*self.compute_results(x), *(layer(x) for layer in self.layers.values())]
        return torch.cat([result.flatten(1) for result in results], 1)


def assert_matches_pytorch(classifier, module, images):
    inputs = torch.tensor(images).permute(0, 3, 1, 2).contiguous().requires_grad_()
    expected = module.eval()(inputs)
    cotangent = np.random.default_rng(0).standard_normal(tuple(expected.shape), np.float32)
    expected.backward(torch.tensor(cotangent))

    @jax.jit
    def compute_outputs_and_gradients(classifier, images):
        outputs, pullback = jax.vjp(classifier, images)
        return outputs, pullback(cotangent)[0]

    outputs, gradients = compute_outputs_and_gradients(classifier, images)
    np.testing.assert_allclose(outputs, expected.detach(), atol=1e-4)
    assert compute_relative_error(gradients, inputs.grad.permute(0, 2, 3, 1).numpy()) < 1e-4


def apply_nonsmooth_operators(x):
    y = 6 * x - 3
    yield from (x.clamp(0, 1), x.abs(), F.relu(x), F.relu6(6 * x), F.hardtanh(x), F.leaky_relu(x))
    yield from (F.hardswish(y), F.hardsigmoid(y), F.elu(y), F.softplus(y, 2), F.silu(y), F.gelu(y))
    yield from (x.max(1)[0], x.amax((2, 3)), x.norm(dim=1), x.std(2), y.softmax(1), x * y.detach())


def apply_window_operators(x):
    yield F.max_pool2d(x, 3, 2, ceil_mode=True)
    yield F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
    yield F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False)
    yield F.adaptive_avg_pool2d(x, (3, 4))
    yield F.interpolate(x, (5, 9), mode="bicubic", antialias=True)
    yield F.interpolate(x, scale_factor=(1.5, 0.5), mode="bilinear", align_corners=True)
    yield F.pad(x, (1, 2, 0, 1), "reflect")


def apply_shape_operators(x):
    yield x.unflatten(2, (2, 4)).transpose(1, 2).flatten(1, 2)
    yield x.flatten(2).transpose(1, 2).reshape(-1, 4, 12, 3).roll((1, 2), (1, 3))
    yield torch.stack(x.chunk(2, -1), 2)[:, [2, 0], 1, ::3]
    yield x.mean((2, 3), keepdim=True).squeeze()[..., None]
    yield F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True)


def apply_in_place_operators(x):
    y = x * 2
    y[:, 1:, ::2] += x[:, :2, 1::2]
    with torch.no_grad():
        scale = x.mean(1, keepdim=True)
    return y.relu_() * scale * x.detach(), F.pixel_unshuffle(x, 2)


def apply_singular_operators(x):
    yield torch.atan2(x, x.flip(1))
    yield from (x.norm(order, 1) for order in (0, 0.5, 1, 3, torch.inf, -torch.inf))
    yield (x * 400 - 100).to(torch.uint8).float()
    mask = torch.zeros(8, 8).index_fill(0, torch.tensor([2]), -torch.inf)
    yield F.scaled_dot_product_attention(x, x, x, mask)


OPERATOR_SUITES = {
    "singular": lambda: OperatorSuite(apply_singular_operators),
    "nonsmooth": lambda: OperatorSuite(apply_nonsmooth_operators),
    "windows": lambda: OperatorSuite(
        apply_window_operators,
        same=nn.Conv2d(3, 3, (2, 3), padding="same", dilation=(1, 2), groups=3),
        patches=nn.Conv2d(3, 2, 4, 4),
        transposed=nn.ConvTranspose2d(3, 6, 3, 2, 1, output_padding=1, groups=3),
    ),
    "shapes": lambda: OperatorSuite(
        apply_shape_operators, group=nn.GroupNorm(1, 3), layer=nn.LayerNorm((8, 6))
    ),
    "in place": lambda: OperatorSuite(apply_in_place_operators),
    "fixed batch": lambda: OperatorSuite(lambda x: [x.view(len(x), -1).sin()]),
    "split batch": lambda: OperatorSuite(
        lambda x: [torch.cat([part.sin() for part in x.split(6)])]
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", OPERATOR_SUITES)
def test_translated_operators_match_pytorch(name):
    module = OPERATOR_SUITES[name]()
    classifier = uapjax.Encoder.from_torch(module, SHAPE)
    assert classifier.params is not None
    images = make_random_images(7, SHAPE)
    if name in ("nonsmooth", "singular"):
        images = images.round()  # pixels of 0 and 1 are at the non-differentiable points
    assert_matches_pytorch(classifier, module, images)
    assert jax.eval_shape(classifier, images[:1]).shape == (1, classifier.num_classes)


@pytest.fixture(scope="module")
def translated():
    return Classifier.from_torch(ConvNet(), SHAPE)


def test_translation_stores_hwio_kernels_and_foldable_batch_norms(translated):
    assert set(translated.params["buffers"]) == {"stem.1.running_mean", "stem.1.running_var"}
    assert translated.params["params"]["stem.0.weight"].shape == (3, 3, 3, 4)
    assert ["mul" in layer[1:] for layer in translated.prepare().prepared.signature] == [True]


def test_features_of_translation_are_nhwc_submodule_outputs(translated):
    images = make_random_images(3, SHAPE)
    module = ConvNet().eval()
    features = translated.features(images)
    assert list(features) == ["stem.0", "stem.1", "stem", "head"]
    expected = module.stem(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(features["stem"], expected.detach(), atol=1e-5)


def test_jvp_of_translation_under_vmap_matches_pytorch(translated):
    images = make_random_images(3, SHAPE)
    module = ConvNet().eval()
    _, tangents = jax.vmap(lambda x: jax.jvp(translated, [x[None]], [x[None]]))(images)
    inputs = torch.tensor(images).permute(0, 3, 1, 2)
    _, expected = torch.autograd.functional.jvp(module, inputs, inputs)
    np.testing.assert_allclose(tangents[:, 0], expected, atol=1e-5)


def test_translations_are_equal_only_for_equal_graphs_and_leave_module_unchanged(translated):
    module = ConvNet(postprocess=lambda logits: {"pooler_output": logits + 1, "logits": logits})
    original_state = copy.deepcopy(module.state_dict())
    equivalent = Classifier.from_torch(module, SHAPE)
    modified = Classifier.from_torch(ConvNet(torch.sin), SHAPE)
    assert equivalent.apply == translated.apply != modified.apply
    assert hash(equivalent.apply) == hash(translated.apply)
    assert digests.hash_classifier(equivalent) == digests.hash_classifier(translated)
    assert digests.hash_classifier(modified) != digests.hash_classifier(translated)
    assert module.training
    assert module.head.weight.requires_grad
    torch.testing.assert_close(module.state_dict(), original_state)


def test_graph_digest_has_the_stored_format():
    from uapjax.backend.pytorch.graph import AtenGraph, Reference, Step

    step = Step("gelu", (Reference(0),), (("approximate", "tanh"),))
    graph = AtenGraph((step,), Reference(1), (("act", Reference(1)),), is_batched=True)
    expected_text = (
        "((Step(operator='gelu', args=(Result(number=0),), options=(('approximate', 'tanh'),)),), "
        "Result(number=1), (('act', Result(number=1)),), True)"
    )
    assert graph.digest == f"aten:{hashlib.sha256(expected_text.encode()).hexdigest()}"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_attack_on_translation_lowers_to_native_accelerator_operations(translated, platform):
    attack = uapjax.ProjectedNoise(Ball("linf", 0.1))
    key = jax.random.key(0)

    def run_step(model, images):
        batch = uapjax.Batch(images, jnp.arange(4), jnp.ones(4, bool), jnp.arange(4))
        return jax.tree.leaves(attack.step(key, attack.init(key, model), model, batch))

    export_step = jax.export.export(
        jax.jit(lambda x: run_step(translated, x)), platforms=[platform]
    )
    text = export_step(jnp.zeros((4, *SHAPE))).mlir_module()
    assert "stablehlo.convolution" in text
    assert "callback" not in text
    assert "inlineable" not in text


class StraightThrough(torch.autograd.Function):
    """Its gradient is custom only outside [-50, 50], which the verification never reaches."""

    forward = staticmethod(lambda ctx, x: x.clamp(-50, 50))
    backward = staticmethod(lambda ctx, gradient: gradient)


def register_gradient_hook(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-50, 50))
    return x


def halve_gradient_when_exporting(x):
    return x.detach() * 0.5 + x * 0.5 if torch.compiler.is_exporting() else x


UNTRANSLATABLE_ACTIVATIONS = {
    "its own gradient": StraightThrough.apply,
    "backward hook": register_gradient_hook,
    "tracing it failed": lambda x: x + torch.tensor(x.detach().numpy()) * 0,
    "branches on the values": lambda x: x if x.abs().sum() > 0 else -x,
    "has no translation": lambda x: x.lgamma().tanh(),
    "input gradients differ": halve_gradient_when_exporting,
    "outputs differ": lambda x: x + torch.compiler.is_exporting(),
}


@pytest.mark.parametrize("reason", UNTRANSLATABLE_ACTIVATIONS)
def test_from_torch_with_untranslatable_module_warns_and_uses_callback(reason, caplog):
    module = ConvNet(UNTRANSLATABLE_ACTIVATIONS[reason])
    classifier = Classifier.from_torch(module, SHAPE)
    assert reason in caplog.text
    assert "callback" in caplog.text
    assert classifier.architecture.startswith("torch:")
    assert_matches_pytorch(classifier, module, make_random_images(2, SHAPE))


def add_when_exporting(condition):
    return lambda x: [x + torch.compiler.is_exporting() * condition(x) * (x + 1 - x.detach())]


@pytest.mark.parametrize(
    ("compute_results", "reason"),
    [
        (lambda x: [x * 2 if x.shape[0] == 1 else x], "batch size of 1"),
        (lambda x: [x * 2 if len(x) > 40 else x], "batch size of 64"),
        (add_when_exporting(lambda x: x == 1), "outputs differ"),
        (add_when_exporting(lambda x: x.std((2, 3), keepdim=True) == 0), "outputs differ"),
        (
            lambda x: [torch.where(x == 0, x.detach(), x) if torch.compiler.is_exporting() else x],
            "flat or saturated",
        ),
        (lambda x: [x + (x * 255).long() * 2**24 % 7], "outputs differ"),
    ],
)
def test_translation_that_differs_only_in_special_cases_uses_callback(
    compute_results, reason, caplog
):
    module = OperatorSuite(compute_results)
    encoder = uapjax.Encoder.from_torch(module, SHAPE)
    assert reason in caplog.text
    assert_matches_pytorch(encoder, module, make_random_images(1, SHAPE).round())


@pytest.mark.parametrize("translate", [True, False])
@pytest.mark.parametrize("guard", ["assertion", "table"])
def test_from_torch_loads_module_that_requires_valid_pixels(guard, translate):
    """Its logits lie in [0, 1], so they have to be told apart from a sigmoid's."""

    def compute_results(x):
        if guard == "assertion":
            assert x.min() >= 0
        return [(x + torch.linspace(0, 1, 256)[(x * 255).long()]).mean((2, 3)) / 2]

    module = OperatorSuite(compute_results)
    classifier = Classifier.from_torch(module, SHAPE, translate)
    assert_matches_pytorch(classifier, module, make_random_images(2, SHAPE))


def test_module_runs_in_full_precision_after_user_sets_fp32_precision(request):
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    for setting in settings:
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = "tf32"
    precisions = set()

    def record_precisions(x):
        precisions.update(setting.fp32_precision for setting in settings)
        return x

    Classifier.from_torch(ConvNet(record_precisions), SHAPE, translate=False)
    assert precisions == {"ieee"}
    assert {setting.fp32_precision for setting in settings} == {"tf32"}


def branch_on_overwritten_constant(x):
    flags = torch.zeros(3)
    flags[:1].copy_(x.detach().abs().sum())
    return x if flags.any() else -x


def branch_under_no_grad(x):
    with torch.no_grad():
        sign = 1 if x.abs().sum() > 0 else -1
        offset = x.mean(1, keepdim=True)
    return sign * x + offset


@pytest.mark.parametrize("branch", [branch_on_overwritten_constant, branch_under_no_grad])
def test_from_torch_with_indirect_branch_on_images_uses_callback(branch):
    assert Classifier.from_torch(ConvNet(branch), SHAPE).architecture.startswith("torch:")


@pytest.mark.parametrize("variant", ["v1", "v1 in place", "v2", "buffers"])
def test_from_torch_translates_torchvision_normalize(variant):
    transforms = pytest.importorskip("torchvision.transforms")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    mean = (0.485, 0.456, 0.406)
    std = (0.229, 0.224, 0.225)
    normalize_class = v2.Normalize if variant == "v2" else transforms.Normalize
    normalize = normalize_class(mean, std, inplace=variant == "v1 in place")
    if variant == "buffers":
        del normalize.std
        normalize.register_buffer("std", torch.tensor(std))
    module = nn.Sequential(normalize, ConvNet())
    classifier = Classifier.from_torch(module, SHAPE)
    assert classifier.architecture.startswith("aten:")
    assert classifier.apply.is_batched
    normalize.inplace = False
    assert_matches_pytorch(classifier, module, make_random_images(3, SHAPE))


def test_from_torch_rejects_wrong_input_shape():
    with pytest.raises(uapjax.InputError, match="fails on images of shape"):
        Classifier.from_torch(ConvNet(), (8, 6, 1))


def test_from_torch_rejects_module_that_returns_probabilities():
    with pytest.raises(uapjax.InputError, match="probabilities"):
        Classifier.from_torch(ConvNet(postprocess=lambda logits: (logits.softmax(1), None)), SHAPE)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("test_efficientnet", {}), ("test_vit", {"img_size": 32, "depth": 1})],
)
def test_from_torch_translates_timm_models(name, settings):
    module = pytest.importorskip("timm").create_model(name, num_classes=5, **settings)
    assert Classifier.from_torch(module, (32, 32, 3)).params is not None  # a callback has none
