import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.loop import describe
from adaptivectl.runs._plan import as_starts
from adaptivectl.studies._study import VERBS

MODEL = """
import jax.numpy as jnp
import adaptivectl as ac
from adaptivectl.studies._study import VERBS
from adaptivectl.runs._plan import as_starts

class Lag(ac.Plant):
    pole: float = 1.0
    flipped: bool = False
    state_names = ("x",)
    input_names = ("u",)

    def dynamics(self, t, x, u):
        return u - self.pole * x

def ramp(t):
    return 2 * t
"""
OWN = """format = 1
t1 = 5
starts = "starts.csv"
disturbance = "model.py:ramp"
[plant]
type = "model.py:Lag"
"""
CHAIN = ac.load_study("chain")


@pytest.fixture
def written(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "starts.csv").write_text("X\n1\n2\n")

    def write(text):
        (tmp_path / "study.toml").write_bytes(text.encode())
        return ac.load_study(tmp_path / "study.toml")

    return write


def contents(study):
    """The loop, and the arguments of every verb for which the study has enough."""
    found = {"loop": describe(study.loop)}
    for verb in VERBS:
        try:
            arguments = study.arguments(verb)
        except ac.InputError as error:
            assert verb not in study.document and "needs the key" in str(error)
            continue
        starts = as_starts(study.loop, arguments.pop("starts", None))
        found[verb] = describe(arguments), starts.names, starts.rows(0, len(starts)).tolist()
    return found


@pytest.mark.parametrize("name", ac.studies.shipped_studies())
def test_every_shipped_study_is_valid_and_survives_being_rewritten(name, tmp_path):
    study = ac.load_study(name)
    study.updated({"description": "rewritten"}).save(tmp_path / "copy.toml")
    assert contents(ac.load_study(tmp_path / "copy.toml")) == contents(study)


def test_chain_is_the_documented_loop(chain):
    arguments = CHAIN.arguments("roa")
    assert describe(CHAIN.loop) == describe(chain)
    assert arguments.pop("starts").sizes == {"x1": 128, "x2": 128}
    assert arguments == {"t1": 60, "escape": 50, "over": {"controller.eta": [2, 10, 50]}}
    assert CHAIN.arguments("simulate")["t1"] == 20


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(written):
    assert contents(written("\ufeff" + CHAIN.text.replace("\n", "\r\n"))) == contents(CHAIN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eta = 10\n", "etta = 10\n", "controller: Unknown key 'etta'. Did you mean 'eta'"),
        ("escape = 50", "Escape = 50", "Unknown key 'Escape'. Did you mean 'escape'"),
        ("[simulate]\nt1", "[simulate]\ntl", "simulate: Unknown key 'tl'"),
        ("[simulate]", "[simulat]", "Did you mean 'simulate'"),
        ('"peak", signal', '"peak", singal', "sweep.metrics.peak_input: .*'signal'"),
        ('"IntegratorChain"', '"Integrator"', "plant: .*Did you mean 'IntegratorChain'"),
        ('type = "IntegratorChain"', "", "plant is a table. Give a table with a `type`"),
        ("order = 3", 'order = "3"', "plant.order is '3'. Give a whole number"),
        ("t1 = 60", "t1 = true", "t1 is True. Give a number"),
        ("t1 = 60", "", "roa needs the key 't1'"),
        ("t1 = 60", 't1 = 60\nengine = "fast"', "engine is 'fast'. Give one of"),
        ("eta = 10\n", "eta = -1\n", "controller: .*eta is -1.0"),
        ("eta = 10\n", "", "SingleNeuron needs the key 'eta'"),
        ("eta = 10\n", "eta = 2,5\n", "(?s:not valid TOML.*eta = 2,5)"),
        ("format = 1", "format = 2", "format version 2.*Upgrade"),
        ("format = 1", "", "format = 1"),
        ('"IntegratorChain"', '"absent.py:Lag"', "no file .*absent.py"),
        ('"IntegratorChain"', '"model.py:Lagg"', "Did you mean 'Lag'"),
        ('"IntegratorChain"', '"os.getcwd"', "Unknown type"),
    ],
)
def test_mistakes_name_the_file_and_the_key(written, old, new, message):
    assert old in CHAIN.text
    with pytest.raises(ac.InputError, match=rf"study\.toml: .*{message}"):
        written(CHAIN.text.replace(old, new, 1)).arguments("roa")


def test_a_study_finds_its_own_files_wherever_it_is_saved(written, tmp_path):
    study = written(OWN + '[sweep.metrics]\nend = { type = "final", signal = "x" }')
    moved = ac.load_study(study.save(tmp_path / "far" / "away" / "moved.toml"))
    # x' = 2 t - x
    expected = 8 + (np.array([1, 2]) + 2) * np.exp(-5)
    np.testing.assert_allclose(moved.run("sweep")["end"], expected, rtol=1e-6)
    with pytest.raises(ac.InputError, match=r"flipped is 'no'\. Give true or false"):
        study.updated({"plant.flipped": "no"}).run("sweep")


def test_an_edited_model_is_read_again(written, tmp_path):
    assert written(OWN).loop.plant.pole == 1
    (tmp_path / "model.py").write_text(MODEL.replace("1.0", "3.0"))
    assert written(OWN).loop.plant.pole == 3


def test_a_value_that_is_set_is_never_masked():
    values = {"controller.eta": 20, "controller.c[1]": 2, "t1": 7, "hardware.saturation": 0.5}
    study = CHAIN.updated(values | {"starts.x1.num": 3}, verb="roa")
    assert study.loop.controller.eta == 20
    assert study.loop.controller.c.tolist() == [1, 2, 0.5]
    assert study.loop.hardware.saturation == 0.5
    assert study.arguments("simulate")["t1"] == 7
    assert study.arguments("roa")["over"] == {}
    assert study.arguments("roa")["starts"].sizes["x1"] == 3
    swept = CHAIN.updated({"over.controller.eta": [1], "over.controller.c[0]": [2]}, verb="roa")
    assert swept.arguments("roa")["over"] == {"controller.eta": [1], "controller.c[0]": [2]}


def test_numbers_that_a_part_works_out_can_be_set_and_kept(tmp_path):
    lqr = {"type": "LQR", "model": {"type": "IntegratorChain", "order": 3}}
    study = CHAIN.updated({"controller": lqr})
    loop = study.loop.with_parameters({"controller.gain": [[1, 2, 0.1 + 0.2]]})
    tuned = ac.load_study(study.with_loop(loop).save(tmp_path / "tuned.toml"))
    assert describe(tuned.loop) == describe(loop)
    assert tuned.updated({"controller.gain[0][1]": 5}).loop.controller.gain[0, 1] == 5
    with pytest.raises(ac.InputError, match=r"Did you mean 'controller\.gain'"):
        study.updated({"controller.gian": 1}).arguments("roa")


def test_sums_of_metrics_and_other_libraries_parts():
    terms = [{"type": "itse", "signal": "u"}, {"type": "ise"}]
    values = {"tune.cost": {"type": "WeightedSum", "terms": terms, "weights": [1, 2]}}
    study = CHAIN.updated(values | {"solver": {"type": "diffrax.Dopri5"}, "max_steps": 1e4})
    arguments = study.arguments("tune")
    assert describe(arguments["cost"].terms[0]) == describe(ac.metrics.itse("u"))
    assert type(arguments["solver"]).__name__ == "Dopri5"
    assert type(arguments["max_steps"]) is int
