import pytest
import torch

import hansa
from hansa import CLIENTS, AtClients, AtServer, Rows, core
from hansa.core import (
    ClientResult,
    IterativeProcess,
    LearningOutput,
    MeasuredProcess,
    OpaqueType,
    Output,
    SequenceType,
    TensorType,
    as_type,
    types,
)
from hansa.core.computation import define

F, N = TensorType(torch.float32), TensorType(torch.int64)
S, C, DATA = AtServer(F), AtClients(F), AtClients(SequenceType(F))
NOTHING = AtServer(())


def made_up(type_):
    """Gives a value of any type."""
    return types.fill(
        as_type(type_), lambda leaf: hansa.eval(list, types.placement_of(leaf), returns=types.member_of(leaf))
    )


def typed(*parameters, returns):
    """Makes a computation with the given signature."""
    named = {f"p{index}": as_type(type_) for index, type_ in enumerate(parameters)}
    return define(lambda *_: made_up(returns), named)


def build(kind, arguments, result, state=S, measurements=NOTHING, container=Output):
    return kind(typed(returns=state), typed(state, *arguments, returns=container(state, result, measurements)))


VALID = {
    core.AggregationProcess: {"arguments": [C, C], "result": S},
    core.DistributionProcess: {"arguments": [S], "result": C},
    core.ClientWorkProcess: {"arguments": [C, DATA], "result": AtClients(ClientResult(F, F))},
    core.FinalizerProcess: {"arguments": [S, S], "result": S},
}


def moved(type_):
    return (AtServer if type_.placement is CLIENTS else AtClients)(type_.member)


@pytest.mark.parametrize("returns", [S, (S, C), Output(S, S, S)])
def test_next_gives_the_state_alone_or_first(returns):
    assert IterativeProcess(typed(returns=S), typed(S, C, returns=returns)).argument_types == [C]


@pytest.mark.parametrize(
    ("initialize", "next", "error"),
    [
        (typed(S, returns=S), typed(S, returns=S), core.InitializeTakesArgumentsError),
        (typed(returns=AtServer(N)), typed(S, returns=S), core.StateNotAssignableError),
        (typed(returns=S), typed(returns=S), core.StateNotAssignableError),
        (typed(returns=S), typed(S, returns=(C, S)), core.StateNotAssignableError),
        (typed(returns=S), typed(S, returns=(S, S, S)), core.NotMeasuredOutputError),
        (lambda: 0.0, typed(S, returns=S), hansa.DefinitionError),
    ],
)
def test_the_basic_contracts(initialize, next, error):
    with pytest.raises(TypeError, match=f"^{__file__}:") as caught:
        MeasuredProcess(initialize, next)
    assert type(caught.value) is error


@pytest.mark.parametrize("kind", VALID)
def test_each_violation_of_a_parts_contract_has_its_error(kind):
    valid = VALID[kind]
    arguments, result = valid["arguments"], valid["result"]
    assert build(kind, **valid).output_type == (S, result, NOTHING)
    violations = [
        ({"container": lambda *parts: parts}, core.NotMeasuredOutputError),
        ({"state": F}, core.UnplacedError),
        ({"state": [S, S]}, core.UnplacedError),
        ({"arguments": [*arguments[:-1], F]}, core.UnplacedError),
        ({"result": F}, core.UnplacedError),
        ({"measurements": F}, core.UnplacedError),
        ({"state": C}, core.MisplacedError),
        ({"arguments": [moved(arguments[0]), *arguments[1:]]}, core.MisplacedError),
        ({"arguments": [*arguments[:-1], moved(arguments[-1])]}, core.MisplacedError),
        ({"result": moved(result)}, core.MisplacedError),
        ({"measurements": C}, core.MisplacedError),
        ({"arguments": []}, core.ArgumentCountError),
        ({"arguments": [*arguments, C]}, core.ArgumentCountError),
    ]
    for change, error in violations:
        with pytest.raises(error, match=f"^{__file__}:.*float32"):
            build(kind, **valid | change)


@pytest.mark.parametrize("kind", VALID)
def test_a_part_may_keep_slots_at_the_clients(kind):
    assert build(kind, **VALID[kind], state={"own": C, "shared": S}).state_type["own"] == C


