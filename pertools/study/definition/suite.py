"""The built-in study."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pertools.study.definition import BASE_SCHEMES, Study, read_arms
from pertools.study.definition.grid import Arm
from pertools.study.workloads.suite import TASKS

BETA = 0.4
RECORDED_SEEDS = 5
STEP_SIZES = [2.0**power for power in range(-5, 6)]


def suite(arms: Sequence[Any] | Mapping[str, Any] | None = None, **keywords: Any) -> Study:
    """The built-in `Study`: seven small tasks that each ask one question of a replay scheme.

    >>> from pertools import study
    >>> study.suite(["Uniform", "LAP"], seeds=30)
    <Study 'The replay suite': 2 arms × 7 tasks × 30 seeds>

    Args:
        arms: As for `Study`. By default the five base schemes. Their defaults differ in β, so one
            of them that is given by name or class gets a β of 0.4. All others run as they are.
        **keywords: Those of `Study`, such as `controls=True`. Each replaces the suite's own: 20
            `seeds`, the seven `tasks`, a `tune` over step sizes from 1/32 to 32 on 8 seeds, and a
            `recorder` for the first 5 seeds.
    """
    own: dict[str, Any] = {
        "name": "The replay suite",
        "seeds": 20,
        "tasks": [
            {"name": task.kind.replace("_", " "), "type": task.kind, "range": [0, 1]}
            for task in TASKS
        ],
        # A scheme changes which step size is best. With fewer seeds, two copies of one scheme would
        # often choose different ones, and then really differ.
        "tune": {"seeds": 8, "step_size": STEP_SIZES},
        # Recording takes most of a run's time.
        "recorder": {"max_batches": 50, "seeds": RECORDED_SEEDS},
    }
    if isinstance(keywords.get("seeds"), Iterable):
        del own["recorder"]["seeds"]  # A list may have none of those.
    listed = read_arms(BASE_SCHEMES if arms is None else arms)
    return Study(arms=[_at_equal_beta(arm) for arm in listed], **own | keywords)


def _at_equal_beta(arm: Arm) -> Arm:
    if arm.kind not in BASE_SCHEMES[1:]:
        return arm
    scheme = {"type": arm.kind, "beta": BETA, **arm.keywords}
    return Arm(arm.name, scheme, grid=arm.grid, **arm.settings)
