"""A universal perturbation: the array, its threat, and the record of how it was crafted."""

import base64
import dataclasses
import functools
import html
import warnings
from typing import Any, Self

import numpy as np

from uapjax.core.pixels import check_pixel_range, check_shape
from uapjax.core.preprocessing import Preprocessing
from uapjax.core.threats import Ball, Patch, Threat
from uapjax.core.threats.base import THREAT_CLASSES
from uapjax.data.layout import convert_tensor, move_channels_last
from uapjax.errors import InputError, check_choice
from uapjax.store import history, storage, units

FILE_NAME = "perturbation.npz"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Perturbation:
    """The result of an attack, with its settings and history. `np.asarray` gives its `delta`.

    Attributes:
        delta: float32, (H, W, C), in units where pixels run from 0 to 1. For a `Patch`, the
            patch's own pixels.
        ball: the threat, such as a `Ball` or a `Patch`.
        meta: the settings, the seed and the digests of the run.
        history: each scalar of the attack's `info`, with one value per step.

    Example:
        >>> perturbation = Perturbation.of(np.full((1, 2, 1), 10 / 255))
        >>> perturbation.apply(np.uint8([[[0], [250]]])).ravel().tolist()
        [10, 255]
    """

    delta: np.ndarray
    ball: Threat
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ball.check_delta(self.delta)

    @classmethod
    def of(cls, value: Any, shape: tuple[int, ...] | None = None) -> "Perturbation":
        """Convert an array to a perturbation, in the smallest L∞ ball that contains it.

        Args:
            value: an array or a PyTorch tensor, (H, W, C) or (C, H, W), with or without a batch
                axis, in units where pixels run from 0 to 1; or a `Perturbation`, which is returned
                unchanged.
            shape: the expected (H, W, C). An array of that shape is never transposed.

        Returns:
            The perturbation.
        """
        if isinstance(value, Perturbation):
            return value
        delta = np.asarray(convert_tensor(value), np.float32)
        delta = delta[0] if delta.ndim == 4 and len(delta) == 1 else delta
        delta = delta[..., None] if (*delta.shape, 1) == shape else delta
        delta = delta if delta.shape == shape else move_channels_last(delta)
        if delta.ndim != 3 or delta.size == 0:
            raise InputError(f"a perturbation has shape (H, W, C), not {delta.shape}")
        if not np.isfinite(delta).all():
            raise InputError("the perturbation has NaN or infinite values")
        linf = float(np.abs(delta).max())
        if linf > 1:
            raise InputError(
                f"the perturbation reaches {linf:g}, but pixels run from 0 to 1; divide it by 255"
            )
        hint = "multiply it by them; or, if it is in pixel units, wrap it as Perturbation(v, ball)"
        units.check_not_normalized(delta, "the perturbation", hint)
        return cls.from_delta(units.snap_to_levels(delta, units.detect_rounding_error(delta)))

    @classmethod
    def from_delta(cls, delta: np.ndarray) -> Self:
        """Wrap `delta`, without any check, in the smallest L∞ ball that contains it."""
        return cls(np.ascontiguousarray(delta), Ball("linf", float(np.abs(delta).max())))

    def __repr__(self) -> str:
        return f"Perturbation({self.delta.shape}, {self.size}, in {self.ball})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.delta, dtype, copy=copy)

    # Size

    @property
    def linf(self) -> float:
        """The largest change to any pixel."""
        return float(np.abs(self.delta).max())

    @property
    def l2(self) -> float:
        """The Euclidean norm."""
        return float(np.sqrt(np.square(self.delta, dtype=np.float64).sum()))

    @property
    def size(self) -> str:
        """Both norms, or a patch's side, as text."""
        return self.ball.describe_size(self.linf, self.l2)

    @property
    def patch(self) -> Patch | None:
        """The threat if it is a `Patch`, and otherwise None."""
        return self.ball if isinstance(self.ball, Patch) else None

    @functools.cached_property
    def levels(self) -> np.ndarray:
        """`delta` in integer grey levels that the threat allows, as int16."""
        return self.ball.quantize(self.delta)

    # The run that crafted it

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the images that it is for. For another tool's patch, 224 by 224."""
        recorded_shape = self.meta.get("input_shape", (224, 224, self.delta.shape[2]))
        return self.ball.get_image_shape(self.delta.shape, tuple(recorded_shape))

    @property
    def preprocessing(self) -> Preprocessing:
        """Its model's preprocessing.

        If none is recorded and min(H, W) >= 128, this is the standard 224-of-256 crop.
        """
        short_side = min(self.input_shape[:2])
        defaults = {"resize": int(short_side / 0.875)} if short_side >= 128 else {}
        return Preprocessing(**self.meta.get("preprocessing", defaults))

    @property
    def history_steps(self) -> np.ndarray:
        """The step index of each value in `history`."""
        row_count = max(map(len, self.history.values()), default=0)
        return np.arange(row_count) * self.meta.get("history_stride", 1)

    @property
    def goal_met(self) -> bool | None:
        """Whether the attack reached its goal on the fit images; None if it has no goal."""
        return self.meta.get("goal_met")

    @property
    def pass_rates(self) -> list[float]:
        """The fooling rate on the fit images after each epoch, if the attack has a goal."""
        return self.meta.get("pass_rates", [])

    @property
    def target(self) -> int | None:
        """The target class of the attack; None if it was untargeted."""
        return self.meta.get("attack", {}).get("target")

    @property
    def target_name(self) -> str | None:
        """The name of that class; None if its model had no class names."""
        return self.meta.get("target_name")

    @property
    def fit_fingerprints(self) -> np.ndarray | None:
        """A 64-bit hash of each image that it was fitted on; None if they are not recorded."""
        encoded = self.meta.get("fit_fingerprints")
        return None if encoded is None else np.frombuffer(base64.b64decode(encoded), "<u8")

    # Applying and displaying it

    def apply(self, images: np.ndarray, seed: int = 0) -> np.ndarray:
        """Add the perturbation to images and clip them, or paste a patch on images of any size.

        Args:
            images: (..., H, W, C), floats in [0, 1] or uint8.
            seed: determines the position of a patch on each image.

        Returns:
            The attacked images, of the same shape. uint8 images stay uint8, and get the
            perturbation in integer grey levels.
        """
        images = images if hasattr(images, "dtype") else np.asarray(images)
        shape = tuple(images.shape[-3:])
        preferred_shape = (*shape[:2], self.delta.shape[2])
        check_shape(shape, self.ball.get_image_shape(self.delta.shape, preferred_shape))
        check_pixel_range(images, "the array")
        delta = self.levels if images.dtype == np.uint8 else self.delta
        return self.ball.apply(images, delta, seed)

    def resize_to(self, shape: tuple[int, ...]) -> Self:
        """Return the perturbation for a model whose input has `shape`; see `Threat.resize`."""
        if shape == self.delta.shape:
            return self
        if shape[2] != self.delta.shape[2]:
            raise InputError(
                f"a perturbation of shape {self.delta.shape} has the wrong channels for {shape}"
            )
        delta, threat = self.ball.resize(self.delta, shape)
        return dataclasses.replace(self, delta=delta, ball=threat)

    def render_image(self) -> np.ndarray:
        """Return the perturbation as an (H, W, C) image in [0, 1], for display."""
        return self.ball.render(self.delta)

    def _repr_html_(self) -> str:
        from uapjax.data.image_files import encode_png

        image = self.render_image()
        image = image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True)
        content = encode_png(np.rint(255 * image).astype(np.uint8))
        return (
            f'<img src="data:image/png;base64,{base64.b64encode(content).decode()}" '
            f'width="224" style="image-rendering: pixelated"><p>{html.escape(repr(self))}</p>'
        )

    def show(self, axes: Any = None) -> Any:
        """Draw the perturbation at full contrast.

        Args:
            axes: the Matplotlib axes to draw on; by default, a new figure is shown.

        Returns:
            The axes.
        """
        from matplotlib import pyplot

        is_new_figure = axes is None
        axes = axes or pyplot.subplots(figsize=(3.5, 3.5))[1]
        image = self.render_image()
        image = image if image.shape[2] == 3 else image.mean(axis=2)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(title=self.size, xticks=[], yticks=[])
        if is_new_figure:
            with warnings.catch_warnings(action="ignore"):  # it warns if there is no display
                pyplot.show()
        return axes

    # Storage

    def to_stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the arrays and the JSON metadata of its file."""
        arrays = {"delta": self.delta} | history.to_arrays(self.history)
        return arrays, self.meta | {"ball": self.ball.to_dict()}

    def to_bytes(self) -> bytes:
        return storage.encode_npz(*self.to_stored())

    @classmethod
    def from_stored(cls, arrays: dict[str, np.ndarray], meta: dict[str, Any], name: str) -> Self:
        """Invert `to_stored`. `name` identifies the file in error messages."""
        try:
            delta = arrays["delta"].astype(np.float32)
            threat = _restore_threat({**meta["ball"]})
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{name} is not a perturbation: it lacks 'delta' or its ball"
            ) from error
        if delta.ndim != 3 or not np.isfinite(delta).all():
            raise InputError(f"{name} is corrupt: 'delta' is not a finite (H, W, C) array")
        return cls(delta, threat, meta, history.from_arrays(arrays))

    def save(self, path: storage.Location) -> None:
        """Write an .npz file, which `uapjax.load_perturbation` and plain NumPy both read.

        Args:
            path: a local path or a bucket URL.

        Raises:
            InputError: a file that is not a perturbation exists at `path`.
        """
        directory, name = storage.split_location(path)
        existing_bytes = directory.read(name)
        if existing_bytes:
            try:
                arrays, meta = storage.decode_npz(existing_bytes, name)
                self.from_stored(arrays, meta, name)
            except InputError as error:
                raise InputError(
                    f"{path} is not from uapjax; move it, or choose another name"
                ) from error
        directory.write(name, self.to_bytes())


def _restore_threat(fields: dict[str, Any]) -> Threat:
    """Invert `Threat.to_dict`. Nothing is imported: a user's class must be defined already."""
    if "class" not in fields:  # the built-in threats are stored without their names
        return Patch(fields.pop("patch"), **fields) if "patch" in fields else Ball(**fields)
    class_name = fields.pop("class")
    check_choice("threat class (define or import it first)", class_name, THREAT_CLASSES)
    return THREAT_CLASSES[class_name](**fields)
