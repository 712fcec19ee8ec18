"""Packaging. The kernels are compiled on first use, so this needs neither torch nor a compiler."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["deepspeed_ext*"]), "deepspeed_ext.csrc"],
    package_dir={"deepspeed_ext.csrc": "csrc"},
    package_data={"deepspeed_ext": ["py.typed", "run/site/*.py"], "deepspeed_ext.csrc": ["*.h", "*.cpp", "*.cu"]},
)
