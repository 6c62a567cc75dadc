"""Where episodes end, and the shapes that steps are given, as docs/episodes.md defines them."""

from dataclasses import dataclass

OBSERVATION = ("achieved_goal", "desired_goal", "image")
# Each way to mark episodes, with the meaning of each of its fields.
MARKINGS = {
    "flags": {"terminated": "terminated", "truncated": "truncated"},
    "done": {"done": "done", "truncated": "truncated"},
    "continues": {"masks": "continues", "cut": "truncated"},
    "starts": {"is_first": "starts"},
    "episode": {"episode_index": "episode", "over": "terminated"},
    "none": {},
}


@dataclass(frozen=True)
class Marks:
    meanings: dict
    check_gaps: bool

    def values(self, step):
        return {meaning: step[name] for name, meaning in self.meanings.items()}

    @property
    def end_fields(self):
        return [name for name, kind in self.meanings.items() if kind not in ("starts", "episode")]

    def terminates(self, step):
        has = self.values(step)
        is_done = has.get("done") and not has.get("truncated")
        return bool(has.get("terminated") or not has.get("continues", 1) or is_done)

    def ends(self, step):
        return self.terminates(step) or bool(self.values(step).get("truncated"))

    def parts(self, earlier, step, after_refusal):
        """Whether `step` begins an episode although `earlier` did not say that it ends one."""
        has = self.values(step)
        if has.get("starts") or has.get("episode") != self.values(earlier).get("episode"):
            return True
        if not self.check_gaps:
            return after_refusal
        return any(step[f"obs.{leaf}"] != earlier[f"next_obs.{leaf}"] for leaf in OBSERVATION)


def run_from(item, most, across=False):
    """The item and the stored steps after it, up to `most` in all."""
    run = [item]
    while len(run) < most and item.later and item.later.is_stored and (across or not item.ends):
        item = item.later
        run.append(item)
    return run


def run_before(item, most, across=False):
    run = []
    while len(run) < most and (item := item.earlier) and item.is_stored:
        if item.ends and not across:
            break
        run.insert(0, item)
    return run


def window(item, length, before, across):
    """Its items, with None as padding."""
    behind = run_before(item, before, across)
    ahead = run_from(item, length, across)
    return [None] * (before - len(behind)) + behind + ahead + [None] * (length - len(ahead))


def blank(name, value):
    if name == "moves":
        return None
    return [blank(name, inner) for inner in value] if isinstance(value, list) else 0


def stacked(steps, names=None):
    """One item of these steps, of which None is padding."""
    real = next(step for step in steps if step)
    columns = {
        name: [step[name] if step else blank(name, real[name]) for step in steps]
        for name in names or real
    }
    return columns | {"mask": [step is not None for step in steps]}


def n_step(steps, gamma, marks):
    last = steps[-1]
    names = [name for name in last if name.startswith("next_obs.") or name in marks.end_fields]
    return (
        steps[0]
        | {name: last[name] for name in names}
        | {"reward": sum(gamma**k * step["reward"] for k, step in enumerate(steps))}
        | {"discount": 0.0 if marks.terminates(last) else gamma ** len(steps)}
    )


def goals(item, goal):
    """Those that hindsight may give the item."""
    later = run_from(item, 10**6)
    steps = {"final": later[-1:], "future": later, "episode": run_before(item, 10**6) + later}
    return [step.fields["next_obs.achieved_goal"] for step in steps[goal]]


def goal_reward(achieved, desired):
    return (achieved - desired) / 8


def relabelled(step, goal):
    reward = goal_reward(step["next_obs.achieved_goal"], goal)
    return step | {"obs.desired_goal": goal, "next_obs.desired_goal": goal, "reward": reward}
