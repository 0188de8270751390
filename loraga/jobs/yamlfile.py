"""YAML as people expect it to read: `1e-4` is a number, `010` is ten, and no key hides another."""

import re
from pathlib import Path
from typing import Any

import yaml

from loraga.data.textfiles import check_text, open_text
from loraga.errors import LoraGAError

MOST_CHARACTERS = 65_536


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few nested aliases can stand for gigabytes
            raise _problem("aliases are not supported; write the value out", self.peek_event())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise _problem(f"the key {key.value!r:.40} is repeated, or is not a name", key)
            seen.add(key.value)
            key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: Any) -> int | str:
        text = node.value.replace("_", "")  # not YAML 1.1's octal and base-60 numbers
        return int(text) if re.fullmatch(r"[-+]?\d{1,20}", text) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _problem(text: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=where.start_mark)


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise LoraGAError(f"{path}: a config may have at most {MOST_CHARACTERS:,} characters.")
    check_text(text, path, 1)
    return parse_yaml(text, str(path))


def parse_yaml(text: str, where: str) -> Any:
    try:
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise LoraGAError(f"{where}{line}: {error.problem}{hint}.") from error
    except (yaml.YAMLError, RecursionError, ValueError, KeyError) as error:
        raise LoraGAError(f"{where}: this is not valid YAML: {error}") from error
    if len(documents) > 1:
        raise LoraGAError(f"{where}: there are {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None
