"""Writes configuration as YAML that is easy to read: commands as blocks, short lists inline."""

import re
from typing import Any

import yaml

from proxy.config.document import json_value

_LONGEST_INLINE_LIST = 70


class _Dumper(yaml.SafeDumper):
    """PyYAML's dumper, with our styles and without anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.ScalarNode:
        style = None
        if "\n" in text:
            style = "|"
        # Unquoted, text like 1e5 would become a number in a request's parameters.
        elif json_value(text) is not text or re.search(r"^\$|['#]", text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)

    def items(self, items: list[Any]) -> yaml.SequenceNode:
        is_text = all(isinstance(item, str) for item in items)
        is_inline = is_text and len(str(items)) < _LONGEST_INLINE_LIST
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_inline)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_multi_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


def dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
