"""Nested state in one `.npz` file: arrays, and a JSON tree that points at them. No pickle."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from commrl.core.errors import InputError


def write(file: IO[bytes], state: Mapping[str, Any]) -> None:
    """Store tensors, numbers, text and None, in any nesting of dicts, lists and tuples."""
    arrays: dict[str, Any] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            arrays[name := str(len(arrays))] = item.numpy(force=True)
            return {"tensor": name}
        if isinstance(item, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in item.items()]}
        if isinstance(item, tuple):
            return {"tuple": [encode(value) for value in item]}
        return [encode(value) for value in item] if isinstance(item, list) else item

    tree = json.dumps({name: encode(item) for name, item in state.items()})
    np.savez(file, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def read(path: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    """What `write` stored, or `only` some of its entries. Tensors come back on the CPU."""

    def decode(item: Any) -> Any:
        match item:
            case {"tensor": name}:
                return torch.from_numpy(arrays[name])
            case {"dict": pairs}:
                return {decode(key): decode(value) for key, value in pairs}
            case {"tuple": values}:
                return tuple(map(decode, values))
        return [decode(value) for value in item] if isinstance(item, list) else item

    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if arrays.zip and any(member.compress_type for member in arrays.zip.infolist()):
                    raise ValueError("it is compressed, and could unpack to any size")
                tree = json.loads(arrays["tree"].tobytes())
                return {name: decode(tree[name]) for name in only or tree}
        except Exception as error:  # zipfile and NumPy raise a dozen kinds between them
            raise InputError(f"{path} is damaged or is not a commrl checkpoint ({error})") from None
