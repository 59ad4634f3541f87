"""Holding signals round a write leaves the handlers that a program has set working."""

import contextlib
import faulthandler
import signal
import sys

import pytest

import xlaops
from tests.state.test_nothing_is_lost import counters, handled, interrupted_at
from xlaops._core.interrupts import HeldSignals


@pytest.mark.parametrize("route", ["eager", "tree", "closure"])
def test_a_handler_in_c_outlives_a_write(route, tmp_path):
    step, _ = counters(route)
    with handled(signal.SIGINT, signal.default_int_handler), (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGINT, file, all_threads=False, chain=True)
        try:
            step()
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt), HeldSignals():
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert (tmp_path / "dump").read_text().count("most recent call first") == 2


@contextlib.contextmanager
def raising(*numbers):
    """Gives each signal a handler that raises, and yields the list of those that have run."""
    seen = []

    def handler(number, _):
        seen.append(number)
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.enter_context(handled(number, handler))
        yield seen
        assert all(signal.getsignal(number) is handler for number in numbers)


def test_every_handler_that_was_due_runs_in_order():
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGXCPU]
    with raising(*numbers) as seen, pytest.raises(KeyboardInterrupt) as raised, HeldSignals():
        for number in numbers:
            signal.raise_signal(number)
        held = not seen
    assert held and seen == numbers
    assert raised.value.__context__.args == (signal.SIGINT,)


def test_a_signal_while_handlers_are_swapped_leaves_them_all_in_place():
    def send(frame, kind, _):
        nonlocal left
        if kind.endswith("return") and frame.f_globals["__name__"] == HeldSignals.__module__:
            left -= 1
            if left == 0:
                signal.raise_signal(signal.SIGTERM)

    event, left = 0, 0
    while left <= 0:
        left = event = event + 1
        with (
            raising(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) as seen,
            contextlib.suppress(KeyboardInterrupt),
        ):
            try:
                sys.setprofile(send)
                with HeldSignals():
                    pass
            finally:
                sys.setprofile(None)
        assert len(seen) == (left <= 0) and HeldSignals.active is None
    assert event > 10


def test_a_rare_signal_costs_no_variable_either():
    step, (variable,) = counters("in a ref")
    event = 0
    while interrupted_at(event, step, signal.SIGXCPU):
        assert 0 <= float(variable) <= event + 1
        event += 1
    assert event > 10


def test_a_traced_function_sees_the_real_handler_and_keeps_the_one_that_it_sets():
    total, found, seen = xlaops.Variable(0), [], []

    @xlaops.function
    def step():
        found.append(signal.signal(signal.SIGINT, lambda *_: seen.append(1)))
        total.assign_add(1)

    with handled(signal.SIGINT, signal.default_int_handler):
        step()
        signal.raise_signal(signal.SIGINT)
    assert found[0] is signal.default_int_handler and seen == [1]


def test_a_handler_that_is_set_while_signals_are_held_stays():
    with raising(signal.SIGINT) as seen:
        own = signal.getsignal(signal.SIGINT)
        with HeldSignals():
            saved = signal.signal(signal.SIGINT, signal.SIG_IGN)
        assert signal.signal(signal.SIGINT, saved) == signal.SIG_IGN
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, own)
    assert seen == [signal.SIGINT]
