import csv
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from models import Cubic, Lag

import adaptivectl as ac

DATA = Path(__file__).parents[1] / "data" / "format-1"  # written by the first release


@pytest.fixture(scope="module")
def swept():
    """x' = -pole x, which diverges at a pole of -1. Its ISE is x0^2 / (2 pole)."""
    metrics = {"=ise": ac.metrics.ise("x"), "end": ac.metrics.final("state")}
    over = {"plant.pole": [-1, 1, 2]}
    return ac.sweep(ac.ClosedLoop(Lag()), [1, 2, 3], t1=30, over=over, metrics=metrics)


def test_a_result_survives_save_and_load(swept, tmp_path):
    path = ac.save(swept, tmp_path / "new" / "sweep.nc")
    xr.testing.assert_identical(ac.load(path), swept)
    xr.testing.assert_identical(ac.load(ac.save(ac.load(path), path, overwrite=True)), swept)


def test_nothing_is_overwritten_unasked_or_by_half(swept, tmp_path, monkeypatch):
    path = tmp_path / "kept.nc"
    path.write_text("earlier")
    with pytest.raises(ac.InputError, match="exists"):
        ac.save(swept, path)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ac.save(swept, path, overwrite=True)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("kept.nc", "earlier")]


def test_files_that_are_not_results_are_refused(swept, tmp_path):
    whole = ac.save(swept, tmp_path / "whole.nc").read_bytes()
    newer = swept.assign_attrs(adaptivectl_format=3)
    for content, message in (
        (b"", "not a result"),
        (pickle.dumps(swept), "not a result"),
        (whole[: len(whole) // 2], "damaged"),
        (swept.to_netcdf(engine="h5netcdf"), "not a result"),
        (newer.to_netcdf(engine="h5netcdf"), "format version 3.*Upgrade"),
    ):
        (tmp_path / "other.nc").write_bytes(content)
        with pytest.raises(ac.InputError, match=message):
            ac.load(tmp_path / "other.nc")
    with pytest.raises(ac.InputError, match="no file"):
        ac.load(tmp_path / "absent.nc")


def test_files_of_format_1_still_open_and_mean_the_same():
    old = ac.load(DATA / "sweep.nc")
    again = ac.load_study(DATA / "study.toml").run("sweep")
    assert old.attrs["study"] == again.attrs["study"]
    xr.testing.assert_equal(old["outcome"], again["outcome"])
    xr.testing.assert_allclose(old["effort"], again["effort"], rtol=1e-3)
    assert ac.summary(old)["converged"].tolist() == ac.summary(again)["converged"].tolist()


@pytest.mark.parametrize("path", sorted(DATA.glob("*.nc")), ids=lambda path: path.stem)
def test_each_kind_in_format_1_opens_whole_and_says_what_it_is(path, tmp_path):
    old, raw = ac.load(path), xr.load_dataset(path, engine="h5netcdf", decode_timedelta=False)
    del raw.attrs["adaptivectl_format"]
    xr.testing.assert_identical(old, raw.assign_attrs(kind=path.stem))
    xr.testing.assert_identical(ac.load(ac.save(old, tmp_path / "again.nc")), old)
    assert len(ac.summary(old))
    assert ac.save_csv(old, tmp_path / "table.csv").read_text().count("\n") > 1
    if path.stem in ("nearest_failure", "estimate_check"):
        with pytest.raises(ac.InputError, match="nothing to draw"):
            ac.plots.plot(old)
    else:
        assert ac.plots.plot(old).axes[0].has_data()


def test_a_stream_in_format_1_opens():
    old = ac.open_stream(DATA / "stream")
    np.testing.assert_array_equal(old["outcome"] == ac.Outcome.CONVERGED, abs(old["x"]) < 1)
    assert ac.summary(old)["converged"].item() == (abs(old["x"]) < 1).sum()


def test_a_map_takes_the_colours_of_any_metric(swept):
    figure = ac.plots.region_map(swept, colour="=ise")
    assert figure.axes[-1].get_ylabel() == "=ise"
    assert figure.axes[-1].get_ylim() == pytest.approx((0.25, 4.5), rel=0.03)
    assert ac.plots.region_map(swept, colour="end[0]").axes[-1].get_ylabel() == "end[0]"
    with pytest.raises(ac.InputError, match="colour 'ise'"):
        ac.plots.region_map(swept, colour="ise")


def test_the_summary_says_how_many_runs_are_undecided_and_why():
    table = ac.summary(ac.sweep(ac.ClosedLoop(Lag()), [1, 2], t1=2))
    assert table["undecided and falling"].item() == 2


def test_the_summary_counts_outcomes_and_takes_medians(swept):
    table = ac.summary(swept)
    assert table.index.tolist() == [-1, 1, 2]
    assert table["converged share"].tolist() == [0, 1, 1]
    assert table["diverged"].tolist() == [3, 0, 0]
    np.testing.assert_allclose(table["median =ise"], [np.nan, 2, 1], rtol=1e-5)


def test_the_summary_ranks_runs_with_no_value_last_and_counts_them():
    starts = ac.Points({"plant.pole": [1, 2, 4, 0, -1]}, x=1)
    metrics = {"settle": ac.metrics.settling_time("x", final=0, band=np.exp(-4))}
    result = ac.sweep(ac.ClosedLoop(Lag()), starts, t1=30, metrics=metrics)
    most, few = (ac.summary(result.isel(start=slice(k, None))).iloc[0] for k in (0, 2))
    assert (most["median settle"], most["without settle"]) == (pytest.approx(4, rel=1e-3), 2)
    assert few[["median settle", "median settling_time"]].isna().all()
    assert few["without settle"] == 2


def test_a_swept_result_records_the_loops_own_values():
    over = {"plant.pole": [0.5, 2], "hardware.saturation": [1, 2]}
    recorded = json.loads(ac.sweep(ac.ClosedLoop(Lag(7)), [1], t1=1, over=over).attrs["loop"])
    assert recorded["plant"]["pole"] == 7
    assert "saturation" not in recorded["hardware"]


def test_the_summary_of_a_map_with_nothing_swept_is_one_row():
    result = ac.region_of_attraction(ac.ClosedLoop(Cubic()), ac.Grid(x=[0.2, 0.9, 1.1, 2]), t1=30)
    assert ac.summary(result)[["converged", "diverged"]].to_numpy().tolist() == [[2, 2]]


def test_csv_has_a_row_for_each_run_and_no_formula(swept, tmp_path):
    with ac.save_csv(swept, tmp_path / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 9
    assert (rows[0]["plant.pole"], rows[0]["outcome"]) == ("-1.0", "DIVERGED")
    assert float(rows[-1]["'=ise"]) == swept["=ise"][-1, -1]
    assert float(rows[-1]["end[0]"]) == swept["end"][-1, -1, 0]
    back = ac.load_starts(tmp_path / "sweep.csv", ac.ClosedLoop(Lag()), columns=["x"])
    assert back.columns["x"].tolist() == [1, 2, 3] * 3


@pytest.mark.thorough
def test_compare_runs_each_controller_on_the_same_plant(tmp_path):
    laws = {f"={gain}": ac.controllers.StateFeedback([[gain]]) for gain in (1.0, 3.0)}
    metrics = {"error": ac.metrics.ise("error")}
    found = ac.compare(ac.ClosedLoop(Lag()), [2], controllers=laws, t1=10, metrics=metrics)
    poles = np.array([[2], [4]])
    np.testing.assert_allclose(found["x"], 2 * np.exp(-poles * found.t.data), atol=1e-5)
    np.testing.assert_allclose(ac.summary(found)["metric.error"], [1, 0.5], rtol=1e-5)
    xr.testing.assert_identical(ac.load(ac.save(found, tmp_path / "found.nc")), found)
    assert "\n'=1.0,CONVERGED" in ac.save_csv(ac.summary(found), tmp_path / "t.csv").read_text()
    with pytest.raises(ac.InputError, match="Controller 'wide'"):
        wide = {"wide": ac.controllers.StateFeedback([[1, 2]])}
        ac.compare(ac.ClosedLoop(Lag()), controllers=wide, t1=1)
