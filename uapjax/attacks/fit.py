"""The pure loop: fit a perturbation to an array of images."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks import steps
from uapjax.attacks.base import Attack, Batch, Plan, count_batches
from uapjax.attacks.rates import compute_outputs, validate_image_array
from uapjax.backend import sizing
from uapjax.backend.branching import compute_if
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled
from uapjax.core.threats import derive_image_keys
from uapjax.errors import InputError
from uapjax.pytree import format_repr


class FitResult(NamedTuple):
    """The result of `fit`. If the attack stopped early, the rest of `history` and `scores` is NaN.

    Attributes:
        delta: the perturbation, (H, W, C).
        history: each scalar of `info`, with one value for each step.
        scores: one for each call of the attack's `validate`.
        steps: the number of steps taken.
        state: the attack's last state.
    """

    delta: Array
    history: dict[str, Array]
    scores: Array
    steps: Array
    state: Any

    def __repr__(self) -> str:
        return format_repr(FitResult, {"delta": self.delta, "history": list(self.history)})


def _list_batch_indices(key: Array, image_count: int, plan: Plan) -> Array:
    """Return the image indices of the whole run, (steps, batch size)."""
    epoch_count = count_batches(plan.steps, count_batches(image_count, plan.batch_size))
    shuffle = jax.vmap(partial(steps.shuffle_epoch, image_count=image_count, plan=plan), (None, 0))
    indices = shuffle(jax.random.key_data(key), jnp.arange(epoch_count))
    return indices.reshape(-1, plan.batch_size)[: plan.steps]


@partial(jax.jit, static_argnames="plan")
def _fit(
    key: Array,
    model: Classifier,
    images: Array,
    attack: Attack,
    initial_delta: Array | None,
    plan: Plan,
) -> FitResult:
    scoring_model = model.prepare()
    attack_model = model.prepare(plan.precision)
    outputs = lax.stop_gradient(compute_outputs(scoring_model, images))
    labels = model.decode_outputs(outputs)
    interval = plan.validate_every

    def compute_fooling_rate(delta: Array, clip: bool) -> Array:
        def perturb(images: Array, indices: Array) -> Array:
            return attack.ball.put(derive_image_keys(key, indices), images, delta, clip)

        model.require_classes("a fooling rate inside fit")
        attacked_labels = model.decode_outputs(compute_outputs(scoring_model, images, perturb))
        return is_fooled(labels, attacked_labels).mean(dtype=jnp.float32)

    def validate(state: Any) -> tuple[Any, Array]:
        state, score = attack.validate(state, compute_fooling_rate)
        return state, jnp.float32(score)

    def take_step(state: Any, step: Array, indices: Array) -> tuple[Any, Any]:
        """Return the next state and the step's record: its scalars, its score, and a 1."""
        batch = Batch(images[indices], labels[indices], indices >= 0, indices)
        if plan.uses_outputs:
            batch = batch.replace(outputs=outputs[indices])
        state, info = steps.take_step(attack, key, step, state, attack_model, batch)
        score = jnp.float32(jnp.nan)
        if interval:
            is_due = (step + 1) % interval == 0
            state, score = lax.cond(is_due, validate, lambda state: (state, score), state)
        return state, (jax.tree.map(jnp.float32, steps.select_scalars(info)), score, jnp.float32(1))

    def step_unless_done(state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        is_done = attack.done(state)
        if is_done is False:
            return take_step(state, *inputs)
        _, record = jax.eval_shape(take_step, state, *inputs)
        nan_record = jax.tree.map(lambda _: jnp.float32(jnp.nan), record)
        return compute_if(
            jnp.logical_not(is_done), lambda: take_step(state, *inputs), (state, nan_record)
        )

    def run_restart(inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        state = steps.start_restart(attack, key, model, inputs[0][0])
        return lax.scan(step_unless_done, state, inputs)

    inputs = jnp.arange(plan.steps, dtype=jnp.int32), _list_batch_indices(key, len(images), plan)
    if sizing.should_vmap_restarts(attack_model, plan, runs_per_device=1):
        shape = (plan.restarts, plan.restart_steps)
        step_count = plan.restarts * plan.restart_steps
        restart_inputs = jax.tree.map(lambda x: x[:step_count].reshape(shape + x.shape[1:]), inputs)
        states, restart_records = jax.vmap(run_restart)(restart_inputs)
        state = steps.merge_restarts(attack, states, model)
        remaining_inputs = jax.tree.map(lambda x: x[step_count:], inputs)
        state, records = lax.scan(step_unless_done, state, remaining_inputs)
        records = jax.tree.map(jnp.append, restart_records, records)
    else:
        state, records = lax.scan(
            step_unless_done, steps.init_state(attack, key, model, initial_delta), inputs
        )
    history, scores, ones = records
    scores = scores[interval - 1 :: interval] if interval else scores[:0]
    return FitResult(
        steps.get_final_delta(attack, state), history, scores, (ones == 1).sum(), state
    )


def fit(
    key: Array, classifier: Classifier, images: Any, attack: Attack, *, initial_delta: Any = None
) -> FitResult:
    """Run an attack as a pure function. `jit` and `vmap` apply, over keys, radii and weights.

    Args:
        key: a random key. With `jax.random.key(seed)`, the steps are those of `craft` with `seed`.
        classifier: the model.
        images: (N, H, W, C), floats in [0, 1] or uint8; None for `DataFree`.
        attack: `ProjectedNoise`, `UniversalDeepFool`, or any other `Attack`.
        initial_delta: an array or a `Perturbation` to start from. It is projected onto the ball.

    Returns:
        A `FitResult`, whose `delta` is (H, W, C).

    Example:
        >>> from uapjax import Ball, ProjectedNoise
        >>> affine = Classifier.from_function(
        ...     lambda w, x: x.reshape(-1, 2) @ w - 4.5, jnp.array([3.0, 4.0]), (1, 2, 1))
        >>> attack = ProjectedNoise(Ball("linf", 0.25), gradients=10)
        >>> result = fit(jax.random.key(0), affine, jnp.full((1, 1, 2, 1), 0.5), attack)
        >>> result.delta.ravel().tolist(), result.history["loss"].shape
        ([0.25, 0.25], (10,))
    """
    steps.check_task(attack, classifier)
    if isinstance(key, int):
        raise InputError(f"key must be a random key, not an integer: pass jax.random.key({key})")
    images = validate_image_array(classifier, steps.resolve_images(attack, classifier, images))
    attack, initial_delta = steps.resolve_warm_start(attack, classifier, initial_delta)
    attack, plan = steps.resolve_plan(attack, classifier, len(images), initial_delta)
    return _fit(key, classifier, images, attack, initial_delta, plan)
