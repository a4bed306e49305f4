import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

import adaptivectl as ac
from adaptivectl.studies._schema import study_schema

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "study.schema.json").read_text())


def faults(text):
    return list(jsonschema.Draft7Validator(PUBLISHED).iter_errors(tomllib.loads(text)))


def test_the_published_schema_is_current():
    """To renew it: adaptivectl schema > docs/study.schema.json"""
    jsonschema.Draft7Validator.check_schema(PUBLISHED)
    assert study_schema() == PUBLISHED


@pytest.mark.parametrize("name", ac.studies.shipped_studies())
def test_every_shipped_study_fits_it(name):
    assert not faults(ac.load_study(name).text)


@pytest.mark.parametrize(
    "line", ['plant.order = "3"', "plant.ordre = 3", "t2 = 1", "roa.engine = 'fast'"]
)
def test_it_refuses_what_a_study_refuses(line, tmp_path):
    text = 'format = 1\nt1 = 1\nplant.type = "IntegratorChain"\n'
    assert not faults(text)
    assert faults(text + line)
    (tmp_path / "bad.toml").write_text(text + line)
    with pytest.raises(ac.InputError):
        ac.load_study(tmp_path / "bad.toml").arguments("roa")
