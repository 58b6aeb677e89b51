"""Finds the packages of the small install, which lie in the folders beside this one."""

from setuptools import find_packages, setup

FOLDERS = {"devir": "../api", "devir.runtime": "../runtime"}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{inner}" for package, folder in FOLDERS.items() for inner in find_packages(folder)),
    ],
)
