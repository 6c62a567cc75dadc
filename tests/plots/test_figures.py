from functools import partial

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats

import pertools as pt
from pertools import plots
from pertools.plots.page import Page
from pertools.plots.text import distinct
from pertools.study import statistics
from pertools.support.bootstrap import band

AWKWARD = r"_cost $\bad{$ <b>"
FIGURES = [
    ("histograms", plots.priority_histogram),
    ("histograms", plots.weight_histogram),
    ("histograms", plots.age_of_draws),
    ("histograms", plots.histogram_over_time),
    ("histograms", partial(plots.histogram_over_time, quantity="weight")),
    ("groups", plots.group_shares),
    ("distribution", plots.over_time),
    ("batches", plots.weights_over_time),
    ("items", plots.expected_vs_observed),
    ("items", plots.time_to_first_replay),
    ("items", plots.replays_by_eviction),
    ("lorenz", plots.lorenz_curve),
    ("staleness", plots.staleness),
    ("errors", plots.stored_vs_true),
    ("bias", plots.bias),
]


def drawn(plot, table, **options):
    figure = Figure(figsize=(7, 4), dpi=30, layout="constrained")
    ax = figure.add_subplot()
    assert plot(table, ax, **options) is ax
    FigureCanvasAgg(figure).draw()
    return ax


def texts(ax):
    legend = ax.get_legend().get_texts() if ax.get_legend() else []
    return [text.get_text() for text in [*ax.texts, *legend]]


def recorded(scheme, error_of):
    by = {"late": lambda data: data["x"] > 200}
    recorder = pt.Recorder(true_errors=lambda data: error_of(data["x"]), by=by)
    buffer = pt.ReplayBuffer(40, scheme, seed=0, recorder=recorder)
    for step in range(100):
        buffer.add({"x": step}, float(error_of(np.float64(step))))
        buffer.sample(8)
    return recorder.tables()


@pytest.fixture(scope="module")
def runs():
    return {
        "ordinary": recorded(pt.RankBased(), np.tan),
        "all zero": recorded(pt.Proportional(eps=0), lambda x: 0 * x),
        "extreme": recorded(pt.Proportional(eps=0), lambda x: (x % 7 > 0) * 10.0 ** (x % 25 - 12)),
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "plot"), FIGURES)
def test_recorder_figures_draw_any_run_in_the_schemes_colour(runs, name, plot):
    ax = drawn(plot, runs["ordinary"][name])
    colours = {line.get_color() for line in ax.lines}
    assert plots.scheme_color("RankBased") in colours or ax.collections[0].get_array().count()
    for case in ("all zero", "extreme"):
        ax = drawn(plot, runs[case][name])
        assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()
    assert texts(drawn(plot, runs["ordinary"][name].iloc[:0])) == ["No data"]
    with pytest.raises(ValueError, match="this figure takes"):
        plot(pd.DataFrame({"x": [1]}))


def test_histograms_show_shares_and_name_the_zeros(runs):
    ax = drawn(plots.priority_histogram, runs["extreme"]["histograms"])
    assert ax.get_xscale() == "log"
    assert ax.get_title("right") == "15% at 0"  # 63, 70, ..., 98 of the last 40
    assert ax.lines[0].get_ydata().sum() / 2 == pytest.approx(0.85)


def test_weights_that_are_scaled_by_their_largest_end_at_one(runs):
    x, y = drawn(plots.weight_histogram, runs["ordinary"]["histograms"]).lines[0].get_data()
    assert x.max() == 1 and y.sum() / 2 == pytest.approx(1, rel=0.2)


def test_neither_a_spike_nor_rounding_noise_flattens_the_rows():
    bins = pd.DataFrame(
        [("a", 1e-30, 2e-30, 10), ("a", 1, 2, 80), ("a", 2, 4, 10), ("b", 2, 4, 7)],
        columns=["arm", "low", "high", "count"],
    ).assign(step=1, quantity="priority", share=np.nan)
    ax = drawn(plots.priority_histogram, bins)
    assert texts(ax)[-3:] == ["≈ 0", "10%", "0%"] and ax.get_xlim()[0] > 0.1
    triangle, outline = ax.lines[:2]
    assert triangle.get_xdata() == pytest.approx([2**0.5])
    assert outline.get_ydata()[3] > 1.5


