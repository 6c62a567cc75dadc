from xml.etree import ElementTree

import numpy as np

import pertools as pt


def cells(thing):
    root = ElementTree.fromstring(thing._repr_html_())
    rows = [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]
    return {row[0]: row[1:] for row in rows}


def test_a_buffer_and_its_recorder_show_their_state_and_text_stays_text():
    buffer, twin = (pt.ReplayBuffer(9000, seed=0, recorder=pt.Recorder()) for _ in range(2))
    assert "priorities" not in cells(buffer)
    assert cells(pt.Recorder()) == {}
    for one in (buffer, twin):
        one.extend({"<i>&$x$": np.zeros((9000, 3), np.float32)}, np.full(9000, 2.0))
        one.sample(4)
    assert cells(buffer)["field <i>&$x$"] == ["float32 (3,)"]
    assert cells(buffer)["priorities"] == ["2 to 2, median 2 (of a sample of 4,096)"]
    assert cells(buffer.recorder)["effective sample size / N"] == ["1"]
    assert cells(buffer.recorder)["items"] == ["9,000"]
    assert buffer.sample(50).ids.tolist() == twin.sample(50).ids.tolist()


def test_results_show_a_row_an_arm_and_give_figures(tmp_path):
    study = pt.study.Study(pt.study.Cliffwalk(states=2), arms=["Uniform", "Proportional"], seeds=1)
    results = pt.study.run(study, tmp_path, jobs=1, report=False)
    runs = results.table("runs")
    shown = cells(results)
    assert [float(shown[arm][0].replace(",", "")) for arm in runs.arm] == runs.score.tolist()
    ax = pt.plots.priority_histogram(results)
    assert [label.get_text() for label in ax.get_yticklabels()] == runs.arm.tolist()
