"""The cache of compiled kernels: what its key covers, who can read it, and how it is filled."""

import ast
import dis
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_name
from numba.core.dispatcher import Dispatcher

from influence import kernels
from influence.compilation.signatures import deserialize_type, read_signatures
from tests.helpers.scenario import build_scenario, train_model

PACKAGE_DIRECTORY = Path(kernels.__file__).parent
MODULE_SOURCE = "from influence.kernels import kernel\n@kernel\ndef get_value(pair):\n    return pair.left + {}\n"
CALL_SCRIPT = """
import sys
exec(sys.argv[2])
from compiled import get_value
from layout import Pair
print(get_value(Pair(left=10, right=20)), sum(get_value.stats.cache_hits.values()))
"""
WORKER_SCRIPT = """
import sys, time
from pkgutil import resolve_name
from influence.compilation import cache, signatures
from influence.runtime import use_threads
(first_name, first_types), *_, (last_name, last_types) = signatures.read_signatures()
with use_threads(2):
    resolve_name(first_name).compile(tuple(map(signatures.deserialize_type, first_types)))
while not list(cache.get_cache_directory().glob(last_name.replace(":", ".") + "-*.nbc")):
    time.sleep(0.05)
resolve_name(last_name).compile(tuple(map(signatures.deserialize_type, last_types)))
print(sum(resolve_name(last_name).stats.cache_hits.values()))
"""


def list_project_imports(path):
    """Map each name that a file imports from the package to the module and the name that it has there."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    nodes = [node for node in nodes if node.module.startswith("influence")]
    return {alias.asname or alias.name: (node.module, alias.name) for node in nodes for alias in node.names}


def find_defining_file(module_name, name):
    module = import_module(module_name)
    path = Path(module.__file__)
    origin = list_project_imports(path).get(name)
    return find_defining_file(*origin) if origin else path


def test_kernels_use_only_globals_that_their_cache_key_covers():
    shared_paths = {PACKAGE_DIRECTORY / name for name in kernels.SHARED_SOURCES}
    origins = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        imports = list_project_imports(path)
        if not any(module_name == "influence.kernels" for module_name, _ in imports.values()):
            continue
        module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        for value in vars(import_module(module_name.removesuffix(".__init__"))).values():
            if isinstance(value, Dispatcher) and value.py_func.__code__.co_filename == str(path):
                names = {
                    instruction.argval
                    for instruction in dis.get_instructions(value.py_func)
                    if instruction.opname == "LOAD_GLOBAL"
                }
                origins |= {(module_name, name): imports[name] for name in names & imports.keys()}
    files = {origin: find_defining_file(*origin) for origin in set(origins.values())}
    assert PACKAGE_DIRECTORY / "data/constants.py" in files.values()
    assert not [use for use, origin in origins.items() if files[origin] not in shared_paths]


@pytest.fixture
def call_kernel(tmp_path):
    """Return a function that calls a kernel in a new process, and gives its result and the number of cache hits."""

    def run_kernel(fields="left right", setup="", directory=tmp_path, cpu_name="generic"):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        environment["NUMBA_CPU_NAME"] = cpu_name
        command = [sys.executable, "-c", CALL_SCRIPT, fields, setup]
        output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
        return tuple(map(int, output.split()))

    (tmp_path / "layout.py").write_text("import collections, sys\nPair = collections.namedtuple('Pair', sys.argv[1])")
    (tmp_path / "compiled.py").write_text(MODULE_SOURCE.format(1))
    assert run_kernel() == (11, 0)
    return run_kernel


def test_cache_key_covers_tuple_layout_and_target_cpu(call_kernel):
    assert call_kernel(fields="right left") == (11, 0)
    assert call_kernel(cpu_name=get_host_cpu_name()) == (11, 0)


def test_read_only_cache_serves_a_moved_installation_on_another_host(call_kernel, tmp_path):
    moved_directory = tmp_path / "moved"
    moved_directory.mkdir()
    for name in ("layout.py", "compiled.py"):
        shutil.copy(tmp_path / name, moved_directory)  # with a new modification time
    (tmp_path / "cache/influence").chmod(0o555)
    other_host = "import numba.core.codegen as codegen; codegen.get_host_cpu_features = lambda: '+other'"
    assert call_kernel(directory=moved_directory, setup=other_host) == (11, 1)
    (entry,) = (tmp_path / "cache/influence").iterdir()
    (tmp_path / "cache/influence").chmod(0o755)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert call_kernel() == (11, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file ownership")
def test_entry_of_another_user_is_ignored_below_a_world_writable_directory(call_kernel, tmp_path):
    (entry,) = (tmp_path / "cache/influence").iterdir()
    if os.geteuid() == 0:
        os.chown(entry, 1, -1)
    (tmp_path / "cache").chmod(0o1777)
    assert call_kernel(setup=f"import os; os.geteuid = lambda: {entry.stat().st_uid + 1}") == (11, 0)


def test_failed_cache_write_neither_raises_nor_restores_stale_code(call_kernel, tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "compiled.py").write_text(MODULE_SOURCE.format(500))
    assert call_kernel(setup="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))") == (510, 0)
    assert call_kernel() == (510, 0)


def test_read_only_arrays_and_narrow_integers_share_one_signature():
    @kernels.bare_kernel
    def find_second(arrays, limit):
        return kernels.find_upper_bound(arrays[1], 0, len(arrays[1]), limit)

    values = np.arange(5)
    read_only = np.frombuffer(values.tobytes(), values.dtype)
    for _ in range(2):
        assert find_second((read_only, values), np.int32(1)) == 2
        assert find_second((values, read_only), 3) == 4
    assert len(find_second.overloads) == 1


def test_listed_signatures_are_those_of_predict():
    """If this fails, run `python -m benchmarks.predict_signatures`."""
    train_model().predict(*build_scenario().tables, top=3)
    assert read_signatures()
    for name, descriptions in read_signatures():
        assert tuple(map(deserialize_type, descriptions)) in resolve_name(name).overloads, name


def test_worker_compiles_the_end_of_the_list(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", WORKER_SCRIPT]
    assert subprocess.check_output(command, cwd=PACKAGE_DIRECTORY.parent, env=environment, timeout=120).strip() == b"1"
