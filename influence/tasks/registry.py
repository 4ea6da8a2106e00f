"""Task classes by the name of their protocol."""

from influence.data.tables import Tables
from influence.options import Options
from influence.tasks.base import Task
from influence.tasks.forecast import ForecastTask
from influence.tasks.paper import PaperTask

TASK_CLASSES: dict[str, type[Task]] = {"forecast": ForecastTask, "paper": PaperTask}


def build_task(tables: Tables, options: Options) -> Task:
    """Sample and split the instances of `options.protocol`."""
    if options.protocol == "paper":
        tables.require_graph("`protocol='paper'`")
    return TASK_CLASSES[options.protocol].from_tables(tables, options)
