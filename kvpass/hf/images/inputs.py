"""Which of a call's arguments are its images, and each image's own part of them."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import Unsupported

PIXELS = "pixel_values"
# They mark which tokens are an image's.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_GRID = "image_grid_thw"

Pixels = dict[str, Any]  # arguments of `get_image_features`


def has_tower(model: PreTrainedModel) -> bool:
    is_named = isinstance(getattr(model.config, "image_token_id", None), int)
    return is_named and hasattr(model.base_model, "get_image_features")


def pixels_among(model: PreTrainedModel, arguments: dict[str, Any]) -> Pixels:
    """Empty if the call has no image, or the model no tower."""
    if arguments.get(PIXELS) is None or not has_tower(model):
        return {}
    names = inspect.signature(model.base_model.get_image_features).parameters
    return {name: value for name, value in arguments.items() if name in names and value is not None}


def one_by_one(pixels: Pixels) -> list[Pixels]:
    """Each image as a batch of its own, in order. Where a row of the batch is a list of tiles, each tile."""
    tensors = {name: value for name, value in pixels.items() if isinstance(value, Tensor)}
    if PIXELS not in tensors or tensors[PIXELS].dim() < 2 or not _are_plain(pixels):
        raise Unsupported(f"the call passes {PIXELS} or another input of the tower that is no tensor")
    values = tensors[PIXELS]
    # Some processors lay the patches of all images one after another.
    patches = tensors[_GRID].prod(-1).tolist() if _GRID in tensors and tensors[_GRID].dim() == 2 else None
    if patches and sum(patches) == len(values) and tensors.keys() == {PIXELS, _GRID}:
        parts = zip(values.split(patches), tensors[_GRID].split(1), strict=True)
        return [pixels | {PIXELS: own, _GRID: grid} for own, grid in parts]
    if any(tensor.shape[:1] != values.shape[:1] for tensor in tensors.values()):
        raise Unsupported("kvpass cannot tell the call's images apart in its inputs")
    places: list[tuple[slice, ...]] = [(slice(row, row + 1),) for row in range(len(values))]
    if values.dim() == 5 and all(t.dim() > 3 and t.shape[1] == values.shape[1] for t in tensors.values()):
        # Rows with fewer tiles are filled up with zeros.
        tiles = (place + (slice(tile, tile + 1),) for place in places for tile in range(values.shape[1]))  # noqa: RUF005
        places = [place for place in tiles if _has_any(values[place])]
    return [pixels | {name: tensor[place] for name, tensor in tensors.items()} for place in places]


def _are_plain(pixels: Pixels) -> bool:
    """Settings such as the layer to read are numbers or texts."""
    leaves = (leaf for value in pixels.values() for leaf in (value if isinstance(value, list) else [value]))
    return all(type(leaf) in (Tensor, int, float, str, bool) for leaf in leaves) and not any(
        isinstance(value, list) and not all(type(leaf) is int for leaf in value) for value in pixels.values()
    )


def _has_any(tile: Tensor) -> bool:
    return bool(tile.flatten()[:64].any() or torch.count_nonzero(tile))