def test_an_aggregation_is_weighted_if_it_takes_a_weight():
    plain = core.AggregationProcess.traced(lambda x: {"total": hansa.sum(x)}, {"value": C})
    weighted = core.AggregationProcess.traced(hansa.mean, {"value": C, "weight": C})
    assert (plain.is_weighted, weighted.is_weighted) == (False, True)
    assert plain.next(plain.initialize(), [1.0, 2.0]).result == {"total": 3}
    assert weighted.next(weighted.initialize(), [0.0, 2.0], [1.0, 3.0]).result == 1.5


def client_work(data):
    return build(core.ClientWorkProcess, [C, data], AtClients(ClientResult(F, F)))


@pytest.mark.parametrize(
    "data", [SequenceType((F, N)), {"a": [SequenceType(F)]}, Rows(torch.float32, 3).member, OpaqueType("dataset")]
)
def test_client_data_is_any_collection_of_examples(data):
    assert client_work(AtClients(data)).argument_types[1] == AtClients(data)


@pytest.mark.parametrize("data", [F, torch.zeros(3), (), (SequenceType(F), F), SequenceType(SequenceType(F))])
def test_other_client_data_is_refused(data):
    with pytest.raises(core.ClientDataError):
        client_work(AtClients(data))


def test_client_work_reports_its_faults_in_order():
    faulty = {"state": C, "arguments": [S], "result": AtClients((F, F)), "measurements": C}
    repairs = [
        (core.MisplacedError, "the state", {"state": S}),
        (core.ArgumentCountError, "state, weights, data", {"arguments": [S, C]}),
        (core.MisplacedError, "the weights", {"arguments": [C, C]}),
        (core.ClientDataError, "the data", {"arguments": [C, DATA]}),
        (core.ClientResultError, "the result", {"result": AtClients(ClientResult(F, F))}),
        (core.MisplacedError, "the measurements", {}),
    ]
    for error, message, repair in repairs:
        with pytest.raises(error, match=message):
            build(core.ClientWorkProcess, **faulty)
        faulty |= repair


def test_a_finalizer_must_give_weights():
    with pytest.raises(core.FinalizerResultError, match="cannot be int64@SERVER"):
        build(core.FinalizerProcess, [S, S], AtServer(N))


def test_an_estimate_is_reported_and_transformed():
    initialize = hansa.computation()(lambda: hansa.value(10.0, hansa.SERVER))
    largest = hansa.computation(state=S, x=C)(lambda state, x: hansa.max(x))
    estimator = core.EstimationProcess(initialize, largest, hansa.computation(state=S)(lambda state: state * 2))
    shifted = estimator.map(hansa.computation(estimate=S)(lambda estimate: estimate + 1))
    assert (estimator.report(estimator.initialize()), shifted.report(shifted.initialize())) == (20, 21)
    assert shifted.report(shifted.next(10.0, [1.0, 3.0])) == 7
    with pytest.raises(core.StateNotAssignableError, match="`report`"):
        core.EstimationProcess(initialize, largest, typed(AtServer(N), returns=S))
    with pytest.raises(core.EstimateNotAssignableError):
        estimator.map(typed(AtServer(N), returns=S))


def learning(state=S, arguments=(DATA,), metrics=S, container=LearningOutput, **accessors):
    accessors = {"get_weights": typed(F, returns=N), "set_weights": typed(F, N, returns=F)} | accessors
    next = typed(state, *arguments, returns=container(state, metrics))
    return core.LearningProcess(typed(returns=state), next, **accessors)


def test_a_learning_process_has_no_hyperparameters_unless_it_says_so():
    process = learning()
    assert (process.get_hyperparameters(1.0), process.set_hyperparameters(1.0, {})) == ({}, 1)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"state": F}, core.UnplacedError),
        ({"state": C}, core.MisplacedError),
        ({"arguments": [S]}, core.MisplacedError),
        ({"metrics": C}, core.MisplacedError),
        ({"arguments": [DATA, DATA]}, core.ArgumentCountError),
        ({"container": lambda *parts: parts}, core.LearningOutputError),
        ({"get_weights": typed(N, returns=N)}, core.GetterError),
        ({"get_weights": lambda state: state}, core.GetterError),
        ({"set_weights": typed(F, F, returns=F)}, core.SetterError),
        ({"set_weights": typed(F, N, returns=N)}, core.SetterError),
        ({"get_hyperparameters": typed(returns=F)}, core.GetterError),
        ({"get_hyperparameters": typed(F, returns=F)}, core.SetterError),
    ],
)
def test_each_violation_of_the_learning_contract_has_its_error(change, error):
    with pytest.raises(error, match=f"^{__file__}:"):
        learning(**change)
