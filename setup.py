"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # cli/ is installed as selfjig_cli, because a top-level "cli" would clash with other distributions.
    packages=[*find_packages(include=["selfjig_tf*"]), "selfjig_cli"],
    package_dir={"selfjig_cli": "cli"},
    package_data={
        "selfjig_tf": ["py.typed"],
        "selfjig_tf.labeling": ["*.html"],
        "selfjig_tf.app": ["*.html", "static/*"],
    },
)
