"""Finds the packages. pyproject.toml cannot, since `devir` is the folder `api` with the others inside it."""

from setuptools import find_packages, setup

FOLDERS = {"devir": "api"} | {
    f"devir.{name}": name for name in ("dialect", "frontend", "lowering", "runtime")
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{inner}" for package, folder in FOLDERS.items() for inner in find_packages(folder)),
    ],
)
