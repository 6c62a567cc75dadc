"""Builds the manual as a site in build/manual: `python -m docs`. A broken link is an error."""

import sys

from sphinx.cmd.build import main

from docs import reference

reference.write_index()
reference.write_api(reference.DOCS / "api")
root = reference.DOCS.parent
options = ["--fail-on-warning", "--fresh-env", "--quiet", "--conf-dir", str(reference.DOCS)]
status = main([*options, str(root), str(root / "build/manual")])
if status == 0:
    print(f"Open {root / 'build/manual/index.html'}")
sys.exit(status)
