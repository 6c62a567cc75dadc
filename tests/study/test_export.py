import numpy as np
import pandas as pd

from pertools.study.export import to_csv, to_latex


def test_csv_keeps_every_digit_and_disarms_formulas(tmp_path):
    arms = ["=SUM(A1)", "@x", "-2+3", "-0.5", 'α, "β"\nγ']
    table = pd.DataFrame({"arm": pd.Categorical(arms), "=iqm": [-1 / 3, 1e-300, np.nan, 2, 3]})
    read = pd.read_csv(to_csv(table, tmp_path / "t.csv"))
    assert read["arm"].tolist() == ["'=SUM(A1)", "'@x", "'-2+3", "-0.5", arms[4]]
    np.testing.assert_allclose(read["'=iqm"], table["=iqm"], rtol=1e-15)
    assert table["arm"].tolist() == arms


def test_latex_is_rounded_and_text_stays_text(tmp_path):
    table = pd.DataFrame(
        {
            "arm_name": [r"[a] 5% & \input{x}", "α=$1 <2"],
            "IQM": [27018.4, -0.12345],
            "n": [np.nan, 3],
        }
    )
    assert to_latex(table, tmp_path / "t.tex").read_text().splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"arm\_name & IQM & n \\",
        r"\midrule",
        r"{[}a] 5\% \& \textbackslash{}input\{x\} & 27,018 & -- \\",
        r"$\alpha$=\$1 $<$2 & $-$0.123 & 3 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_row_labels_are_written_and_row_numbers_are_not(tmp_path):
    runs = pd.DataFrame({"arm": ["=a", "b"], "n": [1, 2], "env": "x", "score": [0.5, 2.0]})
    pivot = runs.pivot_table(["score"], ["arm", "n"], "env")
    lines = to_latex(pivot, tmp_path / "t.tex").read_text().splitlines()
    assert lines[2:5:2] == [r"arm & n & score x \\", r"=a & 1 & 0.5 \\"]

    def written(table):
        return to_csv(table, tmp_path / "t.csv").read_text().splitlines()

    assert written(pivot) == ["arm,n,score x", "'=a,1,0.5", "b,2,2.0"]
    assert written(runs[["score"]].agg(["max"])) == [",score", "max,2.0"]
    assert written(runs.iloc[1:]) == ["arm,n,env,score", "b,2,x,2.0"]
    assert written(runs.set_index("arm", drop=False))[0] == "arm,n,env,score"
