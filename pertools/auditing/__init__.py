"""Statistical tests of any sampler, from outside. Nothing here shares code with the kernels."""

from pertools.auditing.report import AuditReport
from pertools.auditing.runner import assert_sampler, audit

__all__ = ["AuditReport", "assert_sampler", "audit"]
