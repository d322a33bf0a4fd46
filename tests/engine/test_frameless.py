import inspect
import sys
from unittest import mock

import pytest

import mpicoll
from mpicoll._engine.frameless import frameless


class Relay:
    def take(self, *fields):
        return fields, sys._getframe(1).f_code.co_name

    @frameless
    def relay(self, a, b=2, *, c, d=4):
        """Hands on."""
        return self.take("first", d, a, None, c, b)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((1,), {"c": 3}),
        ((1, 5), {"d": 6, "c": 3}),
        ((), {"b": 7, "c": 3, "a": 1}),
    ],
)
def test_it_passes_what_the_function_would_with_no_frame(arguments, keywords):
    fields, caller = Relay().relay(*arguments, **keywords)
    assert (fields, "relay") == Relay.relay(Relay(), *arguments, **keywords)
    assert caller != "relay"


@pytest.mark.parametrize(
    ("arguments", "keywords", "text"),
    [
        ((), {"c": 3}, "missing 1 required positional argument: 'a'"),
        ((1,), {}, "missing 1 required keyword-only argument: 'c'"),
        ((1, 2, 3), {}, "takes from 2 to 3 positional arguments"),
        ((1,), {"a": 1, "c": 3}, "multiple values for argument 'a'"),
        ((1,), {"c": 3, "e": 5}, "unexpected keyword argument 'e'"),
    ],
)
def test_a_bad_call_gets_pythons_own_error(arguments, keywords, text):
    with pytest.raises(TypeError, match=text):
        Relay().relay(*arguments, **keywords)


def test_a_keyword_that_was_made_at_run_time():
    assert mpicoll.Dummy().allreduce(2, **{"".join("op"): "max"}) == 2


def test_it_can_be_inspected_and_patched():
    method = Relay().relay
    assert (method.__name__, method.__doc__) == ("relay", "Hands on.")
    assert str(inspect.signature(method)) == "(a, b=2, *, c, d=4)"
    group = mpicoll.Dummy()
    with mock.patch.object(mpicoll.Group, "allreduce", autospec=True, return_value=7):
        assert group.allreduce(1) == 7
    assert group.allreduce(1) == 1
