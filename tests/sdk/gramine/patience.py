"""A pytest plugin for Gramine's suites, whose time limits are meant for Intel's hardware."""

from graminelibos.regression import RegressionTestCase

# Each run gets the greater of this and the test's own limit.
RegressionTestCase.DEFAULT_TIMEOUT = 3600
