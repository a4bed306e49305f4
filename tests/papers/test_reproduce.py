import csv
import json
import re

import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.studies import Claim, Verdict, reproduce

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        (Claim.near("", "", -2, -2.19, share=0.1), Verdict.MATCHES),
        (Claim.near("", "", -2, -2.21, share=0.1), Verdict.DIFFERS),
        (Claim.near("", "", 0, 0.01, margin=0.02), Verdict.MATCHES),
        (Claim.near("", "", 1, np.nan, share=10), Verdict.DIFFERS),
        (Claim.inside("", "", (0, 1), (0.1, 1)), Verdict.MATCHES),
        (Claim.inside("", "", (0, 1), (-0.1, 0.5)), Verdict.DIFFERS),
        (Claim.inside("", "", (0, 1), np.nan), Verdict.DIFFERS),
    ],
)
def test_the_verdict_follows_from_the_criterion(claim, verdict):
    assert claim.verdict == verdict


def test_the_ball_and_beam_report_and_its_files(tmp_path):
    calls = []
    (claims,) = reproduce("ball-beam", out=tmp_path, progress=lambda *c: calls.append(c)).values()
    assert calls == [(0, 1), (1, 1)]
    assert claims[0].computed == pytest.approx(0.50007663, abs=1e-6)
    assert [claim.source for claim in claims if claim.verdict == Verdict.DIFFERS] == ["Figure 4d"]

    report = json.loads((tmp_path / "report.json").read_text())["ball-beam"]
    assert [Claim(**claim) for claim in report["claims"]] == claims
    text = (tmp_path / "report.md").read_text()
    assert re.findall(r"\]\((.*)\)", text) == report["figures"]
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in report["figures"])
    rows = list(csv.DictReader((tmp_path / report["tables"][0]).read_text().splitlines()))
    assert [row["Ball"] for row in rows] == ["stays on", "stays on", "falls off at 2.5 s"]

    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(ac.InputError, match="exists"):
        reproduce("ball-beam", out=tmp_path)
    assert (tmp_path / "report.md").read_text() == "mine"
    reproduce("ball-beam", out=tmp_path, overwrite=True)
    assert (tmp_path / "report.md").read_text() == text


def test_the_single_neuron_report(tmp_path):
    claims = reproduce("single-neuron", out=tmp_path)["single-neuron"]
    assert [c.verdict for c in claims if c.source == "Table 5"] == [Verdict.MATCHES] * 4
    differing = [claim.quantity for claim in claims if claim.verdict == Verdict.DIFFERS]
    assert len(differing) == 7
    assert "Least overshoot of the input, as its peak" in differing
    assert "Fifth order: the start and the region of eq. 27" in differing
    folder = tmp_path / "single-neuron"
    ranges = [path.stem.split("-")[1:] for path in sorted(folder.glob("figures-*.png"))]
    assert [n for low, high in ranges for n in range(int(low), int(high) + 1)] == [*range(1, 20)]
    assert len(list(folder.glob("table-*.csv"))) == 6


def test_the_robots_verdicts(tmp_path):
    """Its transient does not reproduce, and nor does its tracking under noise as printed."""
    claims = reproduce("omni-robot", out=tmp_path)["omni-robot"]
    differing = [claim.source for claim in claims if claim.verdict == Verdict.DIFFERS]
    assert differing == ["Figure 5"] * 5 + ["Figure 9", "Figure 10"]
    assert [claim.verdict for claim in claims].count(Verdict.MATCHES) == 9


def test_the_aircrafts_verdicts(tmp_path):
    """The paper's ranking does not reproduce, and it gives too little to compare two laws."""
    claims = reproduce("morphing-aircraft", out=tmp_path)["morphing-aircraft"]
    sources = {verdict: [c.source for c in claims if c.verdict == verdict] for verdict in Verdict}
    assert sources[Verdict.DIFFERS] == ["Figures 7 and 8"] * 2 + ["Section 4", "Remark 7"]
    assert sources[Verdict.CANNOT_BE_COMPARED] == ["Table 2"] * 4
    assert len(sources[Verdict.MATCHES]) == 4


def test_an_unknown_paper_writes_nothing(tmp_path):
    with pytest.raises(ac.InputError, match="Did you mean 'ball-beam'"):
        reproduce("ballbeam", out=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_papers_in_several_processes_are_reported_in_order(tmp_path, monkeypatch):
    names, calls = ("ball-beam", "single-neuron"), []
    monkeypatch.setattr("adaptivectl.papers._reproduce.PAPERS", names)
    found = reproduce(out=tmp_path, processes=2, progress=lambda *call: calls.append(call))
    assert (tuple(found), calls) == (names, [(0, 2), (1, 2), (2, 2)])
    assert found["ball-beam"] == reproduce("ball-beam", out=tmp_path / "alone")["ball-beam"]
    for paper in json.loads((tmp_path / "report.json").read_text()).values():
        assert all((tmp_path / figure).is_file() for figure in paper["figures"])
