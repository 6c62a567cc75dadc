"""The public names, by topic, and the pages that are made from their docstrings."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pertools as pt

DOCS = Path(__file__).parent
START, END = "<!-- names -->", "<!-- end -->"


class Topic(NamedTuple):
    """The names of `module`; of `pertools` itself, those that these packages define."""

    title: str
    guide: str
    module: str = "pertools"
    packages: str = ""


TOPICS = [
    Topic("Buffers", "buffer.md", packages="buffer batch laber sampling"),
    Topic("Schemes", "schemes.md", packages="schemes"),
    Topic("Presets", "audit.md#presets", "pertools.schemes.presets"),
    Topic("Storage", "storage.md", packages="storage checkpoint"),
    Topic("Writers and views", "episodes.md", packages="writers views"),
    Topic("Actors", "scaling.md", packages="serving"),
    Topic("Servers and clients", "scaling.md#actors-on-one-machine", "pertools.serving"),
    Topic("Ray", "scaling.md#actors-on-ray", "pertools.integrations.ray"),
    Topic("Stable-Baselines3", "sb3.md", "pertools.integrations.sb3"),
    Topic("Recorder", "recorder.md", packages="record"),
    Topic("Recordings", "recorder.md#tables-on-disk", "pertools.record"),
    Topic("Studies", "studies.md", "pertools.study"),
    Topic("Statistics", "statistics.md", "pertools.study.statistics"),
    Topic("Export", "statistics.md#export", "pertools.study.export"),
    Topic("Figures", "figures.md", "pertools.plots"),
    Topic("Audit", "audit.md", packages="auditing"),
    Topic("Audited libraries", "audit.md#other-libraries", "pertools.auditing.subjects"),
]
# These lead their topics, and the others follow by the alphabet.
FIRST = "ReplayBuffer Batch Sampler Uniform Proportional RankBased DequePriority DictPriority "
FIRST += "Scheme EnvWriter StepWriter Episodes Study Arm run audit"


def names_of(topic: Topic) -> dict[str, Any]:
    module = import_module(topic.module)
    names = [name for name in FIRST.split() if name in module.__all__] + sorted(module.__all__)
    values = {name: getattr(module, name) for name in names}
    if module is not pt:
        return {name: value for name, value in values.items() if not is_top_level(name, value)}
    return {
        name: value
        for name, value in values.items()
        if not inspect.ismodule(value) and value.__module__.split(".")[1] in topic.packages.split()
    }


def is_top_level(name: str, value: Any) -> bool:
    return name in dir(pt) and getattr(pt, name) is value


def summary(value: Any) -> str:
    if not callable(value):
        return f"`{value!r}`"
    return " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split()).replace("|", r"\|")


def write_index() -> None:
    """Rewrite the tables of reference.md, which has a line for each name."""
    lines = []
    for topic in TOPICS:
        where = "pertools.presets" if topic.title == "Presets" else topic.module
        lines += [f"## {topic.title}", "", f"In `{where}`; see [the guide]({topic.guide}).", ""]
        lines += ["| name | what it is |", "|---|---|"]
        lines += [f"| `{name}` | {summary(value)} |" for name, value in names_of(topic).items()]
        lines.append("")
    page = DOCS / "reference.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    text = "\n".join([before + START, "", *lines, rest[rest.index(END) :]])
    page.write_text(text, encoding="utf-8")


def write_api(folder: Path) -> None:
    """A page for each topic, on which Sphinx sets the whole docstrings."""
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.rst"):
        old.unlink()
    for place, topic in enumerate(TOPICS):
        lines = [topic.title, "=" * len(topic.title), ""]
        for name, value in names_of(topic).items():
            kind = "class" if inspect.isclass(value) else "function" if callable(value) else "data"
            lines += [f".. auto{kind}:: {topic.module}.{name}", ""]
        stem = f"{place:02}-{topic.title.lower().replace(' ', '-')}"
        (folder / f"{stem}.rst").write_text("\n".join(lines), encoding="utf-8")
