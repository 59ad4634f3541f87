"""A suite that mixes the decorators in every order. test_modes.py runs it and reads the report."""

import pytest
from absl.testing import absltest, parameterized

from xlaops import testing
from xlaops.testing import disable_xla, run_in_eager_and_xla_modes


def check_mode(case):
    case.assertEqual(testing.is_xla_enabled(), "_xla" in case._testMethodName)


class Methods(testing.TestCase):
    def setUp(self):
        check_mode(self)

    def test_undecorated(self):
        check_mode(self)

    @run_in_eager_and_xla_modes
    def test_plain(self):
        check_mode(self)

    @run_in_eager_and_xla_modes
    @parameterized.parameters(1, 2)
    def test_above(self, value):
        self.assertIn(f"({value})", self.id())
        check_mode(self)

    @parameterized.named_parameters(("one", 1))
    @run_in_eager_and_xla_modes
    def test_below(self, value):
        self.assertEqual(value, 1)
        check_mode(self)

    @disable_xla("outermost")
    @run_in_eager_and_xla_modes
    @parameterized.named_parameters(("one", 1))
    def test_off_above(self, value):
        check_mode(self)

    @parameterized.named_parameters(("one", 1))
    @run_in_eager_and_xla_modes
    @disable_xla("innermost")
    def test_off_below(self, value):
        check_mode(self)

    @pytest.mark.disable_xla("marked")
    @run_in_eager_and_xla_modes
    def test_marked(self):
        check_mode(self)


class NotOurs(parameterized.TestCase):
    @parameterized.product(value=[1])
    @run_in_eager_and_xla_modes
    def test_product(self, value):
        check_mode(self)


@run_in_eager_and_xla_modes
class Parent(testing.TestCase):
    def test_kept(self):
        check_mode(self)

    def test_overridden(self):
        check_mode(self)
        self.parent_ran = True

    @run_in_eager_and_xla_modes
    def test_dropped(self):
        check_mode(self)


class Child(Parent):
    test_dropped = None

    def test_overridden(self):
        super().test_overridden()
        self.assertTrue(self.parent_ran)

    @parameterized.named_parameters(("one", 1))
    def test_added(self, value):
        check_mode(self)


@disable_xla("whole class")
@run_in_eager_and_xla_modes
class Disabled(testing.TestCase):
    def setUp(self):
        self.assertFalse(testing.is_xla_enabled())

    def test_it(self):
        check_mode(self)


@run_in_eager_and_xla_modes
@pytest.mark.disable_xla(reason="marked class")
class Marked(testing.TestCase):
    def test_it(self):
        check_mode(self)


@parameterized.named_parameters(("one", 1))
@run_in_eager_and_xla_modes
class ParameterizedClass(testing.TestCase):
    def test_it(self, value):
        check_mode(self)


class Mixin:
    @run_in_eager_and_xla_modes
    def test_it(self):
        check_mode(self)


class Mixed(Mixin, absltest.TestCase):
    pass


def check_request(request):
    assert testing.is_xla_enabled() == ("xla" in request.node.callspec.id)


@run_in_eager_and_xla_modes
@pytest.mark.parametrize("value", [1, pytest.param(2, marks=pytest.mark.disable_xla("one case"))])
def test_function(request, value):
    check_request(request)


@disable_xla("function")
@run_in_eager_and_xla_modes
def test_function_off(request):
    check_request(request)


@pytest.mark.disable_xla("marked function")
@run_in_eager_and_xla_modes
def test_function_marked(request):
    check_request(request)


@run_in_eager_and_xla_modes
class TestPlainClass:
    def test_it(self, request):
        check_request(request)

    @disable_xla("plain method")
    def test_off(self, request):
        check_request(request)


if __name__ == "__main__":
    absltest.main()
