"""Which of a model's tensors have new values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from kvpass.weights.packed_tensor import PackedTensor, place_of
from kvpass.weights.watch import Watch, can_be_watched


class WeightChanges:
    """It watches those together that tend to change together: an adapter's, the trainable and the frozen."""

    def __init__(
        self, tensors: Mapping[str, Tensor], adapters: Mapping[int, str], files: Sequence[str]
    ) -> None:
        """`adapters` has the name of each one's, by its id."""
        self.files, self._layouts = files, {name: _layout(tensor) for name, tensor in tensors.items()}
        groups: defaultdict[object, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            groups[adapters.get(id(tensor), tensor.requires_grad)].append(name)
        self._groups = list(groups.values())
        self._watches = [self._watch(index, tensors) for index in range(len(groups))]
        self.changed: set[str] = set()  # until its owner clears that

    def look(self, tensors: Mapping[str, Tensor]) -> bool:
        """Adds to `changed`. False if a tensor is gone, or has another shape, dtype or form."""
        if not self._layouts.keys() <= tensors.keys():
            return False
        for index, names in enumerate(self._groups):
            was_changed = set(self.changed)
            self.changed.update(names)  # first, in case this is interrupted
            if (has_changed := self._watches[index].follow([tensors[name] for name in names])) is None:
                if any(_layout(tensors[name]) != self._layouts[name] for name in names):
                    return False
                self._watches[index] = self._watch(index, tensors)
            elif not has_changed:
                self.changed = was_changed
        return True

    def have_same_layouts(self, tensors: Mapping[str, Tensor]) -> bool:
        """Reads no value."""
        return self._layouts == {name: _layout(tensor) for name, tensor in tensors.items()}

    def _watch(self, index: int, tensors: Mapping[str, Tensor]) -> Watch:
        return Watch([tensors[name] for name in self._groups[index]], () if index else self.files)


def _layout(tensor: Tensor) -> object:
    if not can_be_watched(tensor):
        return type(tensor)
    packed = place_of(tensor) if isinstance(tensor, PackedTensor) else None
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, packed
