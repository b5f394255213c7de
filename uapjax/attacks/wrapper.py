"""The base class of attacks that run another attack."""

import dataclasses
from typing import Any

from uapjax.attacks.base import Attack


class AttackWrapper(Attack):
    """Exposes the settings of `attack` that the loops and the stored result read."""

    attack: Attack
    """The wrapped attack. Its ball is replaced by this one's."""
    target: Any = dataclasses.field(default=None, init=False)  # a result records it from here

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", getattr(self.attack, "target", None))

    @property
    def uses_images(self) -> bool:  # type: ignore[override]
        return self.attack.uses_images

    @property
    def uses_gradients(self) -> bool:  # type: ignore[override]
        return self.attack.uses_gradients

    @property
    def clip(self) -> bool:
        return getattr(self.attack, "clip", True)

    @property
    def through(self) -> Any:
        return getattr(self.attack, "through", None)

    @property
    def _inner(self) -> Attack:
        """The wrapped attack, in this attack's ball. A sweep changes only the outer one."""
        return self.attack.replace(ball=self.ball)
