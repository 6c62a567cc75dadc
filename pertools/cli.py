"""The `pertools` command: argument parsing and nothing else."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import pertools

MISTAKES = (ValueError, TypeError, OSError, ImportError, MemoryError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pertools", description=pertools.__doc__)
    parser.add_argument("--version", action="version", version=f"pertools {pertools.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a study, or resume it",
        description="Run a study into a folder; run again to resume. A study file can name "
        "Python code by import path, and running the study runs that code.",
    )
    run.add_argument("study", nargs="?", metavar="STUDY.toml", help="default: the built-in study")
    run.add_argument("--out", metavar="DIR", help="folder for tables, figures and report.html")
    run.add_argument("--jobs", type=int, metavar="N", help="processes; -1 for one a core")
    run.add_argument(
        "--ray", metavar="ADDRESS", help="run on the Ray cluster at this address, or auto"
    )
    run.add_argument("--slurm", metavar="PARTITION", help="run as Slurm job arrays there")
    run.add_argument("--seeds", type=int, metavar="N", help="use seeds 0 to N-1, not the file's")
    run.add_argument(
        "--arms", nargs="+", metavar="SCHEME", help="names or module:Class; replace the study's"
    )
    run.add_argument(
        "--controls", action="store_true", default=None, help="add arms that explain each effect"
    )
    run.add_argument("--dry-run", action="store_true", help="list the runs and stop")
    run.add_argument("--no-report", action="store_true", help="write only the Parquet tables")

    report = commands.add_parser("report", help="redraw a report, or make one of a table of scores")
    report.add_argument(
        "source",
        metavar="SOURCE",
        help="the --out DIR of a run, a recording, or a CSV or Parquet file with a row per run",
    )
    table = report.add_argument_group("for a file")
    table.add_argument("--out", metavar="DIR", help="folder for tables, figures and report.html")
    table.add_argument("--baseline", nargs="+", metavar="ARM", help="default: uniform or the first")
    table.add_argument("--curves", metavar="FILE", help="learning curves, with a row per step")
    for role in ("arm", "seed", "score", "task", "step", "value"):
        table.add_argument(f"--{role}", metavar="COLUMN", help=f"if it is not called {role}")
    table.add_argument(
        "--lower-is-better", dest="higher_is_better", action="store_false", default=None
    )
    table.add_argument("--log-scale", action="store_true", default=None, help="compare by ratios")

    audit = commands.add_parser("audit", help="test a sampler against the scheme that it claims")
    audit.add_argument(
        "target", nargs="?", metavar="MODULE:FACTORY", help="default: pertools' own buffer"
    )
    audit.add_argument("--expect", metavar="SCHEME", help="the scheme that it should follow")
    audit.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    audit.add_argument("--capacity", type=int, metavar="N", help="also test at this capacity")
    for flag in ("--capacities", "--batch-sizes"):
        audit.add_argument(flag, type=int, nargs="+", metavar="N", help="use only these")
    audit.add_argument(
        "--undrawable", type=int, nargs=2, default=(0, 0), metavar=("OLDEST", "NEWEST"),
        help="how many items at each end are never drawn",
    )  # fmt: skip
    audit.add_argument(
        "--late-updates", action="store_true", help="also test updates that come after an eviction"
    )
    audit.add_argument("--pins", action="store_true", help="also test pinned items")
    audit.add_argument("--figure", metavar="PATH", help="save expected against observed draws")
    return parser


def _dispatch(options: dict[str, Any]) -> int:
    # Imported here, so that --help answers at once.
    name = options.pop("command")
    if name == "audit":
        from pertools.auditing.command import run_audit

        return run_audit(options.pop("target"), **options)
    from pertools.study.command import redraw, run_study

    return run_study(**options) if name == "run" else redraw(**options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run these `arguments`, or the process's own. Returns 0, 1 for failures, 2 for bad input."""
    options = vars(_parser().parse_args(arguments))
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every console has Greek letters.
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _dispatch(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("pertools: interrupted", file=sys.stderr)
        return 130
    except MISTAKES as error:
        if os.environ.get("PERTOOLS_TRACEBACK"):
            raise
        message = " ".join(str(error).split("\n")) or type(error).__name__
        print(f"pertools: {message}", file=sys.stderr)
        return 2
    return status
