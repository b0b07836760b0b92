"""The chart's objects under its default values, for clusters without Helm.

Helm is not needed to make them, because the chart's templates only substitute values. Any other template
action is an error here, and a cluster test holds the result against Helm's own.
"""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import yaml

from tandem_operator.kubernetes.objects import Object

NAMESPACE = "tandem-system"


def install_manifest(chart: Path) -> list[Object]:
    scope = {
        "Values": yaml.safe_load((chart / "values.yaml").read_text()),
        "Release": {"Namespace": NAMESPACE},
    }

    def substitute(action: re.Match[str]) -> str:
        if not (value := re.fullmatch(r"\{\{ \.([\w.]+) \| toJson \}\}", action[0])):
            raise ValueError(f"{action[0]}: only {{{{ .a.b | toJson }}}} can be rendered without Helm")
        return json.dumps(reduce(getitem, value[1].split("."), scope))

    objects: list[Object] = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}]
    # Rights come first, so that the operator has them when it starts.
    for template in sorted(
        (chart / "templates").glob("*.yaml"), key=lambda path: (path.stem != "rbac", path)
    ):
        objects += yaml.safe_load_all(re.sub(r"\{\{.*?\}\}", substitute, template.read_text()))
    return objects
