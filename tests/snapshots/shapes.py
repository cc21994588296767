"""Reduction of values to their names and types."""

from collections import defaultdict

JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}


class ShapeRecorder:
    """Merges JSON samples into one map of key paths to types for each label."""

    def __init__(self):
        self._types = defaultdict(lambda: defaultdict(set))

    def record_value(self, label, value, path="$"):
        self._types[label][path].add(JSON_TYPE_NAMES[type(value)])
        if isinstance(value, dict):
            for key, item in value.items():
                self.record_value(label, item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                self.record_value(label, item, f"{path}[]")
        return value

    def get_shapes(self):
        return {
            label: {path: " | ".join(sorted(names)) for path, names in paths.items()}
            for label, paths in self._types.items()
        }
