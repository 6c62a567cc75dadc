"""Samplers with one fault each, the scheme that each claims, and the check that must catch it."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

import pertools as pt
from experiments.audits.plain_sampler import PlainSampler

STRATIFIED = pt.Proportional()
IID = pt.Proportional(draw="iid")
# Without weights to compare, only the statistics of the draws can give a fault away.
BLIND = pt.Proportional(draw="iid", beta=0)
BLIND_STRATIFIED = pt.Proportional(beta=0)
DISTINCT = pt.Proportional(draw="without_replacement", beta=0)
UNSCALED = pt.Proportional(draw="iid", beta=1, normalize="none")
BY_BUFFER = pt.Proportional(normalize="buffer")


class Specimen(NamedTuple):
    make: object
    expect: pt.Scheme
    check: str


SPECIMENS: dict[str, Specimen] = {}


def specimen(expect, check):
    def register(kind):
        SPECIMENS[kind.__name__] = Specimen(partial(kind, expect), expect, check)
        return kind

    return register


def overriding(method, expect, check):
    """Registers a function as a PlainSampler that has it in place of `method`."""

    def register(function):
        return specimen(expect, check)(type(function.__name__, (PlainSampler,), {method: function}))

    return register


def misconfigured(name, expect, check, **really):
    SPECIMENS[name] = Specimen(partial(PlainSampler, replace(expect, **really)), expect, check)


# ---- Draws


@specimen(STRATIFIED, "drift")
class SumsByDifferences(PlainSampler):
    """The total is adjusted, never recomputed; a draw beyond the real total is tried again."""

    total = 0.0

    def write(self, slots, priorities):
        for slot, priority in zip(*np.atleast_1d(slots, priorities), strict=True):
            self.total += priority**0.6 - self.priorities[slot] ** 0.6
            self.priorities[slot] = priority

    def choose(self, chances, n):
        running = self.masses().cumsum()
        slots = running.searchsorted(self.uniforms(n) * self.total, "right")
        return np.where(slots < self.size, slots, super().choose(chances, n))


@overriding("uniforms", BLIND_STRATIFIED, "reachable")
def slice_width_by_floor_division(self, n):
    total = self.masses().sum()
    return (np.arange(n) + self.rng.random(n)) * (total // n) / total


@overriding("choose", BLIND, "draws")
def small_constant_added_to_probabilities(self, chances, n):
    return PlainSampler.choose(self, chances + 1e-5, n)


@overriding("choose", pt.Proportional(eps=0, beta=0), "reachable")
def finds_a_leaf_of_zero(self, chances, n):
    return chances.cumsum().searchsorted(np.floor(self.uniforms(n) * 2**12) / 2**12, "left")


@overriding("masses", pt.Proportional(eps=0, alpha=0), "reachable")
def zero_to_the_power_zero_is_one(self):
    return self.priorities[: self.size] ** 0.0


@overriding("choose", pt.DequePriority(), "calls")
def fails_when_all_priorities_are_zero(self, chances, n):
    with np.errstate(invalid="ignore"):
        return self.rng.choice(self.size, n, p=self.masses() / self.masses().sum())


@overriding("choose", BLIND, "reachable")
def newest_is_never_drawn(self, chances, n):
    shown = chances * (self.ids[: self.size] != self.added - 1)
    return PlainSampler.choose(self, shown if shown.any() else chances, n)


@overriding("choose", pt.Uniform(), "calls")
def last_slot_left_out_of_randint(self, chances, n):
    return self.rng.integers(self.size - 1, size=n)


@overriding("choose", pt.Uniform(), "contents")
def length_is_the_capacity(self, chances, n):
    self.weights = lambda *_: None
    return self.rng.integers(self.capacity, size=n)


@overriding("choose", pt.Uniform(), "reachable")
def length_is_the_write_pointer(self, chances, n):
    return self.rng.integers(self.added % self.capacity or self.capacity, size=n)


@overriding("masses", BLIND, "draws")
def alpha_applied_twice_after_the_wrap(self):
    return PlainSampler.masses(self) ** (0.6 if self.added > self.capacity else 1)


@overriding("masses", BLIND, "draws")
def odd_slots_favoured_by_a_tenth(self):
    return PlainSampler.masses(self) * (1 + 0.1 * (np.arange(self.size) % 2))


@overriding("uniforms", BLIND_STRATIFIED, "draws")
def last_stratum_lost_at_odd_batch_sizes(self, n):
    return PlainSampler.uniforms(self, n + n % 2)[:n]


@overriding("uniforms", BLIND_STRATIFIED, "draws")
def skewed_within_each_stratum(self, n):
    return (np.arange(n) + self.rng.random(n) ** 1.3) / n


@overriding("choose", DISTINCT, "draws")
def distinct_by_scaling_uniforms(self, chances, n):
    return np.argsort(-chances * self.rng.random(self.size))[:n]


@overriding("masses", pt.RankBased(beta=0), "draws")
def ranks_start_at_two(self):
    return (PlainSampler.masses(self) ** (-1 / 0.7) + 1) ** -0.7


@overriding("masses", pt.RankBased(beta=0), "updates")
def ranks_sorted_every_twentieth_call(self):
    if self.calls % 20 == 0 or len(getattr(self, "stale", ())) != self.size:
        self.stale = PlainSampler.masses(self)
    return self.stale


misconfigured("alpha_off_by_0.03", BLIND, "draws", alpha=0.63)
misconfigured("alpha_off_by_0.03_without_replacement", DISTINCT, "draws", alpha=0.57)
misconfigured("rank_alpha_off_by_0.03", pt.RankBased(beta=0), "draws", alpha=0.67)
misconfigured("eps_left_out", BLIND, "draws", eps=0)
misconfigured("eps_too_large", BLIND, "draws", eps=1e-5)
misconfigured("unclaimed_clip", BLIND, "draws", clip=1000)
misconfigured("clip_ignored", replace(BLIND, clip=1), "draws", clip=None)


@overriding("priority", BLIND, "draws")
def no_absolute_value(self, errors):
    return np.maximum(errors, 0) + self.scheme.eps


@overriding("priority", BLIND, "draws")
def eps_is_a_floor(self, errors):
    return np.maximum(np.abs(errors), self.scheme.eps)


@overriding("priority", pt.Proportional(eps=0.01, clip=1), "weights")
def eps_added_after_the_clip(self, errors):
    return np.minimum(np.abs(errors), 1) + 0.01


@dataclass(frozen=True)
class AboveAThreshold(pt.Scheme):
    depends_on = ("priority",)

    def mass(self, items):
        return np.where(items.priority > 1e-4, items.priority**self.alpha, 0.0)


@overriding("masses", AboveAThreshold(), "reachable")
def uniform_when_its_own_mass_is_zero(self):
    return PlainSampler.masses(self) * (self.priorities[: self.size] > 1e-4)


# ---- Batches

misconfigured("independent_but_claims_strata", STRATIFIED, "batches", draw="iid")
misconfigured("stratified_but_claims_independence", IID, "batches", draw="stratified")
misconfigured("repeats_but_claims_distinct_items", DISTINCT, "batches", draw="iid")


@overriding("uniforms", STRATIFIED, "batches")
def one_offset_for_all_strata(self, n):
    return (np.arange(n) + self.rng.random()) / n


@overriding("uniforms", IID, "batches")
def antithetic_pairs(self, n):
    half = self.rng.random((n + 1) // 2)
    return np.append(half, 1 - half)[:n]


@overriding("uniforms", IID, "batches")
def first_draw_repeated_last(self, n):
    values = self.rng.random(n)
    values[-1] = values[0]
    return values


@overriding("uniforms", STRATIFIED, "batches")
def reseeded_on_every_call(self, n):
    self.rng = np.random.default_rng(self.added)
    return PlainSampler.uniforms(self, n)


@overriding("uniforms", IID, "batches")
def half_of_each_batch_carried_over(self, n):
    values = self.rng.random(n)
    last = getattr(self, "last", ())
    if len(last) == n:
        values[: n // 2] = last[n - n // 2 :]
    self.last = values
    return values


# ---- Weights

misconfigured("beta_off_by_0.01", STRATIFIED, "weights", beta=0.41)
misconfigured("normalized_by_the_wrong_largest", BY_BUFFER, "weights", normalize="batch")
ANNEALED = pt.Proportional(beta=pt.Linear(0.4, 1, steps=3000))


@overriding("now", ANNEALED, "weights")
def beta_moves_before_the_first_batch(self, setting):
    return setting(self.calls + 1) if callable(setting) else setting


@overriding("now", ANNEALED, "schedules")
def beta_runs_past_its_end(self, setting):
    return 0.4 + 0.6 * self.calls / 3000 if callable(setting) else setting


@overriding("weights", UNSCALED, "weights")
def weights_count_the_capacity(self, chances, slots):
    return 1 / (self.capacity * chances[slots])


@overriding("weights", UNSCALED, "unbiased")
def weights_count_every_add(self, chances, slots):
    return 1 / (self.added * chances[slots])


@overriding("weights", BY_BUFFER, "weights")
def divided_by_the_likeliest_item(self, chances, slots):
    return (chances[slots] / chances.max()) ** -0.4


@overriding("weights", BY_BUFFER, "weights")
def smallest_priority_includes_empty_slots(self, chances, slots):
    return (self.priorities[slots] / max(self.priorities.min(), 1e-6)) ** -0.24


@overriding("weights", BY_BUFFER, "weights")
def smallest_priority_never_rises(self, chances, slots):
    self.least = min(getattr(self, "least", 1), self.priorities[: self.size].min())
    return (self.priorities[slots] / self.least) ** -0.24


@overriding("weights", STRATIFIED, "weights")
def constant_guards_the_division(self, chances, slots):
    return PlainSampler.weights(self, chances + 1e-8, slots)


@overriding("weights", IID, "weights")
def weights_in_another_order(self, chances, slots):
    return PlainSampler.weights(self, chances, np.sort(slots))


@overriding("weights", STRATIFIED, "weights")
def no_weights_though_beta_is_positive(self, chances, slots):
    return None


DISTINCT_UNSCALED = replace(UNSCALED, draw="without_replacement")
DISTINCT_SCALED = pt.Proportional(draw="without_replacement")


class WeighsByTheFirstDraw(PlainSampler):
    def inclusion(self, chances, n):
        return n * chances


for claim in (DISTINCT_UNSCALED, DISTINCT_SCALED, replace(DISTINCT_SCALED, normalize="buffer")):
    SPECIMENS[f"weights_from_the_first_draw_{claim.normalize}"] = Specimen(
        partial(WeighsByTheFirstDraw, claim), claim, "unbiased"
    )
misconfigured("beta_off_by_0.01_without_replacement", DISTINCT_SCALED, "unbiased", beta=0.39)
misconfigured("distinct_and_wrongly_normalized", DISTINCT_SCALED, "unbiased", normalize="buffer")


@overriding("inclusion", DISTINCT_UNSCALED, "unbiased")
def inclusion_two_percent_too_large(self, chances, n):
    return 1.02 * PlainSampler.inclusion(self, chances, n)


@overriding("weights", DISTINCT_SCALED, "weights")
def distinct_weights_in_another_order(self, chances, slots):
    return PlainSampler.weights(self, chances, np.sort(slots))


@overriding("weights", DISTINCT_SCALED, "unbiased")
def no_weights_for_distinct_items(self, chances, slots):
    return None


# ---- Updates


@overriding("update", BLIND, "updates")
def update_lands_on_a_neighbour(self, handles, errors):
    self.write((handles[:, 0] + 1) % self.size, self.priority(errors))


@overriding("update", BLIND, "updates")
def keys_of_another_type_make_new_entries(self, handles, errors):
    self.unread = dict(zip(map(str, handles[:, 0]), errors, strict=True))


@overriding("update", BLIND, "updates")
def priorities_never_fall(self, handles, errors):
    PlainSampler.update(self, handles, np.maximum(np.abs(errors), self.priorities[handles[:, 0]]))


@overriding("update", BLIND, "updates")
def update_waits_for_the_next_one(self, handles, errors):
    waiting, self.waiting = getattr(self, "waiting", None), (handles, errors)
    if waiting:
        PlainSampler.update(self, *waiting)


@specimen(BLIND, "updates")
class UpdatesTheLatestBatch(PlainSampler):
    def sample(self, n):
        self.latest = super().sample(n)
        return self.latest

    def update(self, handles, errors):
        super().update(self.latest[1], errors)


@overriding("update", BLIND, "duplicates")
def first_duplicate_wins(self, handles, errors):
    PlainSampler.update(self, handles[::-1], errors[::-1])


@overriding("write", BLIND, "duplicates")
def duplicates_add_their_differences(self, slots, priorities):
    np.add.at(self.priorities, slots, priorities - self.priorities[slots])
    self.priorities[slots] = np.clip(self.priorities[slots], 1e-6, 1e30)


@overriding("update", STRATIFIED, "late updates")
def late_update_lands_on_the_new_item(self, handles, errors):
    slots = handles[:, 0]
    PlainSampler.update(self, np.array([slots, self.ids[slots]]).T, errors)


@specimen(BLIND, "late updates")
class PositionsShiftedByAPush(PlainSampler):
    def oldest(self):
        return self.added % self.capacity if self.size == self.capacity else 0

    def sample(self, n):
        tags, handles, weights = super().sample(n)
        return tags, (handles[:, 0] - self.oldest()) % self.capacity, weights

    def update(self, handles, errors):
        slots = (handles + self.oldest()) % self.capacity
        super().update(np.array([slots, self.ids[slots]]).T, errors)


@specimen(BLIND, "updates")
class PrioritiesInARingItemsInADeque(PlainSampler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.items = deque(maxlen=self.capacity)

    def add(self, tag):
        super().add(tag)
        self.items.append(tag)

    def sample(self, n):
        _, handles, weights = super().sample(n)
        return np.array(self.items)[handles[:, 0]], handles, weights


@specimen(STRATIFIED, "calls")
class HandlesAsFloat32(PlainSampler):
    def sample(self, n):
        tags, handles, weights = super().sample(n)
        return tags, handles.astype(np.float32), weights

    def update(self, handles, errors):
        super().update(handles.astype(int), errors)


# ---- New items and eviction

STORED = pt.DequePriority(beta=0)
misconfigured("largest_stored_for_largest_seen", BLIND, "new items", initial="max_stored")
misconfigured("largest_seen_for_largest_stored", STORED, "new items", initial="max_seen")
misconfigured("new_items_always_at_one", BLIND, "new items", initial=1.0)
misconfigured("evicts_oldest_for_lowest", pt.DictPriority(), "eviction", evict="oldest")


@overriding("initial", BLIND, "new items")
def exponent_applied_twice_to_new_items(self):
    return self.max_seen**0.6


@overriding("update", BLIND, "new items")
def largest_seen_ignores_negative_errors(self, handles, errors):
    before = self.max_seen
    PlainSampler.update(self, handles, errors)
    self.max_seen = max(before, errors.max())


@overriding("initial", STORED, "new items")
def largest_stored_read_after_the_eviction(self):
    staying = self.priorities[: self.size][self.ids[: self.size] != self.added - self.capacity]
    return staying.max() if len(staying) else 1.0


@overriding("write", BLIND, "eviction")
def new_item_inherits_its_victims_priority(self, slots, priorities):
    if np.ndim(slots) or self.size < self.capacity:
        self.priorities[slots] = priorities


@overriding("victim", STRATIFIED, "eviction")
def second_wrap_skips_a_slot(self):
    return (self.added + (self.added >= 2 * self.capacity)) % self.capacity


@overriding("victim", pt.DictPriority(), "eviction")
def evicts_the_second_lowest(self):
    return self.priorities.argsort()[:2][-1]


@overriding("__init__", STRATIFIED, "reachable")
def capacity_one_short(self, scheme, capacity, seed):
    PlainSampler.__init__(self, scheme, max(capacity - 1, 1), seed)


@overriding("__init__", STRATIFIED, "contents")
def capacity_rounded_up_to_a_power_of_two(self, scheme, capacity, seed):
    PlainSampler.__init__(self, scheme, 1 << (capacity - 1).bit_length(), seed)


@overriding("initial", BLIND, "new items")
def largest_seen_forgotten_at_each_wrap(self):
    if self.added % self.capacity == 0:
        self.max_seen = 1.0
    return self.max_seen


@overriding("initial", pt.DictPriority(), "eviction")
def until_full_ends_one_add_early(self):
    return 100.0 if self.size < max(self.capacity - 1, 1) else self.priorities.max()


@overriding("initial", pt.Proportional(initial="mean", beta=0), "new items")
def mean_taken_over_empty_slots(self):
    return self.priorities.mean() if self.size else 1.0


@overriding("update", BLIND, "new items")
def largest_seen_follows_the_last_error_only(self, handles, errors):
    before = self.max_seen
    PlainSampler.update(self, handles, errors)
    self.max_seen = max(before, abs(errors[-1]))


# ---- Faults that are rare or small


@overriding("choose", BLIND, "draws")
def one_draw_in_a_thousand_is_uniform(self, chances, n):
    return PlainSampler.choose(self, 0.999 * chances + 0.001 / self.size, n)


@overriding("update", STRATIFIED, "drift")
def every_500th_update_is_lost(self, handles, errors):
    if self.calls % 500:
        PlainSampler.update(self, handles, errors)


@overriding("update", BLIND, "updates")
def last_error_of_each_update_is_lost(self, handles, errors):
    PlainSampler.update(self, handles[:-1], errors[:-1])


@overriding("update", BLIND, "draws")
def zero_errors_are_skipped(self, handles, errors):
    PlainSampler.update(self, handles[errors != 0], errors[errors != 0])


@overriding("update", BLIND, "draws")
def slots_kept_in_twelve_bits(self, handles, errors):
    slots = handles[:, 0] % 4096
    PlainSampler.update(self, np.array([slots, self.ids[slots]]).T, errors)


@overriding("weights", STRATIFIED, "weights")
def weights_wrong_at_one_batch_size(self, chances, slots):
    return PlainSampler.weights(self, chances, slots) ** (1.1 if len(slots) == 20 else 1)


@overriding("choose", BLIND, "draws")
def single_draws_are_uniform(self, chances, n):
    return PlainSampler.choose(self, chances if n > 1 else np.ones(self.size), n)


@overriding("choose", BLIND, "batches")
def draws_come_in_neighbouring_pairs(self, chances, n):
    slots = PlainSampler.choose(self, chances, n)
    if self.size > 200 and n > 1 and chances[(slots[0] + 1) % self.size]:
        slots[1] = (slots[0] + 1) % self.size
    return slots


@overriding("uniforms", IID, "batches")
def cycles_through_a_pool_of_uniforms(self, n):
    pool = vars(self).setdefault("pool", self.rng.random(8192))
    self.at = getattr(self, "at", 0) + n
    return pool.take(np.arange(self.at - n, self.at), mode="wrap")


@overriding("choose", BLIND, "updates")
def running_sums_cached_until_the_next_add(self, chances, n):
    if getattr(self, "cached_at", None) != self.added:
        self.cached_at = self.added
        self.cached = chances
    return PlainSampler.choose(self, self.cached, n)


@overriding("choose", BLIND, "updates")
def new_items_unseen_until_the_next_update(self, chances, n):
    known = getattr(self, "known", self.added)
    self.known = self.added
    shown = chances * (self.ids[: self.size] < known)
    return PlainSampler.choose(self, shown if shown.any() else chances, n)


@overriding("choose", BLIND, "draws")
def priorities_fade_with_each_draw(self, chances, n):
    slots = PlainSampler.choose(self, chances, n)
    self.priorities[slots] *= 0.999
    return slots


# ---- Seeds and bad input


@overriding("uniforms", IID, "seed")
def draws_from_the_global_state(self, n):
    return np.random.random(n)  # noqa: NPY002


@overriding("__init__", IID, "seed")
def seed_is_ignored(self, scheme, capacity, seed):
    PlainSampler.__init__(self, scheme, capacity, 7)


misconfigured("accepts_a_nan_error", IID, "bad input")


@specimen(IID, "bad input")
class RefusesHalfWayThrough(PlainSampler):
    def update(self, handles, errors):
        if len(handles) != len(errors):
            raise ValueError("lengths differ")
        good = np.isfinite(errors)
        super().update(handles[good], errors[good])
        if not good.all():
            raise ValueError("an error is not finite")


# ---- Memory that is not the sampler's own


@specimen(STRATIFIED, "isolation")
class OneStorageForAllBuffers(PlainSampler):
    storage = np.zeros(10_000, np.int64)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tags = self.storage


@overriding("update", STRATIFIED, "arrays")
def errors_changed_in_place(self, handles, errors):
    PlainSampler.update(self, handles, np.abs(errors, out=errors))


@specimen(STRATIFIED, "arrays")
class OutputArraysReused(PlainSampler):
    def sample(self, n):
        tags, handles, weights = super().sample(n)
        kept = vars(self).setdefault("kept", {}).setdefault(n, weights)
        kept[:] = weights
        return tags, handles, kept


# ---- Signals, fading and pins


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0, "bonus": 0.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def priority(self, items):
        return self.bounded(np.abs(items.error) + items.bonus)

    def mass(self, items):
        return (items.priority / items.std) ** self.alpha


class Doubting(PlainSampler):
    """Follows `Doubt` correctly."""

    def __init__(self, scheme, capacity, seed):
        super().__init__(scheme, capacity, seed)
        self.columns = {name: np.full(capacity, value) for name, value in scheme.signals.items()}

    def add(self, tag, signals=None):
        super().add(tag)
        self.give(self.ids.argmax(), self.scheme.signals | (signals or {}))

    def give(self, slots, signals):
        for name, values in signals.items():
            self.columns[name][slots] = values

    def update(self, handles, errors, signals=None):
        self.give(handles[:, 0], signals or {})
        if errors is not None:
            super().update(handles, np.abs(errors) + self.columns["bonus"][handles[:, 0]])

    def masses(self):
        return super().masses() / self.columns["std"][: self.size] ** self.scheme.alpha


@specimen(Doubt(beta=0), "signals")
class NewItemInheritsTheSlotsSignals(Doubting):
    def add(self, tag, signals=None):
        PlainSampler.add(self, tag)
        self.give(self.ids.argmax(), signals or {})


@specimen(Doubt(), "signals")
class AddIgnoresSignals(Doubting):
    def add(self, tag, signals=None):
        super().add(tag)


@specimen(Doubt(), "signals")
class UnnamedSignalsAreReset(Doubting):
    def update(self, handles, errors, signals=None):
        super().update(handles, errors, self.scheme.signals | (signals or {}))


@specimen(Doubt(beta=0), "signals")
class SignalsWaitForAnError(Doubting):
    def update(self, handles, errors, signals=None):
        if errors is not None:
            super().update(handles, errors, signals)


@specimen(Doubt(), "signals")
class PrioritySeesTheSignalsTooLate(Doubting):
    def update(self, handles, errors, signals=None):
        super().update(handles, errors)
        super().update(handles, None, signals)


class Fading(PlainSampler):
    """Follows a `Fade` correctly."""

    def __init__(self, scheme, capacity, seed):
        super().__init__(scheme, capacity, seed)
        self.births = np.zeros(capacity)

    def clock(self):
        return self.added if self.scheme.fade.clock == "add" else self.calls

    def add(self, tag):
        super().add(tag)
        self.births[self.ids.argmax()] = self.clock()

    def factors(self):
        births = self.births[: self.size]
        return 2 ** ((births - births.max()) / self.scheme.fade.half_life)

    def masses(self):
        return super().masses() * self.factors()


BY_ADDS = pt.Proportional(beta=0, fade=pt.Fade(5))
BY_SAMPLES = pt.Proportional(beta=0, fade=pt.Fade(30, clock="sample"))


@specimen(BY_ADDS, "fading")
class FadesThePriorityNotTheMass(Fading):
    def factors(self):
        return super().factors() ** self.scheme.alpha


@specimen(BY_SAMPLES, "fading")
class FadesByTheOtherClock(Fading):
    def clock(self):
        return self.added


@specimen(BY_SAMPLES, "fading")
class AnUpdateMakesAnItemYoung(Fading):
    def update(self, handles, errors):
        super().update(handles, errors)
        self.births[handles[:, 0]] = self.clock()


@specimen(BY_ADDS, "fading")
class FadeStopsBeforeItWouldOverflow(Fading):
    def clock(self):
        return (
            min(self.added, 1000 * self.scheme.fade.half_life)
            if self.capacity < 100
            else self.added
        )


@specimen(pt.Proportional(fade=pt.Fade(5)), "fading")
class WeightsIgnoreTheFade(Fading):
    def weights(self, chances, slots):
        return super().weights(PlainSampler.masses(self), slots)


MEAN = pt.Proportional(normalize="mean")
REWEIGHTED = pt.Proportional(draw="reweighted")
misconfigured("mean_is_the_largest", MEAN, "weights", normalize="batch")
misconfigured("mean_is_not_taken", MEAN, "weights", normalize="none")
misconfigured(
    "distinct_mean_is_not_taken", replace(DISTINCT, beta=1, normalize="mean"), "unbiased",
    normalize="batch",
)  # fmt: skip


@overriding("weights", MEAN, "weights")
def mean_over_the_buffer(self, chances, slots):
    return chances[slots] ** -0.4 / (chances**-0.4).mean()


@overriding("weights", REWEIGHTED, "weights")
def reweighted_without_beta(self, chances, slots):
    return self.size * chances[slots]


@overriding("weights", REWEIGHTED, "weights")
def reweighted_and_normalised(self, chances, slots):
    weights = PlainSampler.weights(self, chances, slots)
    return weights / weights.mean()


@overriding("weights", REWEIGHTED, "weights")
def reweighted_by_the_capacity(self, chances, slots):
    return (self.capacity * chances[slots]) ** 0.6


@overriding("weights", replace(REWEIGHTED, eps=0, beta=1), "weights")
def reweighted_zero_to_the_power_zero_is_one(self, chances, slots):
    return (self.size * chances[slots]) ** 0


@overriding("choose", REWEIGHTED, "draws")
def reweighted_and_still_drawn_by_priority(self, chances, n):
    return PlainSampler.choose(self, self.masses(), n)


class Pinning(PlainSampler):
    """Keeps pinned items correctly."""

    def __init__(self, scheme, capacity, seed):
        super().__init__(scheme, capacity, seed)
        self.pinned = np.zeros(capacity, bool)

    def add(self, tag, pinned=False):
        if self.pinned.all():
            raise ValueError("every item is pinned")
        super().add(tag)
        self.pinned[self.ids.argmax()] = pinned

    def pin(self, handles, pinned):
        self.pinned[handles[:, 0]] = pinned

    def victim(self):
        keys = self.priorities if self.scheme.evict == "lowest" else self.ids
        return np.where(self.pinned, np.inf, keys).argmin()


@specimen(pt.Proportional(beta=0, evict="lowest"), "pins")
class TheLowestGoesThoughPinned(Pinning):
    def victim(self):
        return self.priorities.argmin()


@specimen(BLIND, "pins")
class APinIsForEver(Pinning):
    def pin(self, handles, pinned):
        self.pinned[handles[:, 0]] |= pinned


@specimen(BLIND, "pins")
class AddIgnoresPinned(Pinning):
    def add(self, tag, pinned=False):
        super().add(tag)


@specimen(BLIND, "pins")
class PinnedItemsAreFavoured(Pinning):
    def masses(self):
        return super().masses() * (1 + self.pinned[: self.size])


@specimen(BLIND, "pins")
class AddsToAllPinnedAreDroppedInSilence(Pinning):
    def add(self, tag, pinned=False):
        if not self.pinned.all():
            super().add(tag, pinned)
