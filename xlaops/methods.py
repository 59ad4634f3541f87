"""Seeing, forcing and tuning the methods that compute the ops."""

from xlaops._methods.explaining import Explanation, Row, explain
from xlaops._methods.forcing import available, force
from xlaops._methods.profile import Profile
from xlaops._methods.tuning import tune

__all__ = ["Explanation", "Profile", "Row", "available", "explain", "force", "tune"]
