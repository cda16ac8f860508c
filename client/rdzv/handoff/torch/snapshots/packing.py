"""A state as one run of bytes, and back. Tensors are copied as they lie in memory, and the rest is pickled.

    the shared tensors | the shared pickle | the rank's own tensors | its own pickle | the sizes of the first three

What is shared is equal on all ranks if the state is replicated. Nothing is padded, so its bytes are equal too.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import struct
from collections.abc import Container, Iterator
from typing import Any

import torch

_SIZES = struct.Struct("3Q")
_SHARED, _OWN = 0, 1


def is_sharded(tensor: Any) -> bool:
    """DTensor's module is slow to import, and has moved between releases."""
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def local_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return part


class Meshes:
    """A mesh holds process groups, so a snapshot only names it, and a new process finds its own."""

    def __init__(self) -> None:
        self._keys: dict[int, bytes] = {}
        self.by_key: dict[bytes, tuple[Any, Any]] = {}  # the class of the tensor, and its mesh
        self._seen: list[object] = []  # so that no id is used again

    def key_of(self, tensor: Any) -> bytes:
        if id(mesh := tensor.device_mesh) not in self._keys:
            key = hashlib.sha256(repr((mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names)).encode()).digest()
            self._keys[id(mesh)] = key
            self._seen.append(mesh)
            self.by_key.setdefault(key, (type(tensor), mesh))
        return self._keys[id(mesh)]


class Packed:
    """The plan for one snapshot. Tensors at the addresses in `statistics` are the rank's own, wherever they appear."""

    def __init__(self, shared: object, own: object, statistics: Container[int], meshes: Meshes) -> None:
        self._statistics, self._meshes = statistics, meshes
        self._tensors: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        self._sizes = [0, 0]
        self._known: dict[object, tuple[object, ...]] = {}
        self._alive: list[torch.Tensor] = []  # so that no address is used again
        self._has_shards = False
        self._pickles = self._pickle(shared, _SHARED), self._pickle(own, _OWN)
        self._own_start = self._sizes[_SHARED] + len(self._pickles[_SHARED])
        self.shared_bytes = 0 if self._has_shards else self._own_start
        self.size = self._own_start + self._sizes[_OWN] + len(self._pickles[_OWN]) + _SIZES.size

    def copies(self, slot: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each target in `slot` with its source, both as bytes."""
        sizes = _SIZES.pack(self._sizes[_SHARED], len(self._pickles[_SHARED]), self._sizes[_OWN])
        texts = bytearray(self._pickles[_SHARED]), bytearray(self._pickles[_OWN] + sizes)
        shared, own = (torch.frombuffer(each, dtype=torch.uint8) for each in texts)
        sources = [*self._tensors[_SHARED], shared, *self._tensors[_OWN], own]
        return zip(slot[: self.size].split_with_sizes([each.numel() for each in sources]), sources, strict=True)

    def _pickle(self, state: object, part: int) -> bytes:
        refer = self._refer

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                return refer(value, part) if isinstance(value, torch.Tensor) else None

        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(state)
        return file.getvalue()

    def _refer(self, tensor: Any, part: int) -> tuple[object, ...] | None:
        """None for a tensor that pickles itself, as a sparse one does. Plain tensors inside it come here too."""
        if is_sharded(tensor):
            self._has_shards = True
            shape = tuple(tensor.shape), tensor.stride()
            return "sharded", (local_part(tensor),), self._meshes.key_of(tensor), tuple(tensor.placements), *shape
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            return None
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj()
        if key not in self._known:
            part = _OWN if tensor.data_ptr() in self._statistics else part
            order = sorted(range(tensor.dim()), key=lambda each: -tensor.stride(each))  # as for channels_last
            dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
            facts = str(tensor.dtype), tuple(dense.shape), order, tensor.device.type
            self._known[key] = "plain", part, self._sizes[part], *facts
            self._alive.append(tensor)
            self._tensors[part].append(_as_bytes(dense))
            self._sizes[part] += dense.nbytes
        return self._known[key]


def unpack(content: Any, meshes: Meshes) -> tuple[Any, Any]:
    """The shared state and the rank's own, from a writable buffer. They keep no hold on it."""
    slot = torch.frombuffer(content, dtype=torch.uint8)
    shared_tensors, shared_pickle, own_tensors = _SIZES.unpack(content[-_SIZES.size :])
    starts = 0, shared_tensors + shared_pickle
    made: dict[object, torch.Tensor] = {}

    def plain(
        part: int, offset: int, dtype: str, shape: tuple[int, ...], order: list[int], device: str
    ) -> torch.Tensor:
        if (key := (part, offset, dtype, shape, *order)) not in made:
            dense = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
            _as_bytes(dense).copy_(slot[starts[part] + offset :][: dense.nbytes])
            made[key] = dense.permute([order.index(each) for each in range(len(order))])
        return made[key]

    def sharded(local: tuple[torch.Tensor], key: bytes, placements: Any, shape: Any, stride: Any) -> Any:
        if key not in meshes.by_key:
            raise ValueError("it has a DTensor on a mesh that no named model or optimizer uses")
        kind, mesh = meshes.by_key[key]
        return kind.from_local(local[0], mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            return plain(*reference[1:]) if reference[0] == "plain" else sharded(*reference[1:])

    pickles = content[shared_tensors : starts[_OWN]], content[starts[_OWN] + own_tensors : -_SIZES.size]
    shared, own = (Unpickler(io.BytesIO(each)).load() for each in pickles)
    return shared, own


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
