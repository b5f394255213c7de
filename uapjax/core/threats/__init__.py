"""Threat models: which changes an attacker may make to an image."""

from uapjax.core.threats.ball import ORDERS as ORDERS
from uapjax.core.threats.ball import Ball as Ball
from uapjax.core.threats.base import Threat as Threat
from uapjax.core.threats.base import derive_evaluation_keys as derive_evaluation_keys
from uapjax.core.threats.base import derive_image_keys as derive_image_keys
from uapjax.core.threats.base import perturb as perturb
from uapjax.core.threats.patch import Patch as Patch
