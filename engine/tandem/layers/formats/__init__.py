"""How weights are stored and multiplied. A model never learns which format it has."""

from typing import Any

from tandem.config.engine import EngineSettings
from tandem.layers.formats.plain import Format


def choose_format(config: Any, settings: EngineSettings) -> Format:
    return Format()
