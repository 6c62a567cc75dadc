"""Schemes as researchers write them, mistakes included."""

from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt

ERRORS = np.array([0.5, -4.0, 1.0, 9.0, 2.0, 1.0])
POISON = 1234.5  # An error that only the tests give, so that a trial on made-up items passes.


def own(mass=None, depends_on=None, **methods):
    members = {"depends_on": depends_on, **methods} | ({"mass": mass} if mass else {})
    return dataclass(frozen=True)(type("Mine", (pt.Scheme,), members))(eps=0)


def filled(scheme):
    buffer = pt.ReplayBuffer(8, scheme, seed=0)
    buffer.extend({"tag": np.arange(6)}, ERRORS)
    return buffer


@dataclass(frozen=True)
class Fading(pt.Scheme):
    half_life: float = 1e4

    def mass(self, items):
        return items.priority**self.alpha * 0.5 ** (items.age / self.half_life)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("error", ERRORS),
        ("priority", np.abs(ERRORS)),
        ("age", [5, 4, 3, 2, 1, 0]),
        ("replays", np.zeros(6)),
        ("rank", [6, 2, 5, 1, 3, 4]),
    ],
)
def test_a_mass_may_read_each_column(column, values):
    batch = filled(own(lambda self, items: 5 + getattr(items, column))).sample(20)
    law = (5 + np.array(values)) / (5 + np.array(values)).sum()
    np.testing.assert_allclose(batch.probabilities, law[batch.data["tag"]], rtol=1e-12)


def test_a_declared_mass_is_evaluated_for_the_changed_rows_alone():
    rows = []

    def mass(self, items):
        rows.append(len(items))
        return items.priority / (1 + items.replays)

    buffer = pt.ReplayBuffer(5000, own(mass, ("priority", "replays")), seed=0)
    buffer.extend({"tag": np.arange(5000)})
    buffer.sample(4)
    rows.clear()
    for _ in range(20):
        buffer.add({"tag": 0})
        buffer.update(buffer.sample(4).ids, [1, 2, 3, 4])
    assert 0 < max(rows) <= 8


def test_a_scheme_with_fields_of_its_own_is_restored(tmp_path):
    buffer = filled(Fading(half_life=2, alpha=1))
    buffer.save(tmp_path / "buffer")
    restored = pt.ReplayBuffer.load(tmp_path / "buffer")
    assert restored.scheme == Fading(half_life=2, alpha=1)
    np.testing.assert_equal(restored.sample(9), buffer.sample(9))


@pytest.mark.parametrize(
    ("mass", "depends_on", "message"),
    [
        (lambda s, items: items.priority / (1 + items.replays), ("priority",), "items.replays"),
        (lambda s, items: items.priority * 0.5**items.age, ("priority",), "items.age"),
        (lambda s, items: items.priority / items.priority.max(), ("priority",), "alone"),
        (lambda s, items: items.priority.cumsum(), ("priority",), "alone"),
        (lambda s, items: 1 / items.rank, ("rank",), "changes for all items"),
        (lambda s, items: items.priority, ("priorty",), "did you mean 'priority'"),
        (lambda s, items: items.priority, "priority", "must be a tuple"),
    ],
)
def test_a_false_declaration_is_caught_at_once(mass, depends_on, message):
    with pytest.raises((ValueError, TypeError), match=f"Mine.*{message}"):
        pt.ReplayBuffer(8, own(mass, depends_on))


def test_a_false_declaration_that_only_real_errors_show_is_caught_too():
    def mass(self, items):
        return items.priority * (2 if POISON in items.priority else 1)

    buffer = filled(own(mass, ("priority",)))
    with pytest.raises(ValueError, match="Mine declares depends_on"):
        buffer.update(buffer.ids()[:2], [1, POISON])