def test_twenty_arms_get_a_row_each_with_their_median_and_effective_sample_size():
    rng, parts, expected = np.random.default_rng(0), {"histograms": [], "distribution": []}, []
    for arm in range(20):
        errors = rng.lognormal(arm / 4, 0.3 + arm / 20, 2000)
        buffer = pt.ReplayBuffer(2000, pt.Proportional(eps=0), seed=0, recorder=pt.Recorder())
        buffer.extend({"x": errors}, errors)
        weights = buffer.sample(2000).weights.astype(float)
        for name, tables in parts.items():
            tables.append(getattr(buffer.recorder, name)().assign(arm=f"{AWKWARD * 3} {arm}"))
        ess = [x.mean() ** 2 / (x**2).mean() for x in (errors, errors**0.6, weights)]
        expected.append([np.median(errors), np.median(weights), *ess])
    bins, looks = map(pd.concat, parts.values())
    for plot, columns in [
        (plots.priority_histogram, [0, 2]),
        (partial(plots.priority_histogram, distribution=looks), [0, 3]),
        (plots.weight_histogram, [1, 4]),
    ]:
        ax = plot(bins, Figure(figsize=(7, 8.5), layout="constrained").add_subplot())
        shown = np.array(texts(ax)).reshape(2, 21)[:, 1:].astype(float).T
        assert shown == pytest.approx(np.array(expected)[:, columns], rel=0.12)  # half a bin
        FigureCanvasAgg(ax.figure).draw()
        boxes = [text.get_window_extent() for text in [*ax.get_yticklabels(), *ax.texts]]
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * 62


def test_a_groups_lines_are_its_shares_and_zero_where_it_is_absent():
    table = pd.DataFrame(
        [(1, 0, 1.0, 8, 1.0), (2, 0, 0.5, 6, 0.75), (2, 3, 0.5, 2, 0.25)],
        columns=["step", "group", "stored", "draws", "drawn"],
    ).assign(by="task")
    ax = drawn(plots.group_shares, table, group=3)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0, 0.5], [0, 0.25]]
    assert texts(drawn(plots.group_shares, table)) == ["drawn", "stored", "task = 0", "task = 3"]
    arms = pd.concat([table.assign(arm="a"), table.assign(arm="b")]).astype({"group": str})
    assert texts(drawn(plots.group_shares, arms, group=3))[2:] == ["a", "b"]
    with pytest.raises(ValueError, match="group cannot be '7'"):
        plots.group_shares(table, group=7)


@pytest.mark.parametrize(("initial", "crowded"), [(1.0, False), (1e9, True)])
def test_a_report_warns_when_new_items_crowd_the_batches(initial, crowded, tmp_path, monkeypatch):
    monkeypatch.setattr(Page, "figure", lambda *arguments, **options: None)
    buffer = pt.ReplayBuffer(50, pt.Proportional(initial=initial), seed=0, recorder=pt.Recorder())
    for step in range(150):
        buffer.add({"x": step})
        buffer.update(buffer.sample(16).ids, np.ones(16))
    page = buffer.recorder.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("far more concentrated" in page) == crowded


def test_waiting_items_do_not_count_as_never_replayed():
    items = pd.DataFrame(
        {
            "first_replay": [0, 4, np.nan, np.nan],
            "lifetime": [9, 9, 1, 2],
            "stored": [True, True, True, False],
        }
    )
    x, y = drawn(plots.time_to_first_replay, items).lines[0].get_data()
    assert (x.tolist(), y.tolist()) == ([0, 0, 4, 9], [0, 0.25, 0.625, 0.625])


def test_a_band_is_the_bootstrap_interval_of_the_iqm():
    values = np.random.default_rng(0).normal(size=(3, 21))
    values[2, 1:] = np.nan
    middle, low, high = band(values)
    statistic = partial(stats.trim_mean, proportiontocut=0.25)
    oracle = stats.bootstrap(
        (values[:2],), statistic, axis=1, method="percentile", random_state=0
    ).confidence_interval
    assert middle == pytest.approx([*statistic(values[:2], axis=1), values[2, 0]])
    assert low == pytest.approx([*oracle.low, np.nan], abs=0.08, nan_ok=True)
    assert high == pytest.approx([*oracle.high, np.nan], abs=0.08, nan_ok=True)


def test_curves_hold_their_last_value_and_arms_differ_by_line():
    curves = pd.DataFrame(
        [
            (AWKWARD, 0, 0, 4),
            (AWKWARD, 0, 1, 2),
            (AWKWARD, 1, 0, 6),
            (AWKWARD, 1, 2, 0),
            ("b", 0, 1, 1),
        ],
        columns=["arm", "seed", "step", "value"],
    ).assign(scheme="LAP")
    ax = drawn(plots.learning_curves, curves, label=AWKWARD)
    assert ax.lines[0].get_ydata().tolist() == [5, 2.5, 1]
    assert {line.get_color() for line in ax.lines} == {plots.scheme_color("LAP")}
    assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()
    assert texts(ax) == [AWKWARD.replace("$", r"\$"), "b"]


def test_one_endless_run_does_not_decide_a_figure():
    curves = pd.DataFrame(
        (seed, step, 1.0) for seed in range(10) for step in (0, 100 + seed if seed else 10**5)
    ).set_axis(["seed", "step", "value"], axis=1)
    assert drawn(plots.learning_curves, curves).lines[0].get_xdata().max() == 109
    ages = pd.DataFrame(
        (seed, 1, quantity, age, age + 1, count * (1 if seed else 1000), np.nan)
        for seed in range(4)
        for quantity, counts in (("age", (50, 50) if seed else (90, 10)), ("age_uniform", (50, 50)))
        for age, count in enumerate(counts)
    ).set_axis(["seed", "step", "quantity", "low", "high", "count", "share"], axis=1)
    assert drawn(plots.age_of_draws, ages).lines[0].get_ydata() == pytest.approx([1.2, 0.8])


