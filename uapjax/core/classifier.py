"""An image classifier as a pytree: its weights are leaves, and everything else is static."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend import rewrite
from uapjax.backend.accelerator.rules import AcceleratorRules
from uapjax.backend.activations import Activations, record_activations
from uapjax.backend.cpu.rules import CpuRules
from uapjax.backend.graph import record_layer_outputs
from uapjax.backend.precision import PRECISIONS
from uapjax.backend.sizing import is_on_cpu
from uapjax.core.classes import find_class, get_short_class_name, resolve_class_names
from uapjax.core.decisions import compute_log_odds, is_fooled, predict_labels
from uapjax.core.metrics import compute_class_rates
from uapjax.core.normalization import Normalization
from uapjax.core.output_checks import check_logits
from uapjax.core.pixels import check_shape, check_units, convert_to_float
from uapjax.core.preprocessing import Preprocessing
from uapjax.errors import InputError, check_choice
from uapjax.pytree import PyTree, static

_TOP_K = 5  # the classes that evaluation keeps for each image


def _read_environment_flag(variable: str, default: bool) -> bool:
    value = os.environ.get(variable)
    return value.lower() not in ("0", "false", "off", "no") if value else default


class Classifier(PyTree):
    """A model that maps NHWC pixels in [0, 1] to logits, in inference mode.

    Build one with a `from_` method or `uapjax.load_model`, and pass it to `jit` as an argument.
    By default it computes in full float32.

    Attributes:
        apply: the function `apply(params, images) -> logits`.
        params: the weights.
        input_shape: (H, W, C).
        class_names: one name for each logit.
        preprocessing: how an image of another size becomes an input.
        architecture: if set, it identifies `apply` in run ids.
        code_digest: if set, it identifies the implementation of that architecture in run ids.
        precision: the argument of the last `prepare`.
        cpu_rewrite: on a CPU, replace the layers with faster equivalents.
        accelerator_rewrite: replace the layers with equivalents for a GPU or TPU. If it is set on
            a CPU, it takes precedence over `cpu_rewrite`.
        assumed_normalizations: for the model, or for each member of an ensemble: the normalisation
            that was assumed because its checkpoint records none, or else None.
        prepared: the weights as `prepare` rearranged them. `replace` discards it.

    Example:
        >>> classifier = Classifier.from_function(
        ...     lambda weights, images: images.reshape(-1, 2) @ weights, jnp.eye(2), (1, 2, 1))
        >>> classifier(jnp.array([0.25, 0.75]).reshape(1, 1, 2, 1)).tolist()
        [[0.25, 0.75]]
    """

    apply: rewrite.Apply = static()
    params: Any
    input_shape: tuple[int, ...] = static()
    class_names: tuple[str, ...] | None = static(default=None)
    preprocessing: Preprocessing = static(default=Preprocessing())
    architecture: str | None = static(default=None)
    code_digest: str | None = static(default=None)
    precision: str = static(default="float32")
    cpu_rewrite: bool = static(
        default_factory=lambda: _read_environment_flag("UAPJAX_CPU_REWRITE", True)
    )
    accelerator_rewrite: bool = static(
        default_factory=lambda: _read_environment_flag(
            "UAPJAX_ACCELERATOR_REWRITE", not is_on_cpu()
        )
    )
    assumed_normalizations: tuple[Normalization | None, ...] = static(default=(None,))
    prepared: rewrite.PreparedLayers | None = dataclasses.field(default=None, init=False)

    # Overrides of `ProjectedNoise`'s defaults, by the names in `attacks.noise.defaults.Defaults`.
    attack_defaults: ClassVar[Mapping[str, Any]] = {}
    has_classes: ClassVar[bool] = True  # the outputs can be compared with a data set's labels
    has_invariant_labels: ClassVar[bool] = True  # an augmented image keeps the original's label

    # Construction

    @classmethod
    def from_function(
        cls,
        fn: rewrite.Apply,
        params: Any,
        input_shape: Sequence[int],
        *,
        class_names: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> Self:
        """Wrap a JAX function.

        Args:
            fn: `fn(params, images)` maps (N, H, W, C) floats to (N, classes) logits. A single
                logit z is read as the two logits [0, z].
            params: the weights, as any pytree of arrays.
            input_shape: (H, W, C).
            class_names: one name for each logit.
            preprocessing: how an image of another size becomes an input.

        Returns:
            The classifier.

        Raises:
            InputError: the model is in training mode, or does not return logits.
        """
        if len(input_shape) != 3 or min(input_shape) < 1:
            raise InputError(f"input_shape must be (height, width, channels), not {input_shape}")
        classifier = cls(
            fn,
            jax.tree.map(jnp.asarray, params),
            tuple(map(int, input_shape)),
            None if class_names is None else tuple(map(str, class_names)),
            preprocessing or Preprocessing(),
        )
        classifier.check_outputs()
        return classifier

    @classmethod
    def from_nnx(
        cls,
        model: Any,
        input_shape: Sequence[int],
        *,
        call_kwargs: dict[str, Any] | None = None,
        **description: Any,
    ) -> Self:
        """Wrap a copy of a Flax NNX model, in inference mode.

        Args:
            model: an `nnx.Module` that maps (N, H, W, C) floats to logits.
            input_shape: (H, W, C).
            call_kwargs: further keywords for each call of `model`.
            **description: as for `from_function`.

        Returns:
            The classifier.
        """
        from uapjax.core.adapters import split_nnx

        apply, state = split_nnx(model, call_kwargs or {})
        return cls.from_function(apply, state, input_shape, **description)

    @classmethod
    def from_linen(
        cls,
        module: Any,
        variables: Any,
        input_shape: Sequence[int],
        *,
        call_kwargs: dict[str, Any] | None = None,
        **description: Any,
    ) -> Self:
        """Wrap a Flax Linen module and its variables, in inference mode.

        Args:
            module: a `linen.Module` that maps (N, H, W, C) floats to logits.
            variables: all of its collections, such as "params" and "batch_stats".
            input_shape: (H, W, C).
            call_kwargs: further keywords for each call of `module.apply`.
            **description: as for `from_function`.

        Returns:
            The classifier.
        """
        from uapjax.core.adapters import wrap_linen

        apply = wrap_linen(module, call_kwargs or {})
        return cls.from_function(apply, variables, input_shape, **description)

    @classmethod
    def from_torch(
        cls, module: Any, input_shape: Sequence[int], translate: bool = True, **description: Any
    ) -> Self:
        """Translate a PyTorch module into JAX.

        Args:
            module: a `torch.nn.Module` that maps NCHW pixels in [0, 1] to logits.
            input_shape: (H, W, C), with the channels last.
            translate: if False, PyTorch runs a copy of the module through a callback. That is also
                the fallback, with a warning, when the translation fails.
            **description: as for `from_function`.

        Returns:
            The classifier, which takes NHWC images like any other.
        """
        from uapjax.backend.pytorch import callback, translation

        def wrap_function(apply: rewrite.Apply, params: Any) -> Any:
            return cls.from_function(apply, params, input_shape, **description)

        torch_apply = callback.TorchApply(module)
        # On a CPU, checking the outputs through PyTorch avoids compiling the translation for it.
        checked_classifier = wrap_function(torch_apply, None) if is_on_cpu() else None
        translated = translation.translate_module(module, input_shape) if translate else None
        if translated:
            torch_apply.release_module()
        apply, params = translated or (torch_apply, None)
        classifier = checked_classifier or wrap_function(apply, params)
        return classifier.replace(
            apply=apply, params=params, architecture=apply.digest, code_digest=apply.digest
        )

    # Running the model

    def __call__(self, images: Any) -> Array:
        """Map (N, H, W, C) floats in [0, 1], or uint8, to (N, classes) logits."""
        return run_model(self, self.validate_images(images))

    def features(self, images: Any) -> Mapping[str, Array]:
        """Return each layer's activations. They are differentiable.

        Flax and PyTorch layers are named by their paths, such as "layer1.0.conv2". A plain
        function's convolutions and matrix products are numbered: "conv0", "dense0".

        Args:
            images: (N, H, W, C), floats in [0, 1] or uint8.

        Returns:
            An (N, ...) array for each layer name, in the order in which the layers run.
        """
        return _compute_features(self, self.validate_images(images))

    def activations(self, images: Any) -> Activations:
        """Return the hidden values that published losses read, for a model of any library.

        Args:
            images: (N, H, W, C), floats in [0, 1] or uint8.

        Returns:
            A named tuple. `convolutions` lists each convolution's outputs before its bias, as
            (N, size); `embeddings` are the inputs of the last linear layer, (N, size).
        """
        return _compute_activations(self, self.validate_images(images))

    @property
    def num_classes(self) -> int:
        """The number of logits."""
        images = jax.ShapeDtypeStruct((1, *self.input_shape), jnp.float32)
        return run_model.eval_shape(self, images).shape[-1]

    @property
    def assumed_normalization(self) -> str | None:
        """The names of any `assumed_normalizations`, as every result states them."""
        return " + ".join(map(str, filter(None, self.assumed_normalizations))) or None

    def validate_images(self, images: Any) -> Any:
        """Return `images` as an array, or raise `InputError` if its shape or units are wrong."""
        if np.shape(images) == self.input_shape:
            raise InputError("the model takes a batch; for one image use image[None]")
        check_shape(np.shape(images)[1:], self.input_shape)
        images = images if hasattr(images, "dtype") else jnp.asarray(images)
        check_units(images)
        return images

    # Copies

    def prepare(self, precision: str = "float32") -> Self:
        """Fold and rearrange the weights once, so that later calls are faster.

        The attacks do this themselves. To change the weights of the result, use `with_params`.

        Args:
            precision: "float32"; "mixed", for float32 logits and a backward pass in bfloat16; or
                "fast", for both passes in bfloat16. A CPU uses it only to multiply in wide layers.

        Returns:
            A classifier that computes the same function.
        """
        check_choice("precision", precision, PRECISIONS)
        rules = _select_rules(self, precision)
        if precision == self.precision and (self.prepared is not None or rules is None):
            return self
        classifier = self.replace(precision=precision)
        if rules is not None:
            object.__setattr__(classifier, "prepared", _prepare_weights(rules, classifier))
        return classifier

    def disable_rewrite(self) -> Self:
        """Return a copy that runs the model as it was written, in float32 on every device."""
        return self.replace(cpu_rewrite=False, accelerator_rewrite=False)

    def with_params(self, params: Any) -> Self:
        """Return a float32 copy with other weights, which have the structure of `self.params`."""
        return self.replace(params=params, precision="float32")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its fields. A new `apply` resets `architecture`."""
        if "apply" in changes:
            changes = {"architecture": None, "code_digest": None} | changes
        return super().replace(**changes)

    def __repr__(self) -> str:
        weight_count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"{type(self).__name__}(input_shape={self.input_shape}, {weight_count:,} weights)"

    # The meaning of the outputs. `Encoder` overrides every method from here on.

    def check_outputs(self) -> None:
        """Raise `InputError` if the model is in training mode, or does not return logits."""
        if self.class_names is not None and len(self.class_names) != self.num_classes:
            raise InputError(
                f"{len(self.class_names)} class names for a model with {self.num_classes} classes"
            )
        check_logits(functools.partial(run_model, self), self.input_shape)

    def require_classes(self, purpose: str) -> None:
        """Raise `InputError` if the outputs are not logits, which `purpose` needs."""

    def resolve_target(self, target: Any) -> Any:
        """Return the index of `target`: an index, a name, a WordNet id, or None."""
        if isinstance(target, str):
            target = find_class(
                target, self.class_names or resolve_class_names((), self.num_classes) or ()
            )
        if not isinstance(target, jax.core.Tracer | None) and target not in range(self.num_classes):
            raise InputError(f"the target {target} is not a class from 0 to {self.num_classes - 1}")
        return target

    @staticmethod
    def combine_outputs(outputs: Sequence[Array]) -> Array:
        """Return an ensemble's output, given its members' `outputs`: the mean of their logits."""
        return jnp.mean(jnp.stack(outputs), axis=0)

    def decode_outputs(self, outputs: Array) -> Array:
        """Return the decisions that an attack tries to change: the predicted classes, (N,)."""
        return predict_labels(outputs)

    def select_loss(self, loss_name: str) -> str:
        """Return the name of the loss to use when `loss_name` is requested."""
        if loss_name == "embedding_cosine":
            raise InputError(f"loss={loss_name!r} is for an Encoder, and this model gives logits")
        return loss_name

    def measure_success(
        self, outputs: Array, labels: Array, is_targeted: bool
    ) -> tuple[Array, Array]:
        """Return an attack's success on each image, and its distance from the decision boundary.

        `labels` are the clean predictions or, if `is_targeted`, the target classes.
        """
        predictions = predict_labels(outputs)
        success = predictions == labels if is_targeted else is_fooled(labels, predictions)
        return success, jnp.abs(compute_log_odds(outputs, labels))

    def report_success(self, mean_success: Array, is_targeted: bool) -> dict[str, Array]:
        """Return the entries of a step's `info` for the mean of `measure_success`."""
        return {"targeted_rate" if is_targeted else "fooling_rate": mean_success}

    def summarize_outputs(self, outputs: Array) -> Array:
        """Return what evaluation keeps of each output, (N, K): the top classes, best first."""
        _, top_classes = lax.top_k(outputs, min(_TOP_K, outputs.shape[1]))
        return top_classes.at[:, 0].set(self.decode_outputs(outputs))

    def get_decisions(self, summaries: np.ndarray) -> np.ndarray:
        """Return what `decode_outputs` gives, from (..., K) results of `summarize_outputs`."""
        return summaries[..., 0]

    def is_invalid(self, summaries: np.ndarray) -> np.ndarray:
        """Return whether each of (N, K) `summaries` comes from NaN or infinite outputs."""
        return summaries[:, 0] < 0

    def assign_labels(self, summaries: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the (N,) integer labels that the fooling rate compares, for each of `summaries`.

        `summaries` has an (N, K) array for each condition, the clean images first.
        """
        return [self.get_decisions(rows) for rows in summaries]

    def compute_scores(
        self, summaries: Mapping[str, np.ndarray], target: Any, true_labels: Any
    ) -> dict[str, float | None]:
        """Return the fields of `Evaluation` that are specific to this type of model.

        `summaries` has an (N, K) array for "clean", for "attacked", and for each control.
        """
        rates = compute_class_rates(summaries["clean"], summaries["attacked"], target, true_labels)
        if self.num_classes > _TOP_K:
            return rates
        return {name: rate for name, rate in rates.items() if not name.startswith("top5")}

    def describe_decision(self, decision: Any, clean_decision: Any) -> tuple[str, bool]:
        """Return a caption for one image's decision, and whether the image's class changed."""
        caption = get_short_class_name(self.class_names, int(decision))
        return caption, bool(is_fooled(clean_decision, decision))


def _select_rules(classifier: Classifier, precision: str) -> rewrite.Rules | None:
    """Return the rules that rewrite the model's layers for this device, or None for no rewrite."""
    reduced_precision = PRECISIONS[precision]
    if classifier.accelerator_rewrite:
        return AcceleratorRules(reduced_precision)
    return CpuRules(reduced_precision) if classifier.cpu_rewrite and is_on_cpu() else None


@functools.partial(jax.jit, static_argnames="rules")
def _prepare_weights(rules: rewrite.Rules, classifier: Classifier) -> rewrite.PreparedLayers:
    with jax.default_matmul_precision("highest"):
        return rewrite.prepare_model(
            rules, classifier.apply, classifier.params, classifier.input_shape
        )


def _run_rewritten(classifier: Classifier, apply: Callable[..., Any], images: Array) -> Any:
    rules = _select_rules(classifier, classifier.precision)
    images = convert_to_float(images)
    # GPUs and TPUs default to reduced precision, in which a prediction can depend on the batch.
    with jax.default_matmul_precision("highest"):
        if rules is None:
            return apply(classifier.params, images)
        return rewrite.run_rewritten(rules, apply, classifier.params, images, classifier.prepared)


@jax.jit
def run_model(classifier: Classifier, images: Array) -> Array:
    """Return the model's outputs, without checking the shape or the units of `images`."""
    return convert_to_logits(_run_rewritten(classifier, classifier.apply, images), images.shape[0])


@jax.jit
def _compute_features(classifier: Classifier, images: Array) -> Mapping[str, Array]:
    default_features = functools.partial(record_layer_outputs, classifier.apply)
    features = getattr(classifier.apply, "features", default_features)
    # JAX would sort the keys of a plain dict.
    return _run_rewritten(
        classifier, lambda *args: collections.OrderedDict(features(*args)), images
    )


@jax.jit
def _compute_activations(classifier: Classifier, images: Array) -> Activations:
    record = functools.partial(record_activations, classifier.apply)
    return _run_rewritten(classifier, record, images)


def convert_to_logits(outputs: Any, image_count: int) -> Array:
    """Return a model's `outputs` as float32 (image_count, classes), or raise `InputError`."""
    if not hasattr(outputs, "shape"):
        raise InputError(f"the model must return logits, not a {type(outputs).__name__}")
    if outputs.ndim not in (1, 2) or outputs.shape[0] != image_count:
        raise InputError(
            f"the model must return logits of shape ({image_count}, classes) for "
            f"{image_count} images, not {outputs.shape}"
        )
    logits = outputs.reshape(image_count, -1).astype(jnp.float32)
    return jnp.pad(logits, ((0, 0), (1, 0))) if logits.shape[1] == 1 else logits
