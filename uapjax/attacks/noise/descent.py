"""Projected gradient descent on one perturbation: the algorithm of `ProjectedNoise`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from uapjax.attacks import losses, schedules
from uapjax.attacks.base import Attack, Batch, Info, Plan
from uapjax.attacks.noise.estimators import Estimate, Minibatch
from uapjax.attacks.noise.objective import Objective
from uapjax.attacks.noise.optimizers import Optimizer
from uapjax.attacks.noise.recipes import ParameterizationChoice, Recipe, select_value
from uapjax.core.classifier import Classifier
from uapjax.pytree import PyTree, static

_SMOOTHED_STEPS = 4  # the clip's slope is averaged over the distance of this many steps
# Gradients are taken at a multiple of v that keeps the success rate near a set point.
_AMPLIFICATION_GAIN = 0.2  # the change in its logarithm, for each unit of error in the rate
_INITIAL_AMPLIFICATION = 2.0
_AMPLIFIED_FRACTION = 0.5  # of a run, over which its limit falls to 1; a trial is scored after it


def _detach_zeros(gradient: Array) -> Array:
    """Keep the derivative of a run finite: that of Adam's square root is infinite at zero."""
    return jnp.where(jnp.abs(gradient) < 1e-12, jax.lax.stop_gradient(gradient), gradient)


class DescentState(PyTree):
    delta: Array  # v, the perturbation
    params: Any  # θ, which the parameterisation decodes to v
    optimizer_state: optax.OptState
    step: Array
    step_count: Array  # the length of the schedule
    amplification: Array  # a, before its limit is applied
    max_amplification: Array  # of the current recipe
    recipe_index: Array
    is_trial: Array  # this is a short run, whose second half is scored
    recipe_descriptions: tuple[Any, ...] = static()


