"""Lays a user's pod template over ours, in the manner of `kubectl patch`.

Objects merge, and null removes a field. The lists below merge item by item; any other list is replaced.
"""

from typing import Any

_ITEM_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}
# Each of these has exactly one source (`value` or `valueFrom`, `emptyDir` or `hostPath`): merging gives two.
_REPLACED_WHOLE = {"env", "volumes", "volumeMounts"}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """`base` with `patch` laid over it. Neither is changed. What is malformed, the API refuses."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if field in _ITEM_KEYS and isinstance(base, list) and isinstance(patch, list):
        return _merge_items(base, patch, field)
    return patch


def _merge_items(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    key = _ITEM_KEYS[field]
    merged, keys = list(base), [item[key] for item in base]
    for item in patch:
        if isinstance(item, dict) and item.get(key) in keys:
            at = keys.index(item[key])
            merged[at] = item if field in _REPLACED_WHOLE else merge(merged[at], item)
        else:
            merged.append(item)
    return merged
