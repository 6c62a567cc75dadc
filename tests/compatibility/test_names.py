"""A program that was written against a release finds every name, argument and flag."""

import json
import pkgutil
import re
from pathlib import Path

import pytest

from pertools.cli import main
from tests.compatibility.names import parameters

RELEASES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("release_*/names.json"))
}
# The changelog has the step for each.
CORRECTED_DEFAULTS = {
    ("pertools:CuriousReplay", "initial"),
    ("pertools:NStep", "from_last"),
    ("pertools:Recorder", "exact"),
    ("pertools.plots:heat_map", "higher_is_better"),  # Still True, but for `Results` that differ.
}
# These were marked as private, and the manual only named them where it explains the inside.
NEVER_PUBLIC = {"pertools:Sampler.add_row", "pertools:Sampler.sample_rows"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
FLAGS = {
    "": "--version run report audit",
    "run": "STUDY.toml --out --jobs --ray --seeds --dry-run --no-report",
    "report": "DIR",
    "audit": "MODULE:FACTORY --expect --seed --capacity --late-updates --figure",
}


def breaks(path, released, present):
    """The ways in which a call that suited the released parameters could now go wrong."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(present)}
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [kind for _, kind, _ in present]:
                yield f"no longer takes any {name}"
        elif name not in now:
            yield f"has lost {name}"
        else:
            new_place, new_kind, new_default = now.pop(name)
            if kind in POSITIONAL and (new_place != place or new_kind not in POSITIONAL):
                yield f"has moved {name}"
            if kind != "POSITIONAL_ONLY" == new_kind:
                yield f"no longer takes {name} by name"
            kept = new_default is not None if default == "..." else new_default == default
            if default is not None and not kept and (path, name) not in CORRECTED_DEFAULTS:
                yield f"has changed the default of {name} from {default} to {new_default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"now requires {name}"


@pytest.mark.parametrize(
    ("release", "module"),
    sorted({(name, path.partition(":")[0]) for name, paths in RELEASES.items() for path in paths}),
)
def test_every_name_takes_the_calls_that_it_took(release, module):
    if extra := {"sb3": "stable_baselines3", "ray": "ray"}.get(module.rpartition(".")[2]):
        pytest.importorskip(extra)
    found = []
    for path, released in RELEASES[release].items():
        if path.startswith(f"{module}:") and path not in NEVER_PUBLIC:
            if path.endswith("Writer.buffer"):  # It is set on each instance.
                continue
            value = pkgutil.resolve_name(path)
            if released is not None:
                found += [f"{path} {how}" for how in breaks(path, released, parameters(value))]
    assert found == []


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (lambda a, b=1, new=2, *, c=None: 0, []),
        (lambda a, new=2, b=1, *, c=None: 0, ["has moved b"]),
        (lambda a, b=1: 0, ["has lost c"]),
        (lambda a, b=1, *, c=None, new: 0, ["now requires new"]),
        (lambda a, b=2, c=None: 0, ["has changed the default of b from 1 to 2"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(present, expected):
    released = parameters(lambda a, b=1, *, c=None: 0)
    assert list(breaks("", released, parameters(present))) == expected


@pytest.mark.parametrize("command", FLAGS)
def test_the_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"[\w.:-]+", capsys.readouterr().out))
