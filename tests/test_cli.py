import subprocess
import sys

import pytest

from pertools.cli import main
from pertools.plots import page

STUDY = 'seeds = 3\narms = ["Uniform", "RankBased"]\n[workload]\ntype = "cliffwalk"\nstates = 3\n'
STUDY += "[recorder]\nenabled = false\n"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "DPI", 30)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "study.toml").write_text(STUDY)


def test_a_report_is_redrawn_from_tables_alone_and_goes_when_the_study_changes(tmp_path, capsys):
    assert main(["run", "study.toml", "--out", "out", "--no-report"]) == 0
    printed = capsys.readouterr()
    assert "6 runs" in printed.out and "rank-based" in printed.out
    assert printed.err == ""
    assert not (tmp_path / "out" / "report.html").exists()
    (tmp_path / "out" / "runs").rename(tmp_path / "elsewhere")
    assert main(["report", "out"]) == 0
    assert "rank-based" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert list((tmp_path / "out" / "figures").glob("*.pdf"))

    (tmp_path / "elsewhere").rename(tmp_path / "out" / "runs")
    (tmp_path / "out" / "figures" / "mine.png").touch()
    main(["run", "study.toml", "--out", "out", "--no-report"])
    assert (tmp_path / "out" / "report.html").exists()
    main(["run", "study.toml", "--out", "out", "--no-report", "--seeds", "1"])
    assert not (tmp_path / "out" / "report.html").exists()
    assert [path.name for path in (tmp_path / "out" / "figures").iterdir()] == ["mine.png"]


def test_a_dry_run_lists_what_is_stored_and_what_is_new(capsys):
    main(["run", "study.toml", "--out", "out", "--no-report", "--seeds", "1"])
    capsys.readouterr()
    assert main(["run", "study.toml", "--out", "out", "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:-1]] == ["stored"] * 2 + ["new"] * 4
    assert lines[-1] == "6 runs (2 arms × 3 seeds): 2 stored, 4 to run"


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["run", "study.toml", "--out", "out", "--no-report"])
    assert "6/6" in capsys.readouterr().err


def test_failed_runs_give_status_1_and_still_a_report(tmp_path, capsys):
    (tmp_path / "cli_training.py").write_text("def train(trial):\n    return 1 / trial.seed\n")
    (tmp_path / "studies").mkdir()
    (tmp_path / "studies" / "own.toml").write_text('seeds = 2\nworkload = "cli_training:train"')
    assert main(["run", "studies/own.toml", "--out", "out"]) == 1
    error = capsys.readouterr().err
    assert "5 of 10 runs failed" in error and "ZeroDivisionError" in error
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run study.toml", "--out DIR"),
        ("run absent.toml --out out", "no study file"),
        ("run study.toml --out .", "not a pertools results folder"),
        ("run study.toml --out study.toml", "is a file"),
        ("run study.toml --out out --jobs 0", "jobs must be at least 1"),
        ("run study.toml --out out --seeds -2", "seeds must be at least 1"),
        ("report out", "not a pertools results folder"),
        ("audit absent_module:make --expect Proportional", "absent_module"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(tmp_path, capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pertools: ") and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


def test_python_dash_m_is_the_command():
    done = subprocess.run([sys.executable, "-m", "pertools", "run"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
