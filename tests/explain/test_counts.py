import pytest
from support.profiles import evidence

from trainpace.explain.counts import count_results
from trainpace.model.case import Case
from trainpace.model.metric import Metric
from trainpace.model.units import Quantity

OLD, NEW = "main:print(loss.item()) # Tensor.item", "main:norms = g.tolist() # Tensor.tolist"


def judged(*launches, **rule):
    case = Case("a", "", metrics={"host_syncs": Metric("host_syncs", **rule)} if rule else {})
    every = [evidence(*({"host_syncs": side} for side in sides)) for sides in launches]
    (result,) = count_results(case, every, None, rival=False)
    return result


def test_a_count_that_rises_from_zero_is_exact_and_names_its_line():
    result = judged(({}, {NEW: 6}))
    assert (result.verdict, result.base, result.head, result.exact) == ("regression", 0, 6, True)
    assert [(c.name, c.code, c.head) for c in result.why] == [
        ("Tensor.tolist", "norms = g.tolist()", 6)
    ]


@pytest.mark.parametrize(
    ("rule", "fails"),
    [
        ({}, False),
        ({"gate": True}, True),
        ({"gate": False}, False),
        ({"tolerance": 0.5}, True),
        ({"tolerance": 0.7}, False),
        ({"limits": (Quantity(16, ""),)}, False),
        ({"limits": (Quantity(15, ""),)}, True),
        ({"limits": (Quantity(16, ""),), "gate": True}, True),
    ],
)
def test_it_gates_only_as_the_suite_says(rule, fails):
    assert judged(({OLD: 10}, {OLD: 10, NEW: 6}), **rule).fails() == fails


def test_a_line_that_was_reworded_changes_nothing():
    result = judged(({OLD: 1}, {OLD.replace("loss", "total"): 1}))
    assert (result.verdict, result.why) == ("unchanged", ())


def test_one_that_varies_between_steps_is_not_exact_but_its_difference_may_be():
    logging = {OLD: [1, 0, 0] * 4}
    result = judged((logging, logging | {NEW: 6}))
    assert (result.exact, result.verdict) == (False, "regression")
    assert result.cause == "not exact: it varies between steps"


def test_a_rare_difference_is_undecided_until_another_launch_repeats_it():
    launch = ({}, {NEW: [1] + [0] * 11})
    assert [judged(*[launch] * n).verdict for n in (1, 2)] == ["inconclusive", "regression"]


def test_one_that_varies_between_launches_is_neither_exact_nor_a_regression():
    result = judged(({OLD: 3}, {OLD: 5}), ({OLD: 4}, {OLD: 4}), gate=True)
    assert (result.exact, result.verdict, result.why) == (False, "inconclusive", ())


def test_a_fall_names_the_line_that_went():
    result = judged(({OLD: 1, NEW: 6}, {OLD: 1}))
    assert (result.verdict, result.why[0].base, result.why[0].head) == ("improvement", 6, 0)
