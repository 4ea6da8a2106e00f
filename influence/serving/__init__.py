"""The HTTP service: recommendations from a run, on tables that grow by posted rows. It needs the `serve` extra."""

from importlib.util import find_spec

from influence.errors import ResourceError

for _package in ("fastapi", "uvicorn", "prometheus_client"):
    if find_spec(_package) is None:
        raise ResourceError(f"serving needs the package {_package}: install the extra, as in pip install '.[serve]'")

from influence.serving.app import create_app  # noqa: E402
from influence.serving.server import serve  # noqa: E402

__all__ = ["create_app", "serve"]
