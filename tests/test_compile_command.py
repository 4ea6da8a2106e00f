"""`influence compile` reaches every kernel, with the signatures that other data need."""

import json
import subprocess
import sys
from pathlib import Path

# Only tests call these from Python.
TEST_ONLY_KERNELS = ["influence.models.kernels.pscn_kernel:select_receptive_fields"]


def list_unreached_kernels(called_kernels):
    """Return the package's kernels that are neither in `called_kernels` nor called by one of them."""
    from pkgutil import resolve_name

    from influence.compilation.dispatcher import KernelDispatcher
    from influence.compilation.signatures import get_import_name

    root = Path(__file__).parents[1]
    unreached = set()
    for path in root.glob("influence/**/*.py"):
        if "from influence.kernels import" in path.read_text():
            module = resolve_name(".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
            unreached |= {value for value in vars(module).values() if isinstance(value, KernelDispatcher)}
    pending = list(called_kernels)
    while pending:
        kernel = pending.pop()
        unreached.discard(kernel)
        callees = map(kernel.py_func.__globals__.get, kernel.py_func.__code__.co_names)
        pending += [callee for callee in callees if isinstance(callee, KernelDispatcher) and callee in unreached]
    return sorted(map(get_import_name, unreached))


def report_gaps():
    """Print the kernels that `compile_kernels` misses, and those that other tables then call with a new signature."""
    import influence
    from influence.compilation.dispatcher import loaded_signatures
    from tests.helpers.scenario import FAST_OPTIONS, build_scenario

    influence.compile_kernels()
    signature_count = len(loaded_signatures)
    unreached = list_unreached_kernels(kernel for kernel, _ in loaded_signatures)
    follows, actions, users = build_scenario().tables  # string ids, dated edges and other attributes
    for tables in [(follows, actions, users), (None, actions)]:
        model = influence.fit(*tables, model="gbdt", horizon=FAST_OPTIONS["horizon"], max_instances=1000)
        model.predict(*tables, top=3, per_user=1)
        model.predict(*tables, user="newcomer")
        model.adopters(*tables)
    print(json.dumps([unreached, [f"{kernel} {types}" for kernel, types in loaded_signatures[signature_count:]]]))


def test_nothing_is_left_to_compile():
    """A new process shows which kernels the command itself loads. Add a missed one's operation to `precompile.py`."""
    command = [sys.executable, "-c", f"from tests.{Path(__file__).stem} import report_gaps; report_gaps()"]
    unreached, new_signatures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert unreached == TEST_ONLY_KERNELS
    assert new_signatures == []


def test_unwritable_cache_is_an_error(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    result = cli("compile")
    assert result.code == 4
    assert str(tmp_path / "file") in result.err
