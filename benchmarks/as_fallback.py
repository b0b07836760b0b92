#!/usr/bin/env python3
"""Make a native family's checkpoint look like an unknown one, to time the transformers fallback on it.

    as_fallback.py /dev/shm/qwen3-8b /dev/shm/fallback
    measure.py /dev/shm/fallback chat -- --trust-remote-code

The new folder links to the weights. Its code is transformers' own class, under another name.
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_text())
    args.folder.mkdir(parents=True)
    for file in args.model.iterdir():
        if file.name != "config.json":
            (args.folder / file.name).symlink_to(file.absolute())
    code = f"from transformers import {config['architectures'][0]} as Unknown\n"
    (args.folder / "unknown.py").write_text(code)
    renamed = {"architectures": ["Unknown"], "auto_map": {"AutoModelForCausalLM": "unknown.Unknown"}}
    (args.folder / "config.json").write_text(json.dumps(config | renamed))


if __name__ == "__main__":
    main()
