"""The `compile` command."""

from typing import Any

import influence
from influence.cli.application import print_result, register_command
from influence.cli.flags import THREAD_FLAGS


@register_command("compile", THREAD_FLAGS)
def fill_kernel_cache(**flags: Any) -> None:
    """Compile every kernel into the cache, as when building a container image."""
    print_result(f"compiled kernels are in {influence.compile_kernels(**flags)}")
