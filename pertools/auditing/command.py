"""`pertools audit`: finds the subject and its claim by name, and prints the outcome."""

import ast
from pathlib import Path
from typing import Any

from pertools.auditing.report import AuditReport
from pertools.auditing.runner import audit
from pertools.auditing.subjects import PEERS, library, pertools_subject
from pertools.schemes import Proportional, Scheme, presets, spec
from pertools.support.checks import suggestion
from pertools.support.imports import import_object

_OPT_IN = ("late_updates", "seeded", "bad_input", "pins")
_EXAMPLE = '"Proportional(alpha=0.5, beta=Linear(0.4, 1, steps=1000))"'


def run_audit(
    target: str | None, *, expect: str | None = None, figure: str | None = None, **options: Any
) -> int:
    """Print the audit of `target`, or of the built-in schemes. Returns 0 if it passed, else 1."""
    if figure is not None:
        _check_figure(Path(figure))
    claim = None if expect is None else parse_scheme(expect)
    options["progress"] = True
    if target is None and claim is None:
        passed, report = _audit_built_in(options | dict.fromkeys(_OPT_IN, True))
    else:
        found: Any = claim if target is None else _find_target(target)
        if isinstance(found, type) and issubclass(found, Scheme):
            found = found()
        own = found if isinstance(found, Scheme) else getattr(found, "expect", None)
        make = pertools_subject(found) if isinstance(found, Scheme) else found
        if claim is None and own is None:
            print("No --expect was given, so the claim is Proportional() with its defaults.")
        report = audit(make, claim or own or Proportional(), **options)
        passed = report.passed
        print(report)
    if figure is not None:
        report.figure().savefig(figure, dpi=150)
    return 0 if passed else 1


def _check_figure(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--figure must end in .png, .pdf or .svg, not {path.name!r}")
    if not path.parent.is_dir():
        raise ValueError(f"--figure cannot be saved: there is no folder {str(path.parent)!r}")


def _audit_built_in(options: dict[str, Any]) -> tuple[bool, AuditReport]:
    """Whether all passed, and the report to draw: the first that failed, or Proportional's."""
    reports = {}
    for name, kind in sorted(spec.BUILT_IN.items()):
        if issubclass(kind, Scheme):
            report = reports[name] = audit(pertools_subject(kind()), kind(), **options)
            mark = "ok" if report.passed else "FAIL"
            counts = f"{len(report.verdicts)} checks, {report.draws:,} draws"
            skipped = ", ".join(v.check for v in report.verdicts if v.status == "skipped")
            untested = f"; untested: {skipped}" if skipped else ""
            print(f"{mark:4}  {name:14} {counts}, {report.seconds:.1f} s{untested}", flush=True)
    failed = [report for report in reports.values() if not report.passed]
    for report in failed:
        print(f"\n{report}")
    print(f"{len(reports) - len(failed)} of {len(reports)} built-in schemes passed.")
    return not failed, failed[0] if failed else reports["Proportional"]


def _find_target(target: str) -> Any:
    if target.lower() not in PEERS and ":" not in target:
        raise ValueError(
            f"name the subject as module:factory, or a library, not {target!r}: "
            f"{suggestion(target, PEERS)}"
        )
    found = PEERS.get(target.lower()) or import_object(target, files=True)
    if not callable(found) and not isinstance(found, Scheme):
        raise TypeError(f"{target} must be a function or class that takes (capacity, seed)")
    if found in PEERS.values():
        library(found.needs)
    return found


def parse_scheme(text: str) -> Scheme:
    """A scheme's or preset's name or `module:name`, with arguments if any. Never uses `eval`."""
    name, bracket, rest = text.strip().partition("(")
    scheme = _named(name.strip())
    if bracket:
        try:
            call = ast.parse(f"_({rest}", mode="eval").body
        except SyntaxError:
            call = None
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(f"--expect cannot be read; write it like {_EXAMPLE}")
        scheme = _called(scheme, call)
    elif callable(scheme):
        scheme = scheme()
    if not isinstance(scheme, Scheme):
        raise TypeError(f"--expect must name a scheme, not {scheme!r}")
    return scheme


def _named(name: str) -> Any:
    if ":" in name:
        return import_object(name, files=True)
    name = name.rpartition(".")[2]
    if name.lower() in presets.__all__:
        return getattr(presets, name.lower())
    return spec.find_type(name)


def _called(function: Any, call: ast.Call) -> Any:
    keywords = {str(word.arg): _value(word.value) for word in call.keywords}
    return function(*map(_value, call.args), **keywords)


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return _called(_named(ast.unparse(node.func)), node)
    if isinstance(node, ast.Name):
        return node.id  # A shell strips the quotes from draw="iid".
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"--expect takes plain values, not {ast.unparse(node)}; write it like {_EXAMPLE}"
        ) from None
