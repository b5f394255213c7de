"""Image operations between the attacker and the model, as functions `(key, images) -> images`."""

from uapjax.core.transforms.base import Transform as Transform
from uapjax.core.transforms.chain import Chain as Chain
from uapjax.core.transforms.chain import as_transform as as_transform
from uapjax.core.transforms.chain import parse as parse
from uapjax.core.transforms.jpeg import Jpeg as Jpeg
from uapjax.core.transforms.simple import Blur as Blur
from uapjax.core.transforms.simple import Brightness as Brightness
from uapjax.core.transforms.simple import Resize as Resize
from uapjax.core.transforms.simple import Rotate as Rotate
