"""A stand-in for the Python of FastDeploy 2.6 that the swap touches, for machines without a tree.

Given a tree, tests check that each public name here has its place and its parameters there, and
then run against both. It computes in NumPy, so that it also runs where Paddle has no kernels.
"""

from . import utils

__version__ = utils.current_package_version()
