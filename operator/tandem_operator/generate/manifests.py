"""The chart's objects under its default values, for clusters without Helm.

Helm is not needed to make them, because the chart's templates only substitute values and test flags. Any
other template action is an error here, and a cluster test holds the result against Helm's own.
"""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import yaml

from tandem_operator.kubernetes.objects import Object

NAMESPACE = "tandem-system"
_CONDITIONAL = re.compile(r"\s*\{\{- if (not )?\.Values\.(\w+) \}\}(.*?)\s*\{\{- end \}\}", re.DOTALL)


def install_manifest(chart: Path) -> list[Object]:
    scope = {
        "Values": yaml.safe_load((chart / "values.yaml").read_text()),
        "Release": {"Namespace": NAMESPACE},
    }

    def choose(block: re.Match[str]) -> str:
        return block[3] if bool(scope["Values"][block[2]]) != bool(block[1]) else ""

    def substitute(action: re.Match[str]) -> str:
        if not (value := re.fullmatch(r"\{\{ \.([\w.]+) \| toJson \}\}", action[0])):
            raise ValueError(f"{action[0]}: only {{{{ .a.b | toJson }}}} can be rendered without Helm")
        return json.dumps(reduce(getitem, value[1].split("."), scope))

    objects: list[Object] = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}]
    # Rights come first, so that the operator has them when it starts.
    for template in sorted(
        (chart / "templates").glob("*.yaml"), key=lambda path: (path.stem != "rbac", path)
    ):
        text = _CONDITIONAL.sub(choose, template.read_text())
        objects += yaml.safe_load_all(re.sub(r"\{\{.*?\}\}", substitute, text))
    return objects
