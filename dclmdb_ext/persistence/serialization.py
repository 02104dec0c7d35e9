"""Converts a model to JSON and named arrays, and back. Nothing is pickled or imported.

In the JSON, an object has a `$kind` from the schema, `$array` names an array, and `$ref` points to
the `$id` of a component that occurred earlier.
"""

import contextlib
import functools
import json
from typing import Any

import numpy as np

from dclmdb_ext.model.components import CUSTOM_COMPONENTS, Component, create_instance, get_fields
from dclmdb_ext.persistence.schema import STORED_TYPES
from dclmdb_ext.runtime.array_files import Arrays
from dclmdb_ext.runtime.errors import InputError

_TYPES_BY_KIND = {stored.kind: stored for stored in STORED_TYPES}
_TYPES_BY_CLASS = {stored.cls: stored for stored in STORED_TYPES}
_TEXT_CHUNK_BYTES = 1 << 17  # bounds the GIL time per call, so other threads can serve requests


class MissingPluginError(InputError):
    """The model has a custom component whose class has not been imported."""


def serialize_value(root: Any) -> tuple[Any, Arrays]:
    """Return the JSON record and the arrays. An array is named by its path, and stored once.

    Raises:
        InputError: If a custom component contains a value that cannot be stored.
    """
    arrays: Arrays = {}
    references: dict[int, dict[str, str]] = {}

    def visit_value(value: Any, path: str) -> Any:
        if id(value) in references:
            return references[id(value)]
        if isinstance(value, np.ndarray):
            arrays[path] = encode_array(value)
            references[id(value)] = {"$array": path, "dtype": str(value.dtype)}
            return references[id(value)]
        if isinstance(value, Component):
            references[id(value)] = {"$ref": path}
            return {"$id": path} | visit_object(value, path)
        if type(value) in _TYPES_BY_CLASS:
            return visit_object(value, path)
        if isinstance(value, dict):
            entries = [[key, visit_value(x, f"{path}.{key}")] for key, x in value.items()]
            return {"$kind": "dict", "entries": entries}
        if isinstance(value, list | tuple):
            return [visit_value(x, f"{path}.{index}") for index, x in enumerate(value)]
        if value is None or isinstance(value, str | int | float | np.number | np.bool_):
            return value.item() if isinstance(value, np.generic) else value
        raise InputError(
            f"{path} is a {type(value).__name__}, which cannot be saved; a component may contain "
            "arrays, numbers, text, tuples, dicts and other components"
        )

    def visit_object(value: Any, path: str) -> dict[str, Any]:
        stored = next(
            (_TYPES_BY_CLASS[x] for x in type(value).__mro__ if x in _TYPES_BY_CLASS), None
        )
        fields = {name: getattr(value, x) for name, x in stored.fields.items()} if stored else {}
        record: dict[str, Any] = {"$kind": stored and stored.kind}
        if not stored or type(value) is not stored.cls:
            declared = set(stored.fields.values()) if stored else set()
            extra_fields = {
                name: x for name, x in get_fields(value).items() if name not in declared
            }
            record["$class"] = {
                "name": type(value).__name__,
                "module": type(value).__module__,
                "is_required": not stored or _overrides_behaviour(type(value), stored.cls),
                "fields": visit_value(extra_fields, path),
            }
        return record | {
            name: visit_value(x, f"{path}.{name}".lstrip(".")) for name, x in fields.items()
        }

    result = visit_value(root, ""), dict(arrays)
    arrays.clear()  # the closures form a reference cycle, which must not keep the arrays in memory
    return result


def _overrides_behaviour(subclass: type, base: type) -> bool:
    names = (name for cls in subclass.__mro__ if cls not in base.__mro__ for name in vars(cls))
    return any(not name.startswith("__") and hasattr(base, name) for name in names)


def deserialize_value(root: Any, arrays: Arrays) -> Any:
    """Invert `serialize_value`. The result's arrays are views of `arrays`.

    Raises:
        MissingPluginError: If a custom component's class is needed and has not been imported.
    """
    get_array = functools.cache(lambda name, dtype: decode_array(arrays[name], dtype))
    components: dict[str, Any] = {}

    def visit_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(visit_node, node))
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            return get_array(node["$array"], node["dtype"])
        if "$ref" in node:
            return components[node["$ref"]]
        if node["$kind"] == "dict":
            return dict(visit_node(node["entries"]))
        value = visit_object(node)
        if "$id" in node:
            components[node["$id"]] = value
        return value

    def visit_object(node: dict[str, Any]) -> Any:
        custom = node.get("$class")
        extra_fields = visit_node(custom["fields"]) if custom else {}
        value = None
        if node["$kind"] is not None:
            stored = _TYPES_BY_KIND[node["$kind"]]
            value = stored.cls(
                **{stored.fields[name]: visit_node(x) for name, x in node.items() if name[0] != "$"}
            )
        if custom and custom["name"] in CUSTOM_COMPONENTS:
            fields = (get_fields(value) if value else {}) | extra_fields
            return create_instance(CUSTOM_COMPONENTS[custom["name"]], fields)
        if custom and custom["is_required"]:
            raise MissingPluginError(
                f"the model has a component of the class {custom['name']!r}, from the module "
                f"{custom['module']!r}; import that module first, or pass it as `plugin`"
            )
        return value

    result = visit_node(root)
    # The closures form a reference cycle, which must not keep the arrays in memory.
    get_array.cache_clear()
    components, arrays = {}, {}
    return result


def encode_array(array: np.ndarray) -> np.ndarray:
    """Store text as UTF-8 with a NUL before each value, dates as int64 and booleans as bytes.

    Text that contains a NUL, and any other objects, are stored as the bytes of a JSON list.
    """
    if array.dtype != object:
        return array.view({"M": np.int64, "b": np.uint8}.get(array.dtype.kind, array.dtype))
    values = array.tolist()
    with contextlib.suppress(TypeError):  # a value is not text
        if (text := "\0".join(["", *values])).count("\0") == len(values) > 0:
            return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    return np.frombuffer(json.dumps(values).encode(), np.uint8)


def decode_array(array: np.ndarray, dtype: str) -> np.ndarray:
    """Invert `encode_array`."""
    if dtype != "object":
        return array.view(dtype)
    data = array.tobytes()
    if not data.startswith(b"\0"):
        return np.array(json.loads(data), object)
    values, start, count = np.empty(len(data) - np.count_nonzero(array), object), 0, 0
    while start < len(data):
        if (stop := data.find(0, start + _TEXT_CHUNK_BYTES)) < 0:
            stop = len(data)
        texts = data[start + 1 : stop].decode(errors="surrogatepass").split("\0")
        values[count : count + len(texts)] = np.fromiter(texts, object, len(texts))
        start, count = stop, count + len(texts)
    return values
