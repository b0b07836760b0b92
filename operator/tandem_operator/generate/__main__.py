"""Rewrites the generated files of the checkout in the current folder."""

import sys
from pathlib import Path

from tandem_operator.generate import generated_files

if not Path("charts/tandem").is_dir():
    sys.exit("found no charts/tandem here: run this in the top folder of a checkout")
for path, text in generated_files(Path()).items():
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        print(f"wrote {path}")
