"""The signatures of the kernels that `predict` calls, stored as JSON so that they can be compiled before the calls.

The file affects only how long a cold start takes. `python -m benchmarks.predict_signatures` regenerates it.
"""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from numba import from_dtype, types
from numba.np.numpy_support import as_dtype
from numpy.lib.format import descr_to_dtype, dtype_to_descr

SIGNATURES_PATH = Path(__file__).with_name("predict_signatures.json")


def get_import_name(definition: Any) -> str:
    """Return the `module:name` of a kernel or a class."""
    return f"{definition.__module__}:{definition.__qualname__}"


def serialize_type(numba_type: Any) -> dict[str, Any]:
    """Convert the numba type of a scalar, an array or a tuple of them to JSON values."""
    if isinstance(numba_type, types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", tuple)
        return {"class": get_import_name(tuple_class), "items": [serialize_type(item) for item in numba_type]}
    if isinstance(numba_type, types.Array):
        return serialize_type(numba_type.dtype) | {"ndim": numba_type.ndim, "layout": numba_type.layout}
    return {"dtype": dtype_to_descr(as_dtype(numba_type))}


def deserialize_type(description: dict[str, Any]) -> Any:
    """Invert `serialize_type`."""
    if "class" in description:
        item_types = [deserialize_type(item) for item in description["items"]]
        return types.BaseTuple.from_types(item_types, resolve_name(description["class"]))
    scalar_type = from_dtype(descr_to_dtype(description["dtype"]))
    if "ndim" in description:
        return types.Array(scalar_type, description["ndim"], description["layout"])
    return scalar_type


def read_signatures() -> list[tuple[str, list[dict[str, Any]]]]:
    """Return each kernel's import name and serialized argument types, in the order of `predict`'s first calls."""
    return [(name, descriptions) for name, descriptions in json.loads(SIGNATURES_PATH.read_text())]
