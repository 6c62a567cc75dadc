import dataclasses
import inspect
import re

import pytest

import pertools as pt
from pertools.schemes import base
from pertools.schemes.spec import BUILT_IN


@pytest.mark.parametrize("kind", BUILT_IN.values())
def test_help_tells_each_keyword_once(kind):
    told = re.findall(r"^ {4}(\w+): ", inspect.getdoc(kind).partition("Args:")[2], re.MULTILINE)
    assert sorted(told) == sorted(field.name for field in dataclasses.fields(kind) if field.init)


def test_help_tells_the_choices_and_each_schemes_own_default():
    for choice in (*base.DRAWS, *base.INITIALS, *base.NORMALIZATIONS, *base.EVICTIONS):
        assert repr(choice) in pt.Proportional.__doc__
    assert re.search(r"Default:\s+0.7\.\n    beta:", pt.RankBased.__doc__)
