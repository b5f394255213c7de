"""Matrices that exceed memory, in blocks of rows: boundary normals, and random unit vectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uapjax.attacks.deepfool.search import DeepFool
from uapjax.core.classifier import Classifier
from uapjax.core.metrics import flatten_and_normalize
from uapjax.data.reader import Reader
from uapjax.run.keys import compute_identity
from uapjax.run.minimal import minimal_perturbations
from uapjax.run.progress import make_progress_bar
from uapjax.store import storage
from uapjax.store.checkpoints import find_run_directory

BLOCK_ROW_COUNT = 256
_BLOCK_FILE_NAME = "block-{:05}.npz"


@dataclass(frozen=True)
class LazyBlocks(Sequence[np.ndarray]):
    """A sequence that calls `get_block(index)` on each access, and keeps no block in memory."""

    block_count: int
    get_block: Callable[[int], np.ndarray]

    def __len__(self) -> int:
        return self.block_count

    def __getitem__(self, index: Any) -> Any:
        # Indexing a range resolves a negative index, and raises the IndexError that ends a loop.
        return self.get_block(range(self.block_count)[index])


def store_blocks(
    directory: storage.Directory,
    block_count: int,
    compute_block: Callable[[int], np.ndarray],
    progress: bool = False,
) -> LazyBlocks:
    """Compute and write the blocks that `directory` lacks. The result reads all from there."""

    def read_block(index: int) -> np.ndarray:
        file_name = _BLOCK_FILE_NAME.format(index)
        arrays, _ = storage.decode_npz(directory.read(file_name) or b"", f"{directory}/{file_name}")
        return arrays["rows"]

    with (
        directory.acquire_lock(),
        make_progress_bar(block_count, "normals", progress, "block") as progress_bar,
    ):
        existing_names = set(directory.list_names())
        for index in range(block_count):
            file_name = _BLOCK_FILE_NAME.format(index)
            if file_name not in existing_names:
                directory.write(file_name, storage.encode_npz({"rows": compute_block(index)}, {}))
            progress_bar.update()
    return LazyBlocks(block_count, read_block)


def boundary_normals(
    classifier: Classifier,
    data: Any,
    store: storage.Location | storage.Directory,
    progress: bool = False,
    **deepfool: Any,
) -> LazyBlocks:
    """Compute the normal of the decision boundary near each image, and store it on disk.

    The normal is the image's DeepFool perturbation, scaled to an L2 norm of 1. Images for which
    DeepFool fails are omitted.

    Args:
        classifier: The model.
        data: The images, as an array, a source or a `Reader`.
        store: A directory. The blocks are written to a subdirectory that is named by a hash of the
            model, the images and the settings, so that a repeated call resumes.
        progress: Show a progress bar.
        **deepfool: Keyword arguments of `uapjax.deepfool`.

    Returns:
        A sequence of blocks of shape (at most 256, H·W·C), each read when it is accessed.

    Example:
        >>> import tempfile
        >>> model = Classifier.from_function(lambda _, x: x[:, 0, :, 0], None, (1, 2, 1))
        >>> images = np.float32([[0.5, 0.4], [0.9, 0.2]]).reshape(2, 1, 2, 1)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     boundary_normals(model, images, directory)[0].round(2)
        array([[-0.71,  0.71],
               [-0.71,  0.71]], dtype=float32)

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    reader = Reader.of(data, classifier, keep=False)

    def compute_block(index: int) -> np.ndarray:
        images = reader.select(slice(index * BLOCK_ROW_COUNT, (index + 1) * BLOCK_ROW_COUNT))
        result = minimal_perturbations(classifier, images, progress=progress, **deepfool)
        return flatten_and_normalize(result.perturbation)[result.success]

    identity = compute_identity(classifier, reader, DeepFool(**deepfool), 0)
    directory = find_run_directory(store, identity, _BLOCK_FILE_NAME.format(0))
    block_count = math.ceil(len(reader) / BLOCK_ROW_COUNT)
    return store_blocks(directory, block_count, compute_block, progress)


def random_unit_rows(count: int, size: int, seed: int = 0) -> LazyBlocks:
    """Draw unit vectors with uniformly random directions.

    Args:
        count: The number of vectors.
        size: The number of dimensions.
        seed: The seed of the draws.

    Returns:
        A sequence of blocks of shape (at most 256, `size`), each drawn when it is accessed.

    Example:
        >>> [block.shape for block in random_unit_rows(count=300, size=8)]
        [(256, 8), (44, 8)]
    """

    def draw_block(index: int) -> np.ndarray:
        shape = (min(BLOCK_ROW_COUNT, count - index * BLOCK_ROW_COUNT), size)
        return flatten_and_normalize(
            np.random.default_rng([seed, index]).standard_normal(shape, np.float32)
        )

    return LazyBlocks(math.ceil(count / BLOCK_ROW_COUNT), draw_block)
