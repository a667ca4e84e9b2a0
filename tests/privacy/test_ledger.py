import pytest

from hansa import InputError, Ledger, Privacy
from hansa.privacy import BudgetError, Gaussian, epsilon_of

STEP, AMPLE = Gaussian(10.0), Privacy(100)


def test_jobs_add_up_across_processes(tmp_path):
    first, second = Ledger(tmp_path / "ledger"), Ledger(tmp_path / "ledger")
    for ledger, job in ((first, "a"), (second, "b"), (first, "a")):
        ledger.charge([STEP], job, AMPLE)
    assert second.releases("a") == {STEP: 2}
    assert Ledger(tmp_path / "ledger").spent.epsilon == epsilon_of({STEP: 3}, 1e-5)


@pytest.mark.parametrize("stored", [True, False])
def test_the_cap_refuses_the_release_that_would_pass_it(tmp_path, stored):
    ledger = Ledger(tmp_path / "ledger" if stored else None, cap=epsilon_of({STEP: 2}, 1e-5))
    ledger.charge([STEP], "a", AMPLE)
    with pytest.raises(BudgetError, match="above its cap"):
        ledger.require_room({STEP: 2}, "record")
    ledger.charge([STEP], "b", AMPLE)
    with pytest.raises(BudgetError, match="above its cap"):
        ledger.charge([STEP], "c", AMPLE)
    assert ledger.releases() == {STEP: 2}


def test_an_account_keeps_to_its_budget_after_a_restart(tmp_path):
    budget = Privacy(epsilon_of({STEP: 1}, 1e-6))
    Ledger(tmp_path / "ledger").charge([STEP], "a", budget)
    with pytest.raises(BudgetError, match="has spent"):
        Ledger(tmp_path / "ledger").charge([STEP], "a", budget)


def test_a_line_cut_short_by_a_crash_is_written_over(tmp_path):
    Ledger(path := tmp_path / "ledger").charge([STEP], "a", AMPLE)
    path.write_bytes(path.read_bytes() + b'{"version":1,"acc')
    Ledger(path).charge([STEP], "a", AMPLE)
    assert Ledger(path).releases() == {STEP: 2}


@pytest.mark.parametrize(("old", "new"), [(b'"version":1', b'"version":2'), (b"10.0", b"-1"), (b"{", b"")])
def test_a_damaged_ledger_refuses_every_release(tmp_path, old, new):
    Ledger(path := tmp_path / "ledger").charge([STEP], "a", AMPLE)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="damaged"):
        Ledger(path).charge([STEP], "a", AMPLE)


def test_a_ledger_that_shrinks_in_use_is_noticed(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.charge([STEP], "a", AMPLE)
    ledger.path.unlink()
    with pytest.raises(InputError, match="lost entries"):
        ledger.charge([STEP], "a", AMPLE)


def test_units_do_not_mix():
    (ledger := Ledger()).charge([STEP], "a", AMPLE)
    with pytest.raises(InputError, match="counts privacy by record"):
        ledger.charge([STEP], "b", Privacy(100, unit="client"))
