"""YAML 1.2, where `1e-4` is a number and `010` is ten."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.tokens import AliasToken

from loraga.data.textfiles import NOT_TEXT, open_text
from loraga.errors import LoraGAError

MOST_CHARACTERS = 65_536


class _DatesStayText(SafeConstructor):
    yaml_constructors = SafeConstructor.yaml_constructors | {
        "tag:yaml.org,2002:timestamp": SafeConstructor.construct_yaml_str
    }


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise LoraGAError(f"{path}: a config may have at most {MOST_CHARACTERS:,} characters.")
    if re.search("[\udc80-\udcff]", text):
        raise LoraGAError(f"{path}: {NOT_TEXT}")
    return parse_yaml(text, str(path))


def parse_yaml(text: str, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesStayText
    try:
        for token in YAML(typ="safe", pure=True).scan(text):
            if isinstance(token, AliasToken):  # a few nested aliases can stand for gigabytes
                line = token.start_mark.line + 1
                raise LoraGAError(f"{where}, line {line}: aliases are not supported; write the value out.")
        documents = [found for found in yaml.load_all(text) if found is not None]
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), str(getattr(error, "problem", None) or error)
        problem = re.sub(
            r'found duplicate key "(.*?)".*', r"the key '\1' is repeated", problem, flags=re.DOTALL
        )
        hint = "; indent with spaces" if "'\\t'" in problem else ""
        raise LoraGAError(f"{where}{f', line {mark.line + 1}' if mark else ''}: {problem}{hint}.") from error
    if len(documents) > 1:
        raise LoraGAError(f"{where}: there are {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def write_yaml(values: dict[str, Any], path: Path) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.representer.ignore_aliases = False, lambda _: True
    yaml.dump(values, path)
