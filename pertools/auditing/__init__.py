"""Tests of any sampler, n-step buffer or loss, from outside. They share no code with ours."""

from pertools.auditing.losses import audit_loss
from pertools.auditing.report import AuditReport
from pertools.auditing.returns import audit_returns
from pertools.auditing.runner import assert_sampler, audit

__all__ = ["AuditReport", "assert_sampler", "audit", "audit_loss", "audit_returns"]
