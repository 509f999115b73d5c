"""Read the files of `torch.save` without importing or calling anything that they name.

`torch.load` either rejects unknown objects or runs their code. Here they become placeholders.
"""

import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from io import BufferedIOBase, BufferedReader
from typing import IO, Any, Self, cast

import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "QInt32Storage": torch.int32,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}


class TorchScriptError(pickle.UnpicklingError):
    """The file is a TorchScript archive."""


class Placeholder(Mapping[Any, Any]):
    """Replaces an object of an unknown class. It keeps a mapping's items and nothing else."""

    is_module = False
    _items: dict[Any, Any]

    def __new__(cls, *_: object, **__: object) -> Self:
        placeholder = super().__new__(cls)
        placeholder._items = {}
        return placeholder

    def __init__(self, *arguments: object) -> None:
        # Some mappings, such as `Counter` and `copyreg`'s, pass their items as the last argument.
        if arguments and isinstance(arguments[-1], dict):
            self._items.update(arguments[-1])

    def __call__(self, *_: object) -> Placeholder:
        return Placeholder()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.is_module = "_parameters" in state
            if isinstance(state.get("data"), dict):  # `UserDict`
                self._items.update(state["data"])

    def __setitem__(self, key: object, value: object) -> None:
        self._items[key] = value

    def __getitem__(self, key: object) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _discard_item(self, *_: object) -> None: ...

    append = add = _discard_item
    # The replaced object may be a dictionary key, such as an enum member.
    __eq__, __hash__ = object.__eq__, object.__hash__


def load_torch_file(file: BufferedReader) -> Any:
    """Return the saved object, from the zip format or from that of PyTorch before 1.6."""
    return _load_legacy_format(file) if file.peek().startswith(pickle.PROTO) else _load_zip(file)


def _load_zip(file: BufferedReader) -> Any:
    storages: dict[str, Tensor] = {}
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        root = next(name for name in names if name.endswith("/data.pkl")).removesuffix("data.pkl")
        if f"{root}constants.pkl" in names:
            raise TorchScriptError
        with archive.open(f"{root}data.pkl") as member:
            saved = _Unpickler(member, storages).load()
        byte_order = archive.read(f"{root}byteorder") if f"{root}byteorder" in names else b"little"
        for key, storage in storages.items():
            with archive.open(f"{root}data/{key}") as member:
                _read_storage(cast(BufferedIOBase, member), storage)
            if byte_order.decode() != sys.byteorder:
                storage.numpy().byteswap(inplace=True)
    return saved


def _load_legacy_format(file: BufferedReader) -> Any:
    """Read five pickles (magic number, version, system, object, keys), then each storage."""
    storages: dict[str, Tensor] = {}
    magic, _, _, saved, keys = (_Unpickler(file, storages).load() for _ in range(5))
    if magic != MAGIC_NUMBER or sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("not a PyTorch file")
    for storage in map(storages.__getitem__, keys):
        if int.from_bytes(file.read(8), "little") != len(storage):
            raise pickle.UnpicklingError("a storage has the wrong element count")
        _read_storage(file, storage)
    return saved


def _read_storage(file: BufferedIOBase, storage: Tensor) -> None:
    if storage.nbytes and file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
        raise pickle.UnpicklingError("a storage is truncated")


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: object) -> Tensor:
    return storage.as_strided(shape, strides, offset)


class _Unpickler(pickle.Unpickler):
    """Builds tensors as views of empty storages, which the caller then fills."""

    def __init__(self, file: IO[bytes], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 saved arrays as strings.
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        # Each function is a new lambda, since a pickle can set attributes on what it receives.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _rebuild_tensor(*arguments)
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, *arguments: _rebuild_tensor(
                    storage.view(arguments[5]), *arguments
                )
            case "torch._utils", (
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor"
            ):
                return lambda tensor, *_: tensor
            case "torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
            case "torch" | "torch.cuda" | "torch.storage", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
            case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
        return type(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, saved_id: Any) -> Any:
        match saved_id:
            case "storage", torch.dtype() as dtype, str(key), _, int(count), *view if not any(view):
                if key not in self._storages:
                    self._storages[key] = torch.empty(count, dtype=dtype)
                return self._storages[key]
            case "module", type() as module_class, *_:
                return module_class
        raise pickle.UnpicklingError("unknown storage type")
