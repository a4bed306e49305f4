import tracemalloc

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import adaptivectl as ac

T, U, Y = [0, 0.5, 1, 1.5], [0, 2, 2, 1], [0.25, 0.5, 1.5, 1.25]
PLAIN = "0,0,0.25\n0.5,2,0.5\n1,2,1.5\n1.5,1,1.25\n"


def with_times(*times, heading="time,u,y", mark=","):
    rows = (mark.join(map(str, row)) for row in zip(times, U, Y, strict=True))
    return "\n".join([heading, *rows, ""])


@pytest.fixture
def load(tmp_path):
    def load(text, function=ac.load_log, **arguments):
        (tmp_path / "log.txt").write_bytes(text.encode())
        named = {"inputs": ["u"], "outputs": ["y"]} if function is ac.load_log else {}
        return function(tmp_path / "log.txt", **named | arguments)

    return load


LAYOUTS = {
    "row of units": ("Time,u,y\ns,V,V\n" + PLAIN, {}),
    "units with blanks": ("Time,u,y\n-,-,V\n" + PLAIN, {}),
    "units under unknown names": (
        "Zeit,A,B\ns,V,V\n" + PLAIN,
        {"inputs": {"u": 1}, "outputs": {"y": 2}},
    ),
    "prefixes": (
        "Time,u,y\r\n(ms),(V),(mV)\r\n\r\n0,0,250\r\n500,2,500\r\n1000,2,1500\r\n1500,1,1250\r\n",
        {},
    ),
    "settings above": ("Model,X1\nPoints,4,\nGain,10,10\n,,\nLabel,,\nTIME,u,y\n" + PLAIN, {}),
    "numbers above": ("4,1,1\nt,u,y\n" + PLAIN, {}),
    "totals below": ("t,u,y\n" + PLAIN + "End of data\n", {}),
    "two blocks of settings": (
        "Date\t2031/01/02\nTime\t10:00:00.5\n***\t\n\t\nTime\t10:00:00\t10:00:00\t\n"
        "X_Dimension\tTime\tTime\t\nDelta_X\t0.5\t0.5\t\n***\t\t\t\nX_Value\tu\ty\tComment\n"
        + PLAIN.replace(",", "\t"),
        {},
    ),
    "counts": (with_times(4, 5, 6, 7, heading="X,u,y,Start,Increment,\nSequence,V,V,-2,0.5"), {}),
    "counts with a period": (with_times(0, 1, 2, 3, heading="n,u,y"), {"time": "n", "period": 0.5}),
    "labels": ("Ready.\nu:0,y:0.25\nu:2,y:0.5\nu:2,y:1.5\nu:1,y:1.25\n", {"period": 0.5}),
    "spaced labels": ("t=0 u= 0 y=.25\nt=.5 u= 2 y=.5\nt=1 u= 2 y=1.5\nt=1.5 u= 1 y=1.25\n", {}),
    "bare": (
        "0,0.25\n2,0.5\n2,1.5\n1,1.25\n",
        {"period": 0.5, "inputs": {"u": 0}, "outputs": {"y": 1}},
    ),
    "microseconds": (
        with_times(*(7_000_001 + 500_000 * k for k in range(4)), heading="timestamp,u,y"),
        {"time_unit": "us"},
    ),
    "nanoseconds": (
        with_times(*(1_900_000_000_000_000_001 + 500_000_000 * k for k in range(4))),
        {"time_unit": "ns"},
    ),
    "named for the unit": (with_times(0, 500, 1000, 1500, heading="millis,u,y"), {}),
    "stamps": (
        with_times(*(f"2031-01-02T10:{s}Z" for s in ("00:59", "00:59.5", "01:00", "01:00.5"))),
        {},
    ),
    "midnight": (with_times("23:59:59", "23:59:59.5", "00:00:00", "00:00:00.5"), {}),
    "day first": (
        with_times(
            *(
                f"0{s}"
                for s in (
                    "5/03/2031 23:59:59",
                    "5/03/2031 23:59:59.5",
                    "6/03/2031 00:00:00",
                    "6/03/2031 00:00:00.5",
                )
            )
        ),
        {},
    ),
    "spaces": (with_times(*T, heading="time (s) u (V) y (V)", mark=" "), {}),
    "a temperature": (
        "t,T,u,y\n" + "".join(f"{t},20,{u},{y}\n" for t, u, y in zip(T, U, Y, strict=True)),
        {},
    ),
    "repeated time": ("t,u,y\n0,0,0.25\n0.5,0,0.5\n0.5,2,0.5\n1,2,1.5\n1.5,1,1.25\n", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_log_reads_the_same_however_it_was_laid_out(load, layout):
    text, arguments = LAYOUTS[layout]
    log = load(text, **arguments)
    found = [log.t, log.inputs[:, 0], log.outputs[:, 0]]
    np.testing.assert_allclose(found, [T, U, Y], rtol=0, atol=1e-12)


def test_settings_beside_the_samples_name_them(load):
    text = "Length,4,,0,250,\nSample Interval,0.5,s,0.5,500,\n,,,1,1500,\nSource,CH2,,1.5,1250,\n"
    log = load(text + "Vertical Units,mV,,2,0,\n", inputs=None, outputs={"y": "CH2"})
    np.testing.assert_allclose([log.t, log.outputs[:, 0]], [[*T, 2], [*Y, 0]])
    assert log.units == {"y": "V"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u:0,y:1\nu:1,y:2\n", "`period`"),
        ("0,1\n1,2\n", "`time`.*`period`"),
        (with_times(81000, 81500, 82000, 82500), "`time_unit`"),
        (with_times(0, 500, 1000, 1500, heading="timestamp,u,y"), "`time_unit`"),
        (with_times(*(48000 + k / 86400 for k in range(4))), "`time_unit`"),
        (
            with_times(*(f"0{k}/01/2031 10:00" for k in (1, 2, 3, 4)), heading="t,u,z"),
            "no column 'y'",
        ),
        (with_times("10:00:00", "10:00:01", "soon", "10:00:03"), "line 4: 'soon' is not a time"),
        (with_times(0, 1, 1, 1), "three times"),
        (with_times(0, 2, 1, 3), "from 2 to 1"),
        ("t,u,y\n0,1,2\n1,1\n2,1,2\n", "line 3 is cut short"),
        ("t,u,y\n0,1,2\n1,,2\n2,1,2\n", "line 3: a cell is empty"),
        ("t,u,y\n0,1,2\n1,1,#DIV/0!\n2,1,2\n", "line 3: '#DIV/0!'"),
        ("t;u;y\n0;1.234;2\n1;1;2\n", "decimal="),
        ("t (m),u,y\n" + PLAIN, "cannot be converted to s"),
    ],
)
def test_an_ambiguous_log_is_refused_with_what_would_settle_it(load, text, message):
    with pytest.raises(ac.InputError, match=f"log.txt.*{message}"):
        load(text)


@pytest.mark.parametrize("tail", ["6,2.", "6,2.00,", "6,2.00,1.", "6,2.00,1.5", "6,2.00,-"])
def test_a_last_line_that_was_cut_is_dropped(load, tail):
    text = "t,u,y\n" + "".join(f"{k},2.00,1.50\n" for k in range(6))
    with pytest.warns(UserWarning, match="line 8 was cut short"):
        assert len(load(text + tail)) == 6
    assert len(load(text + "6,2.00,1.25")) == 7


def test_an_output_may_have_gaps(load):
    log = load("t,u,y\n0,1,\n1,1,2\n2,1,NaN\n3,1,#N/A\n4,1,5\n")
    np.testing.assert_array_equal(log.outputs[:, 0], [np.nan, 2, np.nan, np.nan, 5])


def test_a_gap_in_the_first_row_does_not_narrow_the_table(load):
    log = load("1,\n1,2\n1,3\n", inputs={"u": 0}, outputs={"y": 1}, period=1)
    np.testing.assert_array_equal(log.outputs[:, 0], [np.nan, 2, 3])


def test_a_repeated_time_is_a_jump(load):
    text = "t,u\n0,0\n1,0\n1,2\n2,4\n"
    joined = load(text, ac.load_table)
    assert [joined(t).item() for t in (0.5, 0.999, 1, 1.5)] == [0, 0, 2, 3]
    assert joined.derivative(1.0).item() == 2
    assert load(text, ac.load_table, interpolation="hold").times.tolist() == [0, 1, 2]


def test_a_table_that_begins_late_keeps_its_times(load):
    for heading, arguments in (("t (s)", {}), ("t", {"time_unit": "s"})):
        table = load(f"{heading},r\n2000,0\n3000,1\n", ac.load_table, **arguments)
        assert table.times.tolist() == [2000, 3000]


def test_units_are_converted_but_never_confused(load):
    text = "t (min),u (rpm),y (mm)\n0,60,250\n1,30,500\n"
    log = load(text, units={"u": "rad/s"})
    assert (log.t[1], log.inputs[0, 0], log.outputs[0, 0]) == pytest.approx((60, 2 * np.pi, 250))
    assert log.units == {"u": "rad/s", "y": "mm"}
    with pytest.raises(ac.InputError, match="rpm, which cannot be converted to Hz"):
        load(text, units={"u": "Hz"})


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=2, max_size=5),
    marks=st.sampled_from([(",", "."), (".", ","), ("'", "."), ("\N{NO-BREAK SPACE}", ",")]),
    separator=st.sampled_from(",;\t"),
)
def test_thousands_separators_are_read_where_the_decimals_show_them(
    tmp_path_factory, cents, marks, separator
):
    cells = (f"{c / 100:,.2f}".translate(str.maketrans(",.", "".join(marks))) for c in cents)
    lines = [f"t{separator}y", *(f'{k}{separator}"{cell}"' for k, cell in enumerate(cells)), ""]
    path = tmp_path_factory.getbasetemp() / "thousands.csv"
    path.write_text("\n".join(lines), "utf-8")
    assert ac.load_log(path, outputs="y").outputs[:, 0].tolist() == [c / 100 for c in cents]


def test_one_wide_line_costs_only_its_own_length(load):
    text = "notes" + "," * 20_000 + "\nt,u,y\n" + "".join(f"{k},1,2\n" for k in range(1000))
    load("t,u,y\n" + PLAIN)
    tracemalloc.start()
    assert len(load(text)) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t": [0]}, "two or more"),
        ({"inputs": [[1, 2, 3]]}, r"inputs has shape \(1, 3\)"),
        ({"inputs": [1, np.nan, 3]}, r"inputs\[1\] is nan"),
        ({"outputs": {"y": [1, np.inf, 3]}}, "is inf"),
        ({"outputs": None}, "no measurement"),
        ({"interpolation": "cubic"}, "Unknown interpolation"),
        ({"units": {"y": "V"}}, "Unknown column in units"),
    ],
)
def test_a_log_checks_its_arrays(arguments, message):
    with pytest.raises(ac.InputError, match=message):
        ac.Log(**{"t": [0, 1, 2], "inputs": [1, 2, 3], "outputs": [1, 2, 3]} | arguments)
