"""Combine several classifiers, or several encoders, into one model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from uapjax.core.classes import match_classes
from uapjax.core.classifier import Classifier, convert_to_logits
from uapjax.errors import InputError
from uapjax.store import digests


@dataclasses.dataclass(frozen=True)
class _EnsembleApply:
    """The `apply` function of an ensemble. Its `params` are a tuple of the members' params."""

    behavior_version: ClassVar[int] = 1  # also covers the members' `combine_outputs`

    members: tuple[tuple[Any, tuple[int, ...]], ...]  # the `apply` and `input_shape` of each
    combine_outputs: Callable[[Sequence[Array]], Array]
    class_orders: tuple[tuple[int, ...] | None, ...]  # each member's index of each class

    def __call__(self, params: tuple[Any, ...], images: Array) -> Array:
        outputs = []
        for (apply, input_shape), member_params in zip(self.members, params, strict=True):
            resized_images = jax.image.resize(images, (len(images), *input_shape), "bilinear")
            outputs.append(convert_to_logits(apply(member_params, resized_images), len(images)))
        return self.combine_outputs(
            [
                output if order is None else output[:, np.array(order)]
                for output, order in zip(outputs, self.class_orders, strict=True)
            ]
        )


def _match_class_order(
    class_names: Sequence[str] | None, member: Classifier
) -> tuple[int, ...] | None:
    """Return the member's index of each of `class_names`, or None if it has the same order."""
    if not class_names or member.class_names in (None, class_names):
        return None
    order = match_classes(class_names, member.class_names or ()).tolist()
    if sorted(order) != list(range(len(order))):
        raise InputError("the members of an ensemble have different class_names")
    return None if order == sorted(order) else tuple(order)


def ensemble(members: Sequence[Classifier]) -> Classifier:
    """Return a model that averages the members' logits, or concatenates their unit embeddings.

    It has the first member's input shape and preprocessing. The other members receive the image
    resized bilinearly. Classes are matched by name, in the order of the first member with names.

    Args:
        members: classifiers that have the same classes, or encoders. All must have the same
            number of color channels.

    Returns:
        A `Classifier` that maps (N, H, W, C) images to (N, classes) mean logits. For encoders, an
        `Encoder` with (N, sum of the members' sizes) embeddings of unit length, so that the cosine
        between two of them is the mean of the members' cosines.

    Raises:
        InputError: `members` is empty, mixes classifiers and encoders, or differs in classes or
            channels.

    Example:
        >>> import numpy as np
        >>> def apply(weights, images):
        ...     return images.reshape(len(images), -1) @ weights
        >>> members = [Classifier.from_function(apply, k * np.eye(2), (1, 2, 1)) for k in (2, 4)]
        >>> ensemble(members)(np.ones((1, 1, 2, 1))).tolist()
        [[3.0, 3.0]]
    """
    if not members:
        raise InputError("members is empty; an ensemble requires at least one classifier")
    first = members[0]
    if any(member.has_classes != first.has_classes for member in members):
        raise InputError(
            "an ensemble cannot mix classifiers and encoders; "
            "convert each encoder to a classifier with its with_head or zero_shot"
        )
    sizes = [
        (member.num_classes if member.has_classes else None, member.input_shape[2])
        for member in members
    ]
    if len(set(sizes)) > 1:
        raise InputError(
            "the members of an ensemble must have the same classes and color channels, "
            f"but their (num_classes, channels) are {sizes}"
        )
    class_names = next((member.class_names for member in members if member.class_names), None)
    class_orders = tuple(_match_class_order(class_names, member) for member in members)
    architectures: list[Any] = [
        (digests.hash_architecture(member), member.input_shape) for member in members
    ]
    architectures += [class_orders] if any(class_orders) else []
    return type(first)(
        apply=_EnsembleApply(
            tuple((member.apply, member.input_shape) for member in members),
            first.combine_outputs,
            class_orders,
        ),
        params=tuple(member.params for member in members),
        input_shape=first.input_shape,
        class_names=class_names,
        assumed_normalizations=sum((member.assumed_normalizations for member in members), ()),
        preprocessing=first.preprocessing,
        architecture=digests.hash_json(
            architectures if first.has_classes else [*architectures, "joined"]
        ),
        code_digest=digests.hash_json(
            [_EnsembleApply.behavior_version, *map(digests.hash_model_code, members)]
        ),
    )