def test_runs_that_have_only_their_last_look_give_a_point():
    looks = pd.DataFrame({"seed": [0, 1, 2], "step": [10, 30, 20], "gini": [0.1, 0.2, 0.6]})
    (point,) = drawn(plots.over_time, looks, column="gini").lines[0].get_xydata()
    assert point == pytest.approx([20, 0.3])


def test_long_labels_keep_their_values_and_stay_distinct():
    name = "a scheme whose name goes on and on and on"
    grid = [f"{name} lr={lr} a_rather_long_setting_name=first" for lr in (0.1, 0.2)]
    assert [label.split()[-1] for label in distinct(grid, 36, 2)] == ["lr=0.1", "lr=0.2"]
    grid = [label.replace("first", word) for label, word in zip(grid, "ab", strict=True)]
    assert [label.split()[-2] for label in distinct(grid, 36, 2)] == ["lr=0.1", "lr=0.2"]
    assert len(set(distinct([f"{name}{k}{name}" for k in "ab"], 20, 1))) == 2


def test_built_in_schemes_have_colours_of_their_own():
    names = [name for name in dir(pt.schemes) if isinstance(getattr(pt.schemes, name), type)]
    schemes = [name for name in names if issubclass(getattr(pt.schemes, name), pt.Scheme)]
    assert len({plots.scheme_color(name) for name in schemes}) == len(schemes) > 10


@pytest.fixture(scope="module")
def grid():
    runs = pd.DataFrame(
        {"alpha": alpha, "beta": beta, "seed": seed, "score": 1 + 10 * alpha + beta + seed}
        for alpha in (1.0, 0.0)
        for beta in (0.0, 0.5, 1.0)
        for seed in range(3)
    ).assign(name="per", scheme="Proportional", status="ok", ess_fraction=0.5)
    runs["arm"] = AWKWARD * 9 + runs.alpha.astype(str) + runs.beta.astype(str)
    runs.loc[:2, "status"] = "failed"
    return runs


@pytest.mark.filterwarnings("error")
def test_study_figures_show_the_tables_values(grid):
    summary = statistics.summary(grid)
    ax = drawn(plots.comparison, summary, log_scale=True)
    assert texts(ax)[:2] == ["–  (3 failed)", "12.5"]
    assert len({label.get_text() for label in ax.get_yticklabels()}) == 6
    assert ax.get_title("right") == "too few seeds to conclude"
    cells = drawn(plots.heat_map, summary).collections[0].get_array().filled(-1)
    assert cells.tolist() == [[2, -1], [2.5, 12.5], [3, 13]]
    line = drawn(plots.score_by, summary[summary.alpha == 0], x="beta").lines[0]
    assert line.get_xydata().tolist() == [[0, 2], [0.5, 2.5], [1, 3]]
    assert drawn(plots.score_vs_ess, summary).lines[0].get_xydata().tolist() == [[0.5, 12.5]]
    better = statistics.improvement(grid, grid.arm.iloc[-1])
    assert texts(drawn(plots.improvement, better))[:2] == ["0", "1"]
    effects = statistics.factor_effects(grid, "alpha")
    assert texts(drawn(plots.factor_effects, effects)) == ["-5.12", "5.12"]
    for plot, table in [
        (plots.comparison, summary), (plots.heat_map, summary), (plots.score_vs_ess, summary),
        (plots.improvement, better), (plots.factor_effects, effects),
    ]:  # fmt: skip
        assert texts(drawn(plot, table.iloc[:0])) == ["No data"]
    with pytest.raises(ValueError, match="pool them"):
        plots.heat_map(summary, x="alpha", y="name")


def test_without_axes_a_figure_is_made_with_pyplot(runs):
    from matplotlib import pyplot

    ax = plots.lorenz_curve(runs["ordinary"]["lorenz"])
    assert pyplot.gcf() is ax.figure
    pyplot.close(ax.figure)


def test_a_run_report_is_one_page_and_leaves_matplotlib_alone(runs, tmp_path, monkeypatch):
    from matplotlib import pyplot

    monkeypatch.setattr("pertools.plots.page.DPI", 30)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        settings, figures = dict.copy(matplotlib.rcParams), pyplot.get_fignums()
        page = plots.run_report(runs["ordinary"], tmp_path / "new" / "run.html", title=AWKWARD)
        assert (dict.copy(matplotlib.rcParams), pyplot.get_fignums()) == (settings, figures)
    html = page.read_text(encoding="utf-8")
    assert (
        html.count("<img") == html.count('src="data:image/png') == html.count("<figcaption") == 11
    )
    assert "<b>" not in html
    assert "&lt;b&gt;" in html


def test_a_recorder_reports_before_the_first_batch(tmp_path):
    assert "No batch has been drawn" in pt.Recorder().report(tmp_path / "r.html").read_text()
