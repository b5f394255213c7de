"""The settings of the default attack, and their assembly into restarts of `ProjectedDescent`."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
from jax import Array

from uapjax.attacks import losses, schedules
from uapjax.attacks.base import Attack, Batch, Info, Plan
from uapjax.attacks.noise import estimators, optimizers
from uapjax.attacks.noise.defaults import (
    Defaults,
    override_recipes,
    select_batch_size,
    select_defaults,
    select_restart_count,
)
from uapjax.attacks.noise.descent import ProjectedDescent
from uapjax.attacks.noise.objective import Objective
from uapjax.attacks.noise.parameterization import Parameterization
from uapjax.attacks.noise.recipes import Recipe
from uapjax.attacks.restarts import RestartState, WithRestarts
from uapjax.attacks.views import random_view
from uapjax.backend.precision import PRECISIONS
from uapjax.core import transforms
from uapjax.core.classifier import Classifier
from uapjax.errors import InputError, check_choice, check_count, check_range
from uapjax.pytree import setting

_RANDOM_START_SCALE = 0.1  # as a fraction of the ball
_WARM_START_STEP = 0.1  # likewise


class ProjectedNoise(Attack):
    """Minimise mean loss(f(clip(x + v))) + penalty·‖v‖², projecting v after every step.

    The defaults are the strongest attack here. `uapjax.presets` has published recipes. A setting
    left at None follows from the task and the budget, or is chosen by comparing short runs.

    Example:
        >>> from uapjax import Ball
        >>> ProjectedNoise(Ball("linf", 0.1), target=3, gradients=2000)
        ProjectedNoise(ball=Ball(norm='linf', radius=0.1), target=3, gradients=2000)

    References:
        Shafahi et al., "Universal adversarial training", AAAI 2020, for stochastic gradient
        steps on one perturbation.
    """

    behavior_version: ClassVar[int] = 2
    optimizer: optimizers.Optimizer = setting(
        optimizers.quick_adam, named=optimizers.list_optimizers
    )
    """An optax optimiser, such as adam or sgd: a function of the learning rate, or a ready one."""
    loss: str | losses.Loss | None = None
    """blend, cosine, smooth, cross_entropy, clamped, margin, logit, log_odds, lead or takeover."""
    target: int | str | Array | None = None
    """The class to send images to, by its index or its name."""
    gradients: int | None = setting(None, budget=True)
    """The total number of image gradients. More is slower and stronger."""
    batch_size: int | None = None
    """Image gradients in each step; by default from 4 to 64, growing with the budget."""
    learning_rate: float | Array | None = None
    """The first step size, in pixel units; by default step_fraction of each pixel's budget."""
    schedule: str | schedules.Schedule = "cosine"
    """cosine, constant, or a function of the progress from 0 to 1."""
    penalty: float = 0.0
    """The weight of the squared L2 norm."""
    tile: int | Parameterization | None = None
    """Repeat one square of this many pixels; 0 for none; or a Parameterization."""
    augment: bool | Callable[[Array, Array], Array] | None = None
    """Shift, zoom, sharpen and raise the contrast at random; or a function of (key, image)."""
    smooth_clip: bool = True
    """Differentiate the clipping of pixels by its mean slope over the next few steps."""
    trials: int | None = setting(None, budget=True)
    """Begin with this many short restarts, and continue from the best."""
    estimator: estimators.Minibatch | None = setting(None, named=estimators.list_estimators)
    """Which images are differentiated: minibatch, nearest or aggregated."""
    clip: bool = True
    """Keep the attacked images within 0 to 1."""
    precision: str = "fast"
    """float32; or bfloat16 in the backward pass (mixed), or in both passes (fast)."""
    step_fraction: float | None = None
    """The default learning rate, as a fraction of each pixel's budget."""
    through: Any = setting(None, parse=transforms.parse)
    """A transform to survive: jpeg:75, resize:0.5, rotate:10, blur:1, brightness:0.2, or A+B."""
    max_amplification: float | None = None
    """Take early gradients at up to this multiple of v, while v fools few images; 1 for none."""

    def assemble(self, classifier: Classifier) -> WithRestarts:
        """Return the attack that these settings describe. Unless set, it makes no restarts."""
        settings: Any = self._resolve_defaults(classifier)
        task = settings._select_defaults(classifier)
        recipes = settings._resolve_recipes(classifier, task)
        step_count = settings._count_steps()

        def augment_images(key: Array, batch: Batch, strength: Array) -> Array:
            if settings.augment is not True:
                return settings.images(key, classifier, batch)
            augment = partial(random_view, strength=strength)
            return settings.replace(augment=augment).images(key, classifier, batch)

        recipe_losses = tuple(recipe.loss for recipe in recipes)
        # A loss that compares attacked with clean outputs has no gradient at v = 0.
        needs_random_start = any(map(losses.list_optional_inputs, recipe_losses))
        descent = ProjectedDescent(
            ball=self.ball,
            objective=Objective(
                classifier, self.ball, recipe_losses, settings.target, self.clip, self.through
            ),
            recipes=recipes,
            augmentation=augment_images,
            estimator=settings.estimator.with_step_size(recipes[0].learning_rate),
            optimizer=self.optimizer,
            schedule=self.schedule,
            score_estimate=settings.trial_score,
            penalty=self.penalty,
            batch_size=settings.batch_size,
            step_count=step_count,
            initial_scale=_RANDOM_START_SCALE if needs_random_start or task.has_random_start else 0,
            smooth_clip=self.smooth_clip,
            has_synthetic_images=not self.uses_images,
            has_challenger=task.challenger is not None,
        )
        restart_count = 1 if settings.trials is None else settings.trials
        return WithRestarts(
            self.ball,
            descent,
            restart_count,
            step_count,
            descent.has_challenger,
        )

    # A subclass may override the next three methods, as `DataFree` does.

    def images(self, key: Array, classifier: Classifier, batch: Batch) -> Array:
        """Return the images that a step learns from, (B, H, W, C)."""
        if not self.augment:
            return batch.images
        augment = self.augment if callable(self.augment) else random_view
        return jax.vmap(augment)(batch.keys(key), batch.images)

    def defaults(self, classifier: Classifier) -> dict[str, Any]:
        """Return values for settings that are left at None. The restarts choose any others."""
        task = self._select_defaults(classifier)
        estimator = estimators.list_estimators()[task.estimator]
        return {"gradients": task.gradients, "augment": task.augment, "estimator": estimator}

    def trial_score(self, estimate: estimators.Estimate) -> Array:
        """Return how well a restart did on a batch. Higher is better."""
        # On synthetic images every restart's rate is near 1.
        if self.ball.attack_defaults.get("trial_metric") == "loss" or not self.uses_images:
            return jax.nn.softplus(-estimate.loss)
        return estimate.fooling_rate

    # The loops' interface.

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        settings: Any = self._resolve_defaults(classifier)
        settings = settings.replace(batch_size=min(settings.batch_size, num_images))
        task = settings._select_defaults(classifier)
        trials = select_restart_count(task, settings.gradients, settings._count_steps())
        return settings.replace(trials=settings.trials or trials)

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        settings: Any = self.with_defaults(classifier, num_images)
        if settings._count_steps() < 1:
            raise InputError(
                f"gradients={settings.gradients} is too few for one step, which takes "
                f"{settings.estimator.gradients(settings.batch_size)} "
                f"(batch_size={settings.batch_size})"
            )
        plan = settings.assemble(classifier).plan(classifier, num_images)
        # A subclass with its own `init` or `step` may carry state from one restart to the next.
        is_inherited = (
            type(self).init is ProjectedNoise.init and type(self).step is ProjectedNoise.step
        )
        return plan._replace(
            precision=self.precision, restarts=plan.restarts if is_inherited else 1
        )

    def init(self, key: Array, classifier: Classifier) -> RestartState:
        return self.assemble(classifier).init(key, classifier)

    def step(
        self, key: Array, state: RestartState, classifier: Classifier, batch: Batch
    ) -> tuple[RestartState, Info]:
        return self.assemble(classifier).step(key, state, classifier, batch)

    def reset_schedule(self, state: Any, classifier: Classifier, step_count: Any) -> RestartState:
        return self.assemble(classifier).reset_schedule(state, classifier, step_count)

    def for_warm_start(self) -> Self:
        """Restarts, a tile and amplification would each discard most of the initial values."""
        return self.replace(
            trials=self.trials or 1,
            tile=self.tile or 0,
            max_amplification=self.max_amplification or 1.0,
            step_fraction=_WARM_START_STEP if self.step_fraction is None else self.step_fraction,
        )

    def with_delta(self, state: RestartState, classifier: Classifier, delta: Array) -> RestartState:
        return self.assemble(classifier).with_delta(state, classifier, delta)

    def start_restart(self, key: Array, classifier: Classifier, step: Array) -> RestartState:
        return self.assemble(classifier).start_restart(key, classifier, step)

    def merge_restarts(self, states: RestartState, classifier: Classifier) -> RestartState:
        return self.assemble(classifier).merge_restarts(states, classifier)

    def summary(self, state: RestartState, scores: Sequence[float]) -> dict[str, Any]:
        """Record the recipe that made the result."""
        descent = state.current
        recipe = dict(descent.recipe_descriptions[int(descent.recipe_index)])
        return {"recipe": recipe | {"max_amplification": float(descent.max_amplification)}}

    def _select_task(self, classifier: Classifier) -> Defaults:
        return select_defaults(classifier, self.ball, self.target is not None)

    def _select_defaults(self, classifier: Classifier) -> Defaults:
        """Return the task's defaults, with this attack's own settings in their recipes."""
        task = self._select_task(classifier)
        settings = {name: getattr(self, name, None) for name in Recipe._fields}
        return override_recipes(task, {k: v for k, v in settings.items() if v is not None})

    def _resolve_defaults(self, classifier: Classifier) -> Self:
        """Return a copy with the values of `defaults`, a batch size, and the target's index."""
        values = self.defaults(classifier)
        settings: Any = self.replace(
            **{name: values[name] for name in values if getattr(self, name) is None}
        )
        shape = classifier.input_shape
        return settings.replace(
            batch_size=settings.batch_size or select_batch_size(shape, settings.gradients),
            target=classifier.resolve_target(self.target),
        )

    def _resolve_recipes(self, classifier: Classifier, task: Defaults) -> tuple[Recipe, ...]:
        """Return the restarts' recipes and then the challenger's, each with its learning rate."""

        def resolve_recipe(recipe: Recipe) -> Recipe:
            default_rate = recipe.step_fraction * self.ball.pixel_scale(classifier.input_shape)
            return recipe._replace(
                loss=recipe.loss if callable(recipe.loss) else classifier.select_loss(recipe.loss),
                learning_rate=default_rate if self.learning_rate is None else self.learning_rate,
            )

        return tuple(
            resolve_recipe(recipe) for recipe in (*task.recipes, task.challenger) if recipe
        )

    def _count_steps(self) -> Any:
        return self.gradients // self.estimator.gradients(self.batch_size)  # type: ignore[operator, union-attr, arg-type]

    def __post_init__(self) -> None:
        if self.through is not None:
            object.__setattr__(self, "through", transforms.as_transform(self.through))
        if not (self.loss is None or callable(self.loss)):
            check_choice("loss", self.loss, losses.LOSSES)
        if self.loss in ("blend", "cosine") and self.target is not None:
            raise InputError(
                f"loss={self.loss!r} moves away from the clean logits, so it takes no target"
            )
        if not callable(self.schedule):
            check_choice("schedule", self.schedule, schedules.SCHEDULES)
        if not (callable(self.optimizer) or hasattr(self.optimizer, "update")):
            raise InputError(
                f"optimizer must be an optax optimiser, such as optax.adam, not {self.optimizer!r}"
            )
        if not isinstance(self.estimator, estimators.Minibatch | None):
            raise InputError(
                "estimator must be an instance, such as uapjax.estimators.Minibatch(), "
                f"not {self.estimator!r}"
            )
        check_choice("precision", self.precision, PRECISIONS)
        if not isinstance(self.target, str | None):
            check_count("target", self.target, minimum=0)
        if isinstance(self.tile, numbers.Number):
            check_count("tile", self.tile, minimum=0)
        elif not isinstance(self.tile, Parameterization | None):
            raise InputError(
                "tile must be an integer, or an instance of a subclass of "
                f"uapjax.Parameterization, not {self.tile!r}"
            )
        for name in ("gradients", "batch_size", "trials"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.max_amplification is not None:
            check_range("max_amplification", self.max_amplification, low=1)
        for name in ("learning_rate", "penalty", "step_fraction"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name))
                object.__setattr__(self, name, 1.0 * getattr(self, name))  # 1 and 1.0 share an id
