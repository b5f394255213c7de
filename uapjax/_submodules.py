"""Nested modules that are public at the top level, such as `uapjax.losses`.

lazy_loader exports attributes of a module, so they are collected here as attributes.
"""

from uapjax.attacks import losses as losses
from uapjax.attacks import presets as presets
from uapjax.attacks import schedules as schedules
from uapjax.attacks import views as views
from uapjax.attacks.noise import estimators as estimators
from uapjax.attacks.noise import tiles as tiles
from uapjax.core import transforms as transforms
from uapjax.defence import adversaries as adversaries
