import copy

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import pertools as pt
from pertools import plots
from pertools.cli import main
from pertools.plots import sources
from pertools.plots.page import Page

ERRORS = np.array([1.5, 1.5, 1.5, 30.0, 700.0])


def drawn(plot, source, **options):
    return plot(source, Figure().add_subplot(), **options)


def bars(ax):
    x, y = ax.lines[0].get_data()
    return x[::2], y[1:-1:2]


def filled(recorder=None, **keywords):
    buffer = pt.ReplayBuffer(5, pt.Proportional(eps=0, **keywords), seed=0, recorder=recorder)
    buffer.extend({"x": ERRORS}, ERRORS)
    return buffer


def test_every_source_gives_the_same_priorities(tmp_path):
    buffer = filled(pt.Recorder(folder=tmp_path), alpha=0.5)
    buffer.sample(4)
    recorder = buffer.recorder
    ess = np.sqrt(ERRORS).sum() ** 2 / ERRORS.sum() / 5
    knowing = [buffer, buffer.sampler, recorder, recorder.tables(), tmp_path, str(tmp_path)]
    usual = bars(drawn(plots.priority_histogram, recorder.histograms()))
    for source in [*knowing, ERRORS, list(ERRORS), pd.Series(ERRORS), {"mine": recorder}]:
        ax = drawn(plots.priority_histogram, source, bins=[1, 10, 100, 1000])
        assert bars(ax)[1] == pytest.approx([0.6, 0.2, 0.2])
        for found, expected in zip(
            bars(drawn(plots.priority_histogram, source)), usual, strict=True
        ):
            assert found == pytest.approx(expected)
    for source in knowing:
        title = drawn(plots.priority_histogram, source).get_title("left")
        assert title == f"median 1.5, ESS / N: {ess:.2g}"


def test_recorded_weights_and_an_array_of_them_share_their_bins():
    buffer = filled(pt.Recorder())
    weights = buffer.sample(64).weights
    recorded, given = (bars(drawn(plots.weight_histogram, s)) for s in (buffer, weights))
    assert np.concatenate(recorded) == pytest.approx(np.concatenate(given))


def test_a_buffer_without_a_recorder_shows_its_next_weights_and_draws_as_before():
    buffer, twin = (filled(alpha=1, beta=1, normalize="none") for _ in range(2))
    ax = drawn(plots.weight_histogram, buffer, bins=[0.1, 1, 10, 100])
    drawn(plots.priority_histogram, buffer)
    assert bars(ax)[1] == pytest.approx(np.array([700, 30, 4.5]) / ERRORS.sum(), abs=0.005)
    assert buffer.steps == 0
    assert buffer.sample(500).ids.tolist() == twin.sample(500).ids.tolist()


@pytest.mark.parametrize(
    "keywords",
    [
        *({"normalize": how} for how in ("batch", "buffer", "none", "mean")),
        *({"draw": how} for how in ("iid", "without_replacement", "reweighted")),
        {"max_replays": 2},
        {"revisit": 0.9, "normalize": "none"},
        {"revisit": 0.9, "draw": "reweighted"},
    ],
    ids=str,
)
def test_a_live_buffer_shows_the_weights_of_its_next_batch(keywords, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_PREVIEW_BATCHES", 200)
    buffer = filled(alpha=0.3, beta=0.7, **keywords)
    buffer.sample(1)
    tries = []
    for seed in range(1000, 1200):
        twin = copy.deepcopy(buffer)
        twin.reseed(seed)
        tries += [*twin.sample(3).weights]
    twin = copy.deepcopy(buffer)
    edges = np.geomspace(1e-3, 1e3, 200)
    shown = bars(drawn(plots.weight_histogram, buffer, bins=edges, batch_size=3))[1]
    assert shown.cumsum() == pytest.approx(np.histogram(tries, edges)[0].cumsum() / 600, abs=0.12)
    assert buffer.sample(3).ids.tolist() == twin.sample(3).ids.tolist()


@pytest.mark.parametrize("recorded", [False, True])
def test_weights_just_above_one_are_not_shown_as_one(recorded):
    scheme = pt.Proportional(alpha=1, beta=1, eps=0, normalize="none")
    buffer = pt.ReplayBuffer(2, scheme, seed=0, recorder=pt.Recorder() if recorded else None)
    buffer.extend({"x": [0, 1]}, [9, 11])
    buffer.sample(1000)
    ax = drawn(plots.weight_histogram, buffer, bins=[0.5, 1, 2])
    assert bars(ax)[1] == pytest.approx([0.55, 0.45], abs=0.01)
    assert bars(drawn(plots.weight_histogram, buffer))[0][-1] == 1.25


def test_recorded_weights_of_exactly_one_stay_in_one_bin():
    buffer = pt.ReplayBuffer(2, pt.Uniform(), recorder=pt.Recorder())
    buffer.extend({"x": [0, 1]})
    buffer.sample(8)
    ax = drawn(plots.weight_histogram, buffer, log=False)
    assert bars(ax)[1].tolist() == [0] * 39 + [1]
    assert ax.get_title("left") == "median 1, ESS / n: 1"


def test_a_mix_shows_its_parts_and_only_weights_that_it_gave():
    mix = pt.Mix({name: filled() for name in "ab"})
    ax = drawn(plots.priority_histogram, mix)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]
    with pytest.raises(ValueError, match="each part a recorder"):
        drawn(plots.weight_histogram, {"mine": mix})
    mix = pt.Mix({name: filled(pt.Recorder()) for name in "ab"})
    batch = mix.sample(64)
    ax = drawn(plots.over_time, mix, column="weight_mean")
    means = [batch.weights[mix.parts(batch.ids) == name].mean() for name in "ab"]
    assert [line.get_ydata()[0] for line in ax.lines] == pytest.approx(means)
    assert len(drawn(plots.weight_histogram, mix).get_yticklabels()) == 2


