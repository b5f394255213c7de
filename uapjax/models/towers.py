"""A transformers model as a module from pixels to one tensor. Importing this requires torch."""

from typing import Any

import torch


class ImageTower(torch.nn.Module):
    """Returns a classifier's logits, or else the model's embedding of the whole image.

    It deletes the text layers of `model`. If `is_bgr`, it converts the input from RGB to BGR.
    """

    def __init__(self, model: Any, is_bgr: bool) -> None:
        super().__init__()
        self.model = model  # Do not rename: it is in the keys of `params` and `features`.
        self.is_bgr = is_bgr
        self.is_classifier = "ImageClassification" in type(model).__name__
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        for name in ("text_model", "text_projection"):
            if hasattr(model, name):
                delattr(model, name)

    def forward(self, pixels: Any) -> Any:
        encode = getattr(self.model, "get_image_features", self.model)
        outputs = encode(pixel_values=pixels.flip(1) if self.is_bgr else pixels, return_dict=True)
        for name in ("logits", "image_embeds", "pooler_output"):
            output = getattr(outputs, name, None)
            if output is not None:
                return output.flatten(1)
        hidden_state = outputs.last_hidden_state
        if hidden_state.ndim == 4:  # an NCHW feature map
            return hidden_state.mean((2, 3))
        return hidden_state[:, 0] if self.has_class_token else hidden_state.mean(1)
