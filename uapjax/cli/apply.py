"""`uapjax apply`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from uapjax.cli.perturbation_file import PerturbationFile
from uapjax.errors import InputError

_MIN_PHOTOGRAPH_SIDE = 128  # a smaller array from another tool may be a patch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Apply(PerturbationFile):
    """Apply a perturbation to images, resized for its model, and save them as PNG files."""

    images: tyro.conf.Positional[tuple[Path, ...]]
    """Image files, or directories of them."""
    out: str
    """The directory for the attacked images. Nothing in it is overwritten."""
    model: str | None = None
    """Resize and crop as this model does. By default, as the perturbation's own model does."""
    seed: int = 0
    """The seed of a patch's position on each image."""

    def run(self) -> None:
        from uapjax.data.image_files import encode_png
        from uapjax.run import progress
        from uapjax.store import outputs, storage

        perturbation = self.load_perturbation()
        input_paths = self._find_input_paths()
        read_pixels = self._make_image_reader(perturbation)
        seeds = {name: self.seed * len(input_paths) + i for i, name in enumerate(input_paths)}
        output_directory = storage.Directory(self.out)

        def encode_image(name: str) -> bytes:
            return encode_png(perturbation.apply(read_pixels(input_paths[name]), seeds[name]))

        def is_written(name: str) -> bool:
            """Return whether an earlier run of this command wrote the file `name`."""
            content = output_directory.read(name)
            if content is not None and content != encode_image(name):
                raise InputError(f"{output_directory / name} exists already; change --out")
            return content is not None

        with progress.make_progress_bar(2 * len(input_paths), "applying", True) as progress_bar:
            for path in input_paths.values():  # validate all inputs before the first write
                read_pixels(path)
                progress_bar.update()
            with output_directory.acquire_lock():
                pending_names = [name for name in input_paths if not is_written(name)]
                progress_bar.update(len(input_paths) - len(pending_names))
                outputs.register_images(output_directory, input_paths)
                for name in pending_names:
                    directory, file_name = storage.split_location(f"{self.out}/{name}")
                    directory.write(file_name, encode_image(name))
                    progress_bar.update()
        print(f"{self.out}: {len(input_paths):,} attacked images; {perturbation.size}")

    def _make_image_reader(self, perturbation: Any) -> Callable[[Path], Any]:
        """Return a function that reads a file as the model's input."""
        from uapjax.data.image_files import decode_image, preprocess_image
        from uapjax.models.load import load_model

        # A perturbation records the input shape and the preprocessing of its own model.
        model: Any = load_model(self.model) if self.model else perturbation
        shape = perturbation.ball.get_image_shape(perturbation.delta.shape, model.input_shape)
        perturbation.resize_to(shape)  # raises if a patch does not fit
        if shape != model.input_shape:
            raise InputError(
                f"the perturbation has shape {shape}, but {self.model} takes {model.input_shape}; "
                "if it is the pixels of a patch, pass --patch"
            )
        is_size_known = self.model or perturbation.meta or min(shape[:2]) >= _MIN_PHOTOGRAPH_SIDE

        def read_pixels(path: Path) -> Any:
            image = decode_image(path, str(path))
            if not is_size_known and (image.height, image.width) != shape[:2]:
                raise InputError(
                    f"the perturbation is {shape[0]} by {shape[1]} pixels, but {path} is "
                    f"{image.height} by {image.width}; pass --patch to paste it, or --model to "
                    "resize the images for that model"
                )
            return preprocess_image(image, shape, model.preprocessing, str(path))

        return read_pixels

    def _find_input_paths(self) -> dict[str, Path]:
        """Return the input file for each output name. A directory keeps its subdirectories."""
        from uapjax.data.listing import find_images

        # Keyed by the case-folded name, because some file systems are case-insensitive.
        entries: dict[str, tuple[str, Path]] = {}
        for argument in self.images:
            root = argument if argument.is_dir() else argument.parent
            for path in find_images(argument) if argument.is_dir() else [argument]:
                name = path.relative_to(root).with_suffix(".png").as_posix()
                _, first_path = entries.setdefault(name.casefold(), (name, path))
                if first_path != path:
                    raise InputError(f"{first_path} and {path} would both be saved as {name}")
        if not entries:
            raise InputError(f"name at least one image after the perturbation {self.file}")
        return dict(entries.values())