FAULTS = {
    "negative": (lambda values: np.where(values == POISON, -1, values), "must be from 0"),
    "nan": (lambda values: values * np.nan, "NaN"),
    "infinite": (lambda values: values * np.inf, "inf"),
    "scalar": (lambda values: 1.0, "shape"),
    "long": (lambda values: np.append(values, 1), "length"),
    "column": (lambda values: values[:, None], "shape"),
    "none": (lambda values: None, "shape"),
}
every_fault = pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)


def poisoned(fault, column):
    def method(self, items):
        values = np.abs(getattr(items, column))
        return fault(values) if POISON in values else values

    return method


@every_fault
@pytest.mark.parametrize("method", ["mass", "priority"])
@pytest.mark.parametrize("call", ["update", "add", "extend"])
def test_a_bad_result_names_the_scheme_and_changes_nothing(fault, message, method, call):
    scheme = own(**{method: poisoned(fault, "error")}, depends_on=("error",))
    buffer, untouched = filled(scheme), filled(scheme)
    calls = {
        "update": lambda: buffer.update(buffer.ids()[:2], [7, POISON]),
        "add": lambda: buffer.add({"tag": 6}, POISON),
        "extend": lambda: buffer.extend({"tag": [6, 7, 8]}, [1, 2, POISON]),
    }
    with pytest.raises(ValueError, match=f"Mine.*{message}"):
        calls[call]()
    np.testing.assert_equal(buffer.sampler.columns(), untouched.sampler.columns())
    np.testing.assert_equal(buffer.sample(9), untouched.sample(9))


@every_fault
def test_a_bad_mass_over_all_items_stops_the_draw_until_it_is_mended(fault, message):
    scheme = own(poisoned(fault, "priority"))
    buffer, untouched = filled(scheme), filled(scheme)
    buffer.update(buffer.ids()[:1], [POISON])
    with pytest.raises(ValueError, match=f"Mine.*{message}"):
        buffer.sample(4)
    buffer.update(buffer.ids()[:1], ERRORS[:1])
    np.testing.assert_equal(buffer.sample(9), untouched.sample(9))


def test_a_bad_scheme_does_not_replace_a_good_one():
    buffer, untouched = filled(pt.Proportional()), filled(pt.Proportional())
    with pytest.raises(ValueError, match="mass from Mine"):
        buffer.set_scheme(own(lambda self, items: items.error))
    assert buffer.scheme == pt.Proportional()
    np.testing.assert_equal(buffer.sample(9), untouched.sample(9))


def test_columns_cannot_be_written():
    def mass(self, items):
        items.priority[:] = 1

    with pytest.raises(ValueError, match="read-only"):
        filled(own(mass)).sample(1)


@pytest.mark.parametrize(
    "methods",
    [
        {"spread": lambda self: (0.5, 2.0)},
        {"plan": lambda self, step, size: pt.BatchPlan(uniform=1.5)},
        {"plan": lambda self, step, size: pt.BatchPlan(window=0)},
        {"plan": lambda self, step, size: None},
    ],
)
def test_a_bad_spread_or_plan_names_the_scheme(methods):
    with pytest.raises((ValueError, TypeError), match=f"Mine.{next(iter(methods))}"):
        filled(own(**methods)).sample(1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"fade": lambda self, ages: ages}, "rename it to own_fade"),
        ({"fade": 0.5, "__annotations__": {"fade": float}}, "rename it to own_fade"),
        ({"alpha": 0.9}, "Mine.alpha would be ignored"),
        ({"signals": ("std",)}, "signals must be a dict.*own_signals"),
        ({"signals": {"std": "1"}}, "signal 'std' must be a number"),
        ({"signals": {0: 1.0}}, "must be a name"),
        ({"learner_loss": "huber"}, "must be a LearnerLoss.*own_learner_loss"),
    ],
)
def test_a_reserved_name_with_another_meaning_is_refused(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        filled(own(**members))


def test_a_scheme_may_fade_by_default():
    @dataclass(frozen=True)
    class Recent(pt.Uniform):
        fade: pt.Fade = pt.Fade(1)  # noqa: RUF009

    np.testing.assert_allclose(filled(Recent()).snapshot().probability, 2.0 ** np.arange(6) / 63)
