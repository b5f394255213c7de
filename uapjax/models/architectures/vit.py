"""The Vision Transformer (Dosovitskiy et al., 2021), for checkpoints of `transformers`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from uapjax.models.architectures.layers import apply_layers, make_conv
from uapjax.models.weights import Tensors


def _make_layer_norm(config: Mapping[str, Any], rngs: nnx.Rngs) -> nnx.LayerNorm:
    epsilon = config.get("layer_norm_eps", 1e-12)
    return nnx.LayerNorm(config["hidden_size"], epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def _apply_gelu(x: Array) -> Array:
    """Apply the exact GELU. `jax.nn.gelu` computes it with erfc, which is several times slower."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class TransformerBlock(nnx.Module):
    """Self-attention and an MLP, each with layer normalization before it and a shortcut."""

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        make_projection = partial(
            nnx.Linear, width, width, use_bias=config.get("qkv_bias", True), rngs=rngs
        )
        self.head_count = config["num_attention_heads"]
        self.query = make_projection()
        self.key = make_projection()
        self.value = make_projection()
        self.mix = nnx.Linear(width, width, rngs=rngs)
        self.expand = nnx.Linear(width, config["intermediate_size"], rngs=rngs)
        self.contract = nnx.Linear(config["intermediate_size"], width, rngs=rngs)
        self.layernorm_before = _make_layer_norm(config, rngs)
        self.layernorm_after = _make_layer_norm(config, rngs)

    def __call__(self, x: Array, query_count: int | None = None) -> Array:
        """Map (N, tokens, width) to the outputs of the first `query_count` tokens, or of all."""
        tokens = self.layernorm_before(x)
        x = x[:, :query_count]
        projections = (self.query(tokens[:, :query_count]), self.key(tokens), self.value(tokens))
        query, key, value = (  # each is (N, heads, tokens, width / heads)
            projection.reshape(*projection.shape[:2], self.head_count, -1).swapaxes(1, 2)
            for projection in projections
        )
        attention = jax.nn.softmax(query * query.shape[-1] ** -0.5 @ key.swapaxes(2, 3))
        x += self.mix((attention @ value).swapaxes(1, 2).reshape(x.shape))
        return x + self.contract(_apply_gelu(self.expand(self.layernorm_after(x))))


class ViT(nnx.Module):
    """`config` is the model's config.json, and `tensors` determines the number of classes."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, config: Mapping[str, Any], tensors: Tensors, rngs: nnx.Rngs) -> None:
        width = config["hidden_size"]
        patch_size = config["patch_size"]
        token_count = (config["image_size"] // patch_size) ** 2 + 1
        self.patches = make_conv(
            3, width, patch_size, rngs, stride=patch_size, padding=0, bias=True
        )
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.position_embeddings = nnx.Param(jnp.zeros((1, token_count, width)))
        self.layer = nnx.List(
            [TransformerBlock(config, rngs) for _ in range(config["num_hidden_layers"])]
        )
        self.layernorm = _make_layer_norm(config, rngs)
        self.classifier = nnx.Linear(width, len(tensors["classifier.weight"]), rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = self.patches(images)
        x = x.reshape(len(x), -1, x.shape[-1])
        x = jnp.concatenate([self.cls_token[...].repeat(len(x), axis=0), x], axis=1)
        *blocks, last_block = self.layer
        x = apply_layers(blocks, x + self.position_embeddings[...])
        # The head reads only the class token, so the last block computes no other.
        return self.classifier(self.layernorm(last_block(x, query_count=1)[:, 0]))