def test_a_client_and_laber_say_what_to_pass():
    buffer = pt.ReplayBuffer(4, pt.Uniform())
    with pytest.raises(TypeError, match=r"batch\.weights"):
        drawn(plots.weight_histogram, pt.LaBER(buffer, len))
    with pt.serve(buffer) as server, pytest.raises(TypeError, match="the served buffer"):
        drawn(plots.priority_histogram, server.client())


def test_a_folder_whose_tables_end_at_different_steps_is_drawn(tmp_path):
    buffer = filled(pt.Recorder(folder=tmp_path))
    buffer.sample(4)
    buffer.sample(4)
    buffer.recorder.flush()
    (tmp_path / "distribution" / "tail.parquet").unlink()
    assert "at α = 1" in drawn(plots.priority_histogram, tmp_path).get_title("left")


def test_options():
    ax = drawn(plots.priority_histogram, [0, 1, 3, 4], bins=2, log=False, colors="red")
    assert np.concatenate(bars(ax)).tolist() == [0, 2, 4, 0.5, 0.5]
    assert (ax.get_xscale(), ax.lines[0].get_color()) == ("linear", "#ff0000")
    ax = drawn(plots.priority_histogram, ERRORS, bins=[1, 100], annotate=False)
    assert (ax.get_title("left"), ax.get_title("right")) == ("", "20% outside the bins")
    both = {"$a$": ERRORS, "b": filled()}
    ax = drawn(plots.priority_histogram, both, bins=4, colors={"b": "red"})
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$a\$", "b"]
    assert "#ff0000" in [line.get_color() for line in ax.lines]


def test_a_short_log_axis_has_plain_labels_between_its_decades():
    ax = drawn(plots.weight_histogram, [0.15, 0.9])
    labels = [label.get_text() for label in ax.get_xticklabels(minor=True)]
    assert {"0.2", "0.5"} <= set(labels)
    assert {label.strip("0.") for label in labels} == {"", "2", "5"}


def test_other_figures_take_sources():
    buffers = {name: filled(pt.Recorder()) for name in "ab"}
    weights = [buffer.sample(8).weights.mean() for buffer in buffers.values()]
    ax = drawn(plots.over_time, buffers, column="weight_mean")
    assert [line.get_ydata()[0] for line in ax.lines] == pytest.approx(weights)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]


@pytest.mark.parametrize(
    ("plot", "source", "options", "message"),
    [
        (plots.lorenz_curve, filled, {}, r"recorder=pt.Recorder\(\)"),
        (plots.staleness, lambda: filled(pt.Recorder()), {}, "true_errors"),
        (plots.learning_curves, pt.Recorder, {}, "Results"),
        (plots.priority_histogram, object, {}, "a buffer or sampler"),
        (plots.priority_histogram, lambda: "nowhere", {}, "not a recording"),
        (plots.priority_histogram, lambda: [1, np.nan], {}, "finite"),
        (plots.priority_histogram, lambda: {"a": [1], "b": []}, {}, "'b' has no priority"),
        (plots.priority_histogram, filled, {"bins": [0, 1]}, "log=False"),
        (plots.priority_histogram, lambda: {"a": [1]}, {"colors": {"b": "red"}}, "colors"),
    ],
)
def test_a_refusal_says_what_would_do(plot, source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drawn(plot, source(), **options)


def test_the_command_reports_a_recording_that_is_still_open(tmp_path, monkeypatch):
    monkeypatch.setattr(Page, "figure", lambda page, name, *_, **__: page.text(name))
    buffer = filled(pt.Recorder(folder=tmp_path))
    buffer.sample(4)
    assert main(["report", str(tmp_path)]) == 0
    assert "<p>histograms</p>" in (tmp_path / "report.html").read_text(encoding="utf-8")
