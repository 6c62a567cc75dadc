import sys
import time
from functools import partial

import pytest

import pertools as pt
from pertools.auditing import command, runner
from pertools.auditing.command import parse_scheme
from pertools.auditing.subjects import pertools_subject
from pertools.cli import main

MODULE = """
from functools import partial
import pertools as pt
from experiments.audits.plain_sampler import PlainSampler

def make(capacity, seed):
    return PlainSampler(pt.Proportional(alpha=0.5), capacity, seed)

claim = pt.Proportional(alpha=0.5)
number = 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "audited.py").write_text(MODULE)
    (tmp_path / "unfinished.py").write_text("def make(:")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("audited", None)


def test_every_built_in_scheme_passes(capsys, monkeypatch):
    monkeypatch.setattr(command, "audit", partial(pt.audit, effort=0.1))
    assert main(["audit"]) == 0
    lines = capsys.readouterr().out.splitlines()
    passed = {line.split()[1] for line in lines if line.startswith("ok")}
    assert passed >= {"Uniform", "Proportional", "RankBased", "DequePriority", "DictPriority"}
    assert passed >= {"LAP", "PSER", "ERE", "CER", "ReLo", "CuriousReplay", "UniformMixing"}


def test_a_failure_exits_with_1_and_draws_its_figure(capsys, folder):
    assert main(["audit", "audited:make", "--figure", "counts.png"]) == 1
    assert "alpha=0.5 in place of 0.6" in capsys.readouterr().out
    assert (folder / "counts.png").read_bytes().startswith(b"\x89PNG")


def test_a_true_claim_exits_with_0(capsys):
    assert main(["audit", "audited.py:make", "--expect", "audited:claim", "--late-updates"]) == 0
    assert "ok    late updates" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        ("rank_based", pt.RankBased()),
        ("pt.Proportional(alpha=0.5, draw=iid)", pt.Proportional(alpha=0.5, draw="iid")),
        ("LAP(beta=Linear(0.4, 1, steps=9), clip=None)", pt.LAP(beta=pt.Linear(0.4, 1, 9))),
        ("cpprb(alpha=1)", pt.Proportional(alpha=1, eps=1e-4, normalize="buffer")),
    ],
)
def test_a_claim_is_read_from_text(text, scheme):
    assert parse_scheme(text) == scheme


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audited"], "module:factory"),
        (["absent:make"], "cannot import 'absent"),
        (["unfinished:make"], "SyntaxError"),
        (["audited:mkae"], "did you mean 'make'"),
        (["audited:number"], "must be a function"),
        (["--expect", "Proportionl"], "did you mean 'Proportional'"),
        (["--expect", "Proportional(alpha="], "cannot be read"),
        (["--expect", "Proportional(alpha=-1)"], "alpha must be at least 0"),
        (["--expect", "Proportional(alpha=open('x'))"], "unknown type 'open'"),
        (["--expect", "audited:number"], "must name a scheme"),
        (["--figure", "absent/counts.png"], "no folder"),
        (["--capacity", "0"], "capacity must be at least 1"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(["audit", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("progress", [True, False])
def test_a_slow_audit_shows_its_progress_while_a_call_lasts(progress, capsys, monkeypatch):
    monkeypatch.setattr(runner, "PROGRESS_DELAY", 0.01)

    def make(capacity, seed):
        if capacity == 1500:
            time.sleep(0.8)
        return pertools_subject(pt.Uniform())(capacity, seed)

    pt.audit(make, pt.Uniform(), effort=0.01, progress=progress)
    shown = capsys.readouterr().err
    assert (" 1/" in shown and "calls, draws" in shown) if progress else shown == ""