class ProjectedDescent(Attack):
    """Minimise objective(v) + penalty·‖v‖² over v in the ball. No setting has a default here."""

    objective: Objective
    recipes: Sequence[Recipe] = static()
    augmentation: Callable[[Array, Batch, Array], Array]  # (key, batch, strength) -> images
    estimator: Minibatch
    optimizer: Optimizer
    schedule: str | schedules.Schedule
    score_estimate: Callable[[Estimate], Array]  # by which restarts are ranked
    penalty: float
    batch_size: int
    step_count: int | Array
    initial_scale: float
    smooth_clip: bool
    has_synthetic_images: bool
    has_challenger: bool  # it is the last of `recipes`

    def step(
        self, key: Array, state: DescentState, classifier: Classifier, batch: Batch
    ) -> tuple[DescentState, Info]:
        augmentation_key, estimator_key = jax.random.split(key)
        progress = state.step / state.step_count
        lr_scale = schedules.compute_lr_scale(self.schedule, progress)
        objective = self.objective.replace(
            key=jax.random.fold_in(key, 2),
            loss_index=state.recipe_index,
            parameterization=self._get_parameterization(state),
            progress=progress,
            smoothing=jnp.minimum(_SMOOTHED_STEPS * lr_scale, 1) if self.smooth_clip else None,
        )

        # x ← augment(x). All trials are scored on the weakest augmentation, to be comparable.
        is_scored = state.is_trial & (progress >= _AMPLIFIED_FRACTION)
        min_strength = min(recipe.augmentation_strength for recipe in self.recipes)
        strength = self._get_setting(state, "augmentation_strength")
        strength = jnp.where(is_scored, min_strength, strength)
        batch = self._augment_batch(augmentation_key, objective, batch, strength)
        objective = objective.replace(logit_factor=self._compute_logit_factor(state, batch))
        # g ← ∇ [objective(a·v) + penalty·‖v‖²]
        amplification = self._limit_amplification(state, progress)
        estimate = self.estimator.estimate(
            estimator_key, objective, amplification * state.delta, batch, self.batch_size
        )
        gradient = (estimate.gradient + 2 * self.penalty * state.delta).astype(jnp.float32)
        # θ ← project(θ + optimiser(g · ∂v/∂θ))
        params, optimizer_state = self._apply_optimizer(state, gradient, lr_scale, objective, batch)
        params = self._get_parameterization(state).project(params, self.ball, gradient.shape)
        # v ← decode(θ)
        new_state = self._with_params(state, params)
        # a ← a · exp(gain · (set point - success rate))
        rate_error = self._get_setting(state, "success_set_point") - estimate.fooling_rate
        amplification *= jnp.exp(_AMPLIFICATION_GAIN * rate_error)

        info = {
            "loss": estimate.loss + self._compute_penalty(state.delta),
            "gradients": estimate.gradients,
            "trial_score": self._score_trial(state, estimate),
            **classifier.report_success(estimate.fooling_rate, objective.target is not None),
        }
        new_state = new_state.replace(optimizer_state=optimizer_state, amplification=amplification)
        return new_state.replace(step=state.step + 1), info

    def init(self, key: Array, classifier: Classifier) -> DescentState:
        delta = self.ball.sample_initial(key, classifier.input_shape, self.initial_scale)
        zero = jnp.int32(0)
        descriptions = tuple(recipe.describe() for recipe in self.recipes)
        state = DescentState(delta, (), (), zero, zero, zero, zero, zero, zero > 0, descriptions)
        return self.reset_schedule(self._switch_recipe(state, zero), classifier, self.step_count)

    def reset_schedule(
        self, state: DescentState, classifier: Classifier, step_count: Any
    ) -> DescentState:
        return state.replace(
            optimizer_state=self._make_optimizer(state, jnp.float32(1)).init(state.params),
            step=jnp.int32(0),
            step_count=jnp.asarray(step_count, jnp.int32),
            amplification=jnp.float32(_INITIAL_AMPLIFICATION),
            is_trial=jnp.bool_(False),
        )

    def with_delta(self, state: DescentState, classifier: Classifier, delta: Array) -> DescentState:
        return self._switch_recipe(state.replace(delta=delta), state.recipe_index)

    def vary_trial(self, state: DescentState, index: Array, is_challenger: Array) -> DescentState:
        restart_recipe_count = len(self.recipes) - self.has_challenger
        recipe_index = jnp.where(is_challenger, len(self.recipes) - 1, index % restart_recipe_count)
        return self._switch_recipe(state, recipe_index).replace(is_trial=jnp.bool_(True))

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        return Plan(
            batch_size=min(self.estimator.images(self.batch_size), num_images),
            steps=int(self.step_count),
            sharded=self.estimator.shardable,
            vmappable=True,
            uses_outputs=not self.has_synthetic_images,
        )

    def _get_setting(self, state: DescentState, name: str) -> Array:
        return select_value(state.recipe_index, [getattr(recipe, name) for recipe in self.recipes])

    def _limit_amplification(self, state: DescentState, progress: Array) -> Array:
        """The limit falls linearly from the recipe's `max_amplification` to 1."""
        remaining_fraction = 1 - progress / _AMPLIFIED_FRACTION
        excess = (state.max_amplification - 1) * remaining_fraction
        return jnp.clip(state.amplification, 1, 1 + jnp.maximum(excess, 0)).astype(jnp.float32)

    def _score_trial(self, state: DescentState, estimate: Estimate) -> Array:
        """Add the recipe's bonus. It vanishes near a rate of 1, where little is left to gain."""
        score = self.score_estimate(estimate)
        return score * (1 + self._get_setting(state, "score_bonus") * jnp.maximum(1 - score, 0))

    def _get_parameterization(self, state: DescentState) -> ParameterizationChoice:
        options = tuple(recipe.parameterization for recipe in self.recipes)
        return ParameterizationChoice(options, state.recipe_index)

    def _switch_recipe(self, state: DescentState, recipe_index: Array) -> DescentState:
        """Return `state` with the parameters of another recipe, which encode the same `delta`."""
        state = state.replace(recipe_index=recipe_index.astype(jnp.int32))
        state = state.replace(max_amplification=self._get_setting(state, "max_amplification"))
        return self._with_params(state, self._get_parameterization(state).encode(state.delta))

    def _with_params(self, state: DescentState, params: Any) -> DescentState:
        """`delta` is projected too, since a tile, for example, may not divide the image."""
        delta = self._get_parameterization(state).decode(params, state.delta.shape)
        return state.replace(params=params, delta=self.ball.project(delta))

    def _compute_logit_factor(self, state: DescentState, batch: Batch) -> Array:
        """Return the factor that gives the batch's clean logits the recipe's `logit_std`."""
        return self._get_setting(state, "logit_std") / losses.compute_clean_logit_std(batch)

    def _augment_batch(
        self, key: Array, objective: Objective, batch: Batch, strength: Array
    ) -> Batch:
        """Return `batch` with new images, and with new clean outputs where the old may not hold."""
        model = objective.classifier
        images = self.augmentation(key, batch, strength)
        has_stale_labels = objective.target is None and (
            objective.through is not None
            or (images is not batch.images and not model.has_invariant_labels)
        )
        if has_stale_labels or self.has_synthetic_images:
            outputs = objective.compute_outputs(images, batch)
            batch = batch.replace(labels=model.decode_outputs(outputs), outputs=outputs)
        elif batch.outputs is None:  # a caller's own loop made the batch
            batch = batch.replace(outputs=model(batch.images))
        return batch.replace(images=images)

    def _apply_optimizer(
        self,
        state: DescentState,
        gradient: Array,
        lr_scale: Array,
        objective: Objective,
        batch: Batch,
    ) -> tuple[Any, optax.OptState]:
        """Return the updated parameters and optimiser state, given the gradient for `delta`."""
        parameterization = self._get_parameterization(state)

        def compute_loss(params: Any) -> Array:
            """Only a line search uses this. For other optimisers XLA removes it."""
            delta = parameterization.decode(params, gradient.shape)
            return batch.mean(objective.scores(delta, batch).loss) + self._compute_penalty(delta)

        params_gradient = parameterization.pull_back(state.params, gradient)
        params_gradient = jax.tree.map(_detach_zeros, params_gradient)
        updates, optimizer_state = self._make_optimizer(state, lr_scale).update(
            params_gradient,
            state.optimizer_state,
            state.params,
            value=compute_loss(state.params),
            grad=params_gradient,
            value_fn=compute_loss,
        )
        return optax.apply_updates(state.params, updates), optimizer_state

    def _make_optimizer(
        self, state: DescentState, lr_scale: Array
    ) -> optax.GradientTransformationExtraArgs:
        optimizer = self.optimizer
        if callable(optimizer):
            optimizer = optimizer(lr_scale * self._get_setting(state, "learning_rate"))
        return optax.with_extra_args_support(optimizer)

    def _compute_penalty(self, delta: Array) -> Array:
        return self.penalty * jnp.vdot(delta, delta, precision="highest")
