import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import adaptivectl as ac

STARTS = [[0.5, -1.25, 0], [1500.25, 0.002, 3]]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "x1,x2,x3\n0.5,-1.25,0\n1500.25,0.002,3\n",
        "\ufeffx1,x2,x3\r\n0.5,-1.25,0\r\n1500.25,0.002,3\r\n",
        "x1;x2;x3\n0,5;-1,25;0\n1500,25;2,00E-03;3",
        "sep=;\nx1;x2;x3\n0,5;\u22121,25;0\n;;\n1500,25;0,002;3\n;;\n",
        "Starts for test 4,,\nSamples,2,\n\nx1,x2,x3\n0.5,-1.25,0\n\n1500.25,0.002,3\n",
        "X3,X1,x2 (m)\n0,0.5,-1.25\n3,1500.25,0.002\n",
        '"x1","x2","x3"\n"0,5","-1,25","0"\n"1500,25","0,002","3"\n',
        "x1\tx2\tx3\n0.5\t-1.25\t0\n1500.25\t0.002\t3\n",
        ",x1,x2,x3\n0,0.5,-1.25,0\n1,1500.25,0.002,3\n",
        "# x3 x2 x1\n0 -1.25 0.5\n3 0.002 1500.25\n",
        "0.5,-1.25,0\n1500.25,0.002,3\n",
        "My starts\n0.5,-1.25,0\n% the far one\n1500.25,0.002,3\n",
        "   5.0000000e-01  -1.2500000e+00   0.0000000e+00\n   1.50025e+03   2.0e-03   3.0e+00\n",
    ],
)
def test_starts_read_the_same_however_they_were_saved(chain, saved, text):
    starts = ac.load_starts(saved(text), chain)
    assert starts.names == ("x1", "x2", "x3")
    assert starts.rows(0, len(starts)).tolist() == STARTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x1,x22\n1,2\n", "Unknown column 'x22'. Did you mean 'x2'"),
        ("a,b,c\n1,2,3\n", "Unknown column 'a'"),
        ("x1,X1\n1,2\n", "two columns are called 'x1'"),
        ("x1,x2\n1,2\n#DIV/0!,4\n", "line 3: '#DIV/0!'"),
        ("x1,x2\n1,2\n3\n4,5", "line 3: a cell is empty"),
        ("x1,x2\n1,NaN\n", "line 2: 'NaN'"),
        ("O.5,1,2\n1,2,3\n", "line 1: 'O.5'"),
        ("x1,x2\n0,5,1,5\n", "line 2 has 4 cells"),
        ("x1;x2\n1.234;5\n", "line 2: '1.234' could have"),
        ('x1,x2\n"1,234",5\n', "line 2: '1,234' could have"),
        ("x1;x2\n1,5;2.5\n", "one decimal mark"),
        ("1,2\n3,4\n", "2 column.*x1, x2, x3"),
        ("x1,x2\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_doubtful_starts_are_refused_with_the_cause(chain, saved, text, message):
    with pytest.raises(ac.InputError, match=f"data.csv.*{message}"):
        ac.load_starts(saved(text), chain)


def test_unreadable_files_are_refused(chain, saved, tmp_path):
    with pytest.raises(ac.InputError, match="not UTF-8"):
        ac.load_starts(saved("x1\n1\n", "utf-16"), chain)
    with pytest.raises(ac.InputError, match="Cannot read"):
        ac.load_starts(tmp_path / "absent.csv", chain)


def test_columns_may_be_weights_or_parameters_and_may_be_picked(chain, saved):
    path = saved("note,controller.c[1],w2\nfirst,0.25,3\n")
    starts = ac.load_starts(path, chain, columns=["w2", "controller.c[1]"])
    assert starts.rows(0, 1).tolist() == [[3, 0.25]]
    assert ac.load_starts(saved("x2\n0,5\n1,75\n"), chain).columns["x2"].tolist() == [0.5, 1.75]


def test_a_column_in_another_unit_is_converted(saved):
    loop = ac.ClosedLoop(ac.plants.DrivenPendulum())
    assert ac.load_starts(saved("angle (deg)\n90\n"), loop).columns["angle"] == np.pi / 2
    assert ac.load_table(saved("time (ms),r (mm)\n0,0\n500,1\n"))(0.25).tolist() == [0.5]
    with pytest.raises(ac.InputError, match="cannot be converted to rad"):
        ac.load_starts(saved("angle (m)\n90\n"), loop)


@pytest.mark.parametrize("text", ["0,0\n2,1\n", "t,r\n0,0\n2,1\n", "Height;Time (s)\n0;0\n1,0;2\n"])
def test_a_table_finds_its_times(saved, text):
    assert ac.load_table(saved(text))(0.5).tolist() == [0.25]


def test_the_order_of_several_values_is_never_guessed(saved):
    path = saved("y,t,x\n1,0,3\n2,1,4\n")
    assert ac.load_table(path, columns=["x", "y"])(0.0).tolist() == [3, 1]
    with pytest.raises(ac.InputError, match="Give their order"):
        ac.load_table(path)
    with pytest.raises(ac.InputError, match="no column 't'"):
        ac.load_table(saved("r,Zeit\n0,0\n1,2\n"))


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    rows=st.lists(st.tuples(*[st.floats(-1e12, 1e12)] * 3), min_size=1, max_size=5),
    order=st.permutations(range(3)),
    marks=st.sampled_from([(",", "."), (";", ","), ("\t", "."), (" ", ".")]),
)
def test_any_numbers_are_read_exactly(chain, tmp_path_factory, rows, order, marks):
    separator, decimal = marks
    lines = [[f"x{k + 1}" for k in order]]
    lines += [[repr(row[k]).replace(".", decimal) for k in order] for row in rows]
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    path.write_text("\n".join(map(separator.join, lines)))
    np.testing.assert_array_equal(ac.load_starts(path, chain).rows(0, len(rows)), rows)
