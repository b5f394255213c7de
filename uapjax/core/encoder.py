"""A model that maps images to embeddings, such as DINOv2 or CLIP's image tower."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.core import metrics
from uapjax.core.classifier import Classifier, convert_to_logits, run_model
from uapjax.core.output_checks import probe_model
from uapjax.errors import InputError

_MIN_EVALUATION_IMAGES = 3  # with fewer, an image's nearest neighbour cannot change


def normalize_rows(rows: Array) -> Array:
    """Scale each row to an L2 norm of 1. A zero row stays zero, and has a finite gradient."""
    return rows * jnp.maximum(jnp.square(rows).sum(axis=-1, keepdims=True), 1e-30) ** -0.5


def compute_cosine(first: Array, second: Array) -> Array:
    """Return the cosine between corresponding rows of `first` and `second`."""
    return (normalize_rows(first) * normalize_rows(second)).sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class _LinearHeadApply:
    """The `apply` function of an encoder that is followed by a linear layer."""

    encoder_apply: Any
    is_normalized: bool  # the embeddings are scaled to unit length first

    def __call__(self, params: dict[str, Any], images: Array) -> Array:
        embeddings = convert_to_logits(
            self.encoder_apply(params["encoder"], images), images.shape[0]
        )
        embeddings = normalize_rows(embeddings) if self.is_normalized else embeddings
        return embeddings @ params["params"]["weights"] + params["params"]["bias"]

    @property
    def features(self) -> Any:
        """The encoder's `features`. Like it, this attribute is missing for a plain function."""
        compute_features = self.encoder_apply.features
        return lambda params, images: compute_features(params["encoder"], images)


class Encoder(Classifier):
    """A model that maps images to (N, size) embeddings. Build and call it as a `Classifier`.

    `ProjectedNoise` lowers the cosine between an image's clean and attacked embeddings. In
    evaluation, an image's label is its nearest neighbour among the other images' clean embeddings.

    Example:
        >>> encoder = Encoder.from_function(lambda _, x: x.reshape(len(x), -1), None, (2, 2, 1))
        >>> encoder(jnp.zeros((5, 2, 2, 1))).shape
        (5, 4)
        >>> encoder.with_head(jnp.eye(4, 3)).num_classes
        3
    """

    attack_defaults: ClassVar[Mapping[str, Any]] = {
        "estimator": "minibatch",
        "has_random_start": True,  # the cosine has no gradient at zero
        "max_amplification": 1.0,  # it is controlled by a fooling rate
    }
    has_classes: ClassVar[bool] = False
    has_invariant_labels: ClassVar[bool] = False

    def with_head(self, weights: Any, bias: Any = 0.0, **description: Any) -> Classifier:
        """Return the classifier `embeddings @ weights + bias`.

        Args:
            weights: (size, classes).
            bias: a scalar, or (classes,).
            **description: as for `Classifier.from_function`.

        Returns:
            A classifier. Training it changes only the head.
        """
        weights = jnp.asarray(weights, jnp.float32)
        if weights.shape[:-1] != (self.num_classes,):
            raise InputError(
                f"weights: expected ({self.num_classes}, classes), not {weights.shape}"
            )
        return self._attach_head(weights, bias, description, is_normalized=False)

    def zero_shot(self, text_embeddings: Any, scale: float = 100, **description: Any) -> Classifier:
        """Return CLIP's zero-shot classifier: `scale` times the cosine with each text embedding.

        Args:
            text_embeddings: one row per class, (classes, size).
            scale: the factor from cosines to logits.
            **description: as for `Classifier.from_function`.

        Returns:
            A classifier. Training it changes only the head.
        """
        rows = jnp.asarray(text_embeddings, jnp.float32)
        if rows.shape[1:] != (self.num_classes,):
            raise InputError(
                f"text_embeddings: expected (classes, {self.num_classes}), not {rows.shape}"
            )
        return self._attach_head(
            scale * normalize_rows(rows).T, 0.0, description, is_normalized=True
        )

    def _attach_head(
        self, weights: Array, bias: Any, description: dict[str, Any], is_normalized: bool
    ) -> Classifier:
        head = {"weights": weights, "bias": jnp.zeros_like(weights[0]) + jnp.asarray(bias)}
        description.setdefault("preprocessing", self.preprocessing)
        return Classifier.from_function(
            _LinearHeadApply(self.apply, is_normalized),
            {"encoder": self.params, "params": head},  # training updates only "params"
            self.input_shape,
            **description,
        ).replace(assumed_normalizations=self.assumed_normalizations)

    # The meaning of the outputs. `Classifier` documents these methods.

    def check_outputs(self) -> None:
        probe_model(functools.partial(run_model, self), self.input_shape)

    def require_classes(self, purpose: str) -> None:
        raise InputError(
            f"{purpose} needs classes, and this model gives embeddings; "
            "make it a classifier with its with_head or zero_shot"
        )

    def resolve_target(self, target: Any) -> None:
        if target is not None:
            self.require_classes("a target")

    @staticmethod
    def combine_outputs(outputs: Sequence[Array]) -> Array:
        """Concatenate unit embeddings, so that a cosine is the mean of the members' cosines."""
        embeddings = [normalize_rows(output) for output in outputs]
        return jnp.concatenate(embeddings, axis=1) * len(outputs) ** -0.5

    def decode_outputs(self, outputs: Array) -> Array:
        return outputs

    def select_loss(self, loss_name: str) -> str:
        return "embedding_cosine"

    def measure_success(
        self, outputs: Array, labels: Array, is_targeted: bool
    ) -> tuple[Array, Array]:
        """Return the cosine distance from the clean embeddings, `labels`, for both measures."""
        distance = 1 - compute_cosine(outputs, labels)
        return distance, distance

    def report_success(self, mean_success: Array, is_targeted: bool) -> dict[str, Array]:
        return {}  # the loss is the cosine already

    def summarize_outputs(self, outputs: Array) -> Array:
        return outputs

    def get_decisions(self, summaries: np.ndarray) -> np.ndarray:
        return summaries

    def is_invalid(self, summaries: np.ndarray) -> np.ndarray:
        return ~np.isfinite(summaries).all(axis=1)

    def assign_labels(self, summaries: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Label each embedding with the index of its nearest neighbour among the clean ones."""
        return [metrics.find_nearest_neighbors(rows, summaries[0]) for rows in summaries]

    def compute_scores(
        self, summaries: Mapping[str, np.ndarray], target: Any, true_labels: Any
    ) -> dict[str, float | None]:
        """Return the mean cosines with the clean embeddings."""
        clean = summaries["clean"]
        if len(clean) < _MIN_EVALUATION_IMAGES:
            raise InputError(
                "an encoder is scored by nearest neighbours, which takes "
                f"{_MIN_EVALUATION_IMAGES} images or more; data has {len(clean)}"
            )
        cosines = {
            name: metrics.compute_mean_cosine(clean, rows) for name, rows in summaries.items()
        }
        return {"cosine": cosines["attacked"], "random_cosine": cosines.get("random")}

    def describe_decision(self, decision: Any, clean_decision: Any) -> tuple[str, bool]:
        return (
            f"cosine {metrics.compute_mean_cosine(decision[None], clean_decision[None]):.2f}",
            False,
        )
