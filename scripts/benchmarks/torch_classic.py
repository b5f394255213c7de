"""The classic recipe as a complete PyTorch program, which the `time-to-90` benchmark runs.

It saves the perturbation every 512 gradients and at the end, as GRADIENTS-SECONDS.npy.
"""

import sys
import time


def main(
    model_directory: str,
    data_directory: str,
    output_directory: str,
    dtype_name: str,
    batch_size: int,
    max_gradients: int,
) -> None:
    start = time.perf_counter()  # Imports are timed, as they are in `uapjax craft`.
    import numpy as np
    import timm.data
    import torch
    from benchmarks.peers import ClassicRecipe
    from benchmarks.torch_models import DEVICE, load_pretrained
    from torchvision.datasets import ImageFolder

    dtype = getattr(torch, dtype_name)
    module = load_pretrained(model_directory).to(dtype)
    config = timm.data.resolve_data_config(module.network.pretrained_cfg)
    config |= {"mean": (0,), "std": (1,)}  # `module` normalises its inputs.
    dataset = ImageFolder(data_directory, timm.data.create_transform(**config))
    decoded: dict[int, tuple[torch.Tensor, int]] = {}
    recipe = ClassicRecipe(lambda images: module(images.to(dtype)), (224, 224, 3), 10 / 255)
    torch.manual_seed(0)
    epoch_count = max_gradients // len(dataset) + 1
    order = torch.cat([torch.randperm(len(dataset)) for _ in range(epoch_count)])
    for step_count, batch in enumerate(order[:max_gradients].split(batch_size), start=1):
        indices = batch.tolist()
        decoded |= {index: dataset[index] for index in indices if index not in decoded}
        images, labels = torch.utils.data.default_collate([decoded[index] for index in indices])
        recipe.step(images.to(DEVICE, memory_format=torch.channels_last), labels.to(DEVICE))
        gradient_count = step_count * batch_size
        if gradient_count % 512 == 0 or gradient_count == max_gradients:
            delta = recipe.delta.detach().cpu().numpy()
            seconds = time.perf_counter() - start
            np.save(f"{output_directory}/{gradient_count:07}-{seconds:.2f}.npy", delta)


if __name__ == "__main__":
    model, data, output, dtype, batch_size, max_gradients = sys.argv[1:]
    main(model, data, output, dtype, int(batch_size), int(max_gradients))
