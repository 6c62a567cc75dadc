"""Draws the manual's figure of a failed audit.

python -m analysis.audit_figures
"""

from functools import partial
from pathlib import Path

from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import audit
from pertools.schemes import Proportional

ROOT = Path(__file__).parent.parent


def main() -> None:
    report = audit(partial(PlainSampler, Proportional(alpha=0.36)), Proportional())
    report.figure().savefig(ROOT / "docs/figures/audit_counts.png", dpi=110)


if __name__ == "__main__":
    main()
