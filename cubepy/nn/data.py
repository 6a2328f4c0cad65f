"""Datasets, and the loader that makes NumPy batches of them."""

from __future__ import annotations

import contextvars
import itertools
import math
import numbers
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, RecordError, ShapeError
from cubepy.tensors.ops.checks import as_integer
from cubepy.tensors.ops.randomness import generator, permutation

__all__ = ["DataLoader", "Dataset", "Subset", "TensorDataset", "default_collate", "random_split"]


class Dataset(Protocol):
    """Anything with a length and examples by number, a list included. It need not be a subclass."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def as_rows(name: str, data: Any) -> HostArray:
    data = as_numpy(data)
    try:
        array: HostArray = np.asanyarray(data)
    except ValueError as error:
        raise ShapeError(f"{name} is not rectangular: {error}") from None
    if not array.ndim:
        raise ShapeError(f"{name} must be an array with one row per example, not a {type(data).__name__}")
    return array


class TensorDataset(Dataset):
    """Example `i` is the tuple of each array's row `i`. The arrays stay on the host, and may be memory-mapped."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple(as_rows(f"array {k}", data) for k, data in enumerate(tensors))
        if len(set(lengths := [len(array) for array in self.tensors])) != 1:
            raise ShapeError(f"a TensorDataset takes arrays with equal numbers of rows, not {lengths}")

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.tensors)


class Subset(Dataset):
    """The examples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        if (given := as_rows("indices", indices)).size and given.dtype.kind not in "iu":
            advice = " For a mask, pass np.flatnonzero(mask)." * (given.dtype == bool)
            raise DTypeError(f"a Subset's indices must be integers, not {given.dtype}.{advice}")
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


def random_split(dataset: Dataset, lengths: Sequence[float]) -> list[Subset]:
    """Subsets that share no example. `lengths` are counts that add up to all, or fractions that add up to 1."""
    total, are_counts = len(dataset), all(isinstance(length, numbers.Integral) for length in lengths)
    if min(lengths, default=-1) < 0 or not math.isclose(sum(lengths), total if are_counts else 1):
        raise ArgumentError(f"lengths must add up to {total}, or as fractions to 1, and {list(lengths)} do not")
    counts = [int(length if are_counts else length * total) for length in lengths]
    for k in range(total - sum(counts)):
        counts[k % len(counts)] += 1
    return [Subset(dataset, part.tolist()) for part in np.split(permutation(total), np.cumsum(counts)[:-1])]


def default_collate(batch: Sequence[Any]) -> Any:
    """The examples stacked on a new first axis. Tuples and dicts are stacked field by field."""
    first = batch[0]
    if isinstance(first, Mapping | tuple):
        fields = [set(item) if isinstance(item, Mapping) else isinstance(item, tuple) and len(item) for item in batch]
        if any(own != fields[0] for own in fields):
            raise ShapeError("the examples of a batch do not all have the same fields")
        if isinstance(first, Mapping):
            return {key: default_collate([item[key] for item in batch]) for key in first}
        stacked = map(default_collate, zip(*batch, strict=True))
        return getattr(first, "_make", tuple)(stacked)  # a named tuple keeps its names
    arrays = [as_rows("an example", [item]) for item in batch]
    if len(shapes := list(dict.fromkeys(array.shape[1:] for array in arrays))) > 1:
        raise ShapeError(f"examples of shapes {shapes[0]} and {shapes[1]} cannot share a batch. Pad in a collate_fn.")
    return np.concatenate(arrays)


class DataLoader:
    """Each pass gives every example once, in batches. `num_workers` threads prepare batches ahead, in order."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        prefetch_factor: int = 2,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DTypeError(f"a dataset has a length and examples by number, which a {type(dataset).__name__} lacks")
        self.dataset, self.batch_size = dataset, as_integer("batch_size", batch_size, 1)
        self.shuffle, self.drop_last, self.collate_fn = bool(shuffle), bool(drop_last), collate_fn
        self.num_workers = as_integer("num_workers", num_workers, 0)
        self.prefetch_factor = as_integer("prefetch_factor", prefetch_factor, 1)
        self._key: Sequence[int] | None = None  # of the latest pass's order
        self._position: int | None = None  # the batches that the pass has given, or None between passes
        self._resumes = False

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def _order(self) -> HostArray:
        return np.arange(len(self.dataset)) if self._key is None else permutation(len(self.dataset), self._key)

    def _batch(self, rows: HostArray) -> Any:
        if type(self.dataset) is TensorDataset and self.collate_fn is None:
            return self.dataset[rows]
        return (self.collate_fn or default_collate)([self.dataset[row] for row in rows.tolist()])

    def __iter__(self) -> Generator[Any, None, None]:
        if not self._resumes:
            self._key, self._position = generator.draw() if self.shuffle else None, 0
        order, size, first, self._resumes = self._order(), self.batch_size, self._position or 0, False
        rows = (order[k * size : (k + 1) * size] for k in range(first, len(self)))
        batches = self._prefetched(rows) if self.num_workers else (self._batch(some) for some in rows)
        try:
            for position, batch in enumerate(batches, first + 1):
                self._position = position
                yield batch
            self._position = None
        finally:
            batches.close()

    def _prefetched(self, rows: Generator[HostArray, None, None]) -> Generator[Any, None, None]:
        pool = ThreadPoolExecutor(self.num_workers, "cubepy-loader")
        futures = (pool.submit(contextvars.copy_context().run, self._batch, some) for some in rows)
        try:
            ahead = deque(itertools.islice(futures, self.num_workers * self.prefetch_factor))
            while ahead:
                batch = ahead.popleft().result()
                ahead.extend(itertools.islice(futures, 1))
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def _layout(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("batch_size", "shuffle", "drop_last")}
        return {"examples": len(self.dataset), **options}

    def state_dict(self) -> dict[str, Any]:
        """The order of the present pass, and how far it has come."""
        return {**self._layout(), "key": self._key, "position": self._position}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """If the state is from within a pass, the next pass is the rest of that one."""
        for name, own in self._layout().items():
            if state_dict[name] != own:
                raise RecordError(f"the saved loader has {name}={state_dict[name]}, and this one has {own}")
        self._key, self._position = state_dict["key"], state_dict["position"]
        self._resumes = self._position is not None
