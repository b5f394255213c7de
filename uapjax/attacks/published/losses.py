"""The losses of published attacks, in the convention of `uapjax.losses`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks import losses
from uapjax.backend.activations import Activations
from uapjax.core.decisions import split_logits
from uapjax.core.encoder import compute_cosine

_EPSILON = 1e-9


def df_uap_margin(logits: Array, labels: Array) -> Array:
    return jnp.minimum(losses.margin(logits, labels), 10)


def df_uap_targeted_margin(logits: Array, labels: Array) -> Array:
    """Only the target's logit is differentiated."""
    target_logits, other_logits = split_logits(logits, labels)
    return jnp.maximum(lax.stop_gradient(other_logits.max(axis=-1)) - target_logits, -10)


def tsc_uap_cross_entropy(logits: Array, labels: Array) -> Array:
    return jnp.minimum(losses.cross_entropy(logits, labels), 12)


def uncentered_cosine(logits: Array, labels: Array, clean_logits: Array) -> Array:
    return -compute_cosine(logits, clean_logits)


def fg_uap_cosine(
    logits: Array, labels: Array, activations: Activations, clean_activations: Activations
) -> Array:
    return -compute_cosine(activations.embeddings, clean_activations.embeddings)


def fg_uap_targeted_cosine(
    logits: Array, labels: Array, activations: Activations, clean_activations: Activations
) -> Array:
    cosine = compute_cosine(activations.embeddings, clean_activations.embeddings)
    return cosine + 0.1 * losses.cross_entropy(logits, labels)


def _list_energies(layers: list[Array], fraction: float) -> Array:
    """Return ‖a‖² for the first `fraction` of `layers`, (layers, N)."""
    layers = layers[: max(int(fraction * len(layers)), 1)]
    return jnp.stack([jnp.square(layer.astype(jnp.float32)).sum(axis=1) for layer in layers])


def _sum_log_energies(layers: list[Array], fraction: float) -> Array:
    return jnp.log(_list_energies(layers, fraction) / 2 + _EPSILON).sum(axis=0)


def gd_uap_energy(logits: Array, labels: Array, activations: Activations) -> Array:
    return _sum_log_energies(activations.convolutions, 1)


def trm_uap_ratio(
    logits: Array,
    labels: Array,
    activations: Activations,
    positive_fraction: float = 0.8,
    negative_fraction: float = 0.7,
    negative_weight: float = 1.0,
) -> Array:
    """The defaults are the authors' (p, n, λ) for VGG-16."""
    positive_parts = [jax.nn.relu(layer) for layer in activations.convolutions]
    negative_parts = [jax.nn.relu(-layer) for layer in activations.convolutions]
    negative_norms = jnp.sqrt(_list_energies(negative_parts, negative_fraction) + _EPSILON)
    negative_term = jnp.log(negative_norms / 2).sum(axis=0)
    return _sum_log_energies(positive_parts, positive_fraction) - negative_weight * negative_term


def psp_uap_energy(
    logits: Array,
    labels: Array,
    activations: Activations,
    clean_logits: Array,
    layer_fraction: float = 0.7,
    temperature: float = 3.0,
) -> Array:
    """Weight an image by 1/KL, so that those not yet fooled count most. Defaults: ResNet-50's."""
    clean, attacked = (jax.nn.log_softmax(z / temperature) for z in (clean_logits, logits))
    divergence = temperature**2 * (jnp.exp(clean) * (clean - attacked)).sum(axis=-1)
    weights = lax.stop_gradient(1 / jnp.maximum(divergence, 1e-4))
    return weights * _sum_log_energies(activations.convolutions, layer_fraction)
