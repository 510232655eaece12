"""Values whose own pickle would not give the same value on another machine."""

import copyreg
import inspect
import sys
from pathlib import Path
from typing import Any


def reduce_portably(value: Any, same_disk: bool = False) -> Any:
    """For a pickler's `reducer_override`. None for a value that can pickle itself."""
    kind = type(value)
    if issubclass(kind, Path):  # A PosixPath cannot exist on Windows, nor the reverse.
        return Path, (value.as_posix(),)
    # Without a library there are none of its values, so do not import it.
    if (nn := sys.modules.get("torch.nn")) and issubclass(kind, nn.Parameter):
        return _reduce_parameter(value)
    if same_disk or not (module := sys.modules.get("datasets.arrow_dataset")):
        return None
    return _reduce_dataset(value) if issubclass(kind, module.Dataset) else None


def _reduce_parameter(parameter: Any) -> Any:
    """torch makes a subclass a plain parameter, whose quantized scales `.to()` leaves behind."""
    import torch

    kind, plain = type(parameter), torch.nn.Parameter
    loses_its_class = kind is not plain and kind.__reduce_ex__ is plain.__reduce_ex__
    if not loses_its_class or type(parameter.data) is not torch.Tensor:
        return None
    arguments = kind, parameter.data, parameter.requires_grad
    return _new_parameter, arguments, vars(parameter), None, None, _set_attributes


def _new_parameter(kind: Any, data: Any, requires_grad: bool) -> Any:
    return kind._make_subclass(kind, data, requires_grad)


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _reduce_dataset(dataset: Any) -> Any:
    """A `datasets.Dataset` pickles the paths of its cache files, and not its rows."""
    from datasets.table import InMemoryTable

    state = vars(dataset) | {"_data": InMemoryTable(_rows_of(dataset)), "_indices": None}
    return copyreg.__newobj__, (type(dataset),), state  # type: ignore[attr-defined]


def _rows_of(dataset: Any) -> Any:
    """An Arrow table of just its rows, with the bytes of the images and sounds that they name."""
    import numpy
    import pyarrow
    from datasets.features.features import require_storage_embed
    from datasets.table import embed_table_storage

    table = dataset.data.table
    names_files = require_storage_embed(dataset.features)
    is_slice = table.get_total_buffer_size() > 2 * table.nbytes  # Arrow would pickle the rest too.
    if dataset._indices is None and not names_files and not is_slice:
        return table
    # Before datasets 4.8.5, the files that URLs name are always fetched too.
    can_skip_urls = "remote_files" in inspect.signature(embed_table_storage).parameters
    options = {"remote_files": False} if can_skip_urls else {}
    batches = [table.schema.empty_table()]
    for batch in dataset.with_format("arrow").iter(1000):
        copy = batch.take(numpy.arange(len(batch)))
        batches.append(embed_table_storage(copy, **options) if names_files else copy)
    return pyarrow.concat_tables(batches)
