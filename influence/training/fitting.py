"""The training pipeline: which stages a run needs, what each depends on, and which may overlap."""

from dataclasses import replace
from functools import partial

from influence.models.base import Model
from influence.models.inputs import InputBuilder, InputType
from influence.models.registry import create_model, get_no_graph_options
from influence.options import Options
from influence.persistence.run import Run
from influence.tasks.base import Task
from influence.training import stages
from influence.training.checkpoints import CheckpointStore
from influence.training.examples import ExampleBuilder, HistoryFeatureCache, get_input_type, require_training_memory
from influence.training.manifest import build_manifest
from influence.training.scheduler import Scheduler
from influence.training.stage_cache import StageCache
from influence.validation.table_compatibility import build_training_sample


class Fitter:
    """Trains models on one task. They share its features, its size model and the reference model, `no-graph`.

    Args:
        task: The tables and labeled instances.
        device: The torch device to train on.
        checkpoints: Stores finished stages, and identifies the torchrun workers. By default nothing is stored.
    """

    def __init__(self, task: Task, device: str = "cpu", checkpoints: CheckpointStore | None = None) -> None:
        self.task = task
        self.device = device
        self.checkpoints = checkpoints or CheckpointStore()
        self._has_reference = task.allows_history and task.tables is not None and task.tables.has_graph
        self._feature_cache = HistoryFeatureCache(task)
        self._stage_cache = StageCache(task, device, self.checkpoints)

    def train_run(self, options: Options, refit: bool = True, evaluate: bool = True, with_lists: bool = True) -> Run:
        """Fit a model, evaluate it on the test split, and refit it on all splits.

        Args:
            options: The model's name and hyperparameters.
            refit: Whether to refit. Without it, and under the `paper` protocol, the run keeps the evaluated model.
            tested: Whether to evaluate. Without it, the run's `evaluation` is empty.
            with_lists: Whether the evaluation includes top-k lists.

        Returns:
            The trained run, which is not saved.

        Raises:
            InputError: If the model does not suit the task, its inputs do not fit in memory, or training diverges.
        """
        input_type = get_input_type(self.task, create_model(options))
        examples = ExampleBuilder(self.task, self.create_input_builder(options, input_type), self._feature_cache)
        if input_type is InputType.HISTORY:
            self._feature_cache.include_graph_features = True
        refit = refit and self.task.allows_history
        # The steps of a tabular model are too short to parallelize well, so its stages overlap instead.
        overlap = input_type is InputType.HISTORY and self.device == "cpu" and self.checkpoints.cluster.world_size == 1

        with Scheduler(split_threads=overlap) as scheduler:
            self._add_training_stages(scheduler, examples, input_type, refit, overlap)
            run = self._assemble_run(scheduler, examples.input_builder)
            if evaluate:
                run_evaluation = partial(stages.evaluate_fitted_run, examples, run, with_lists)
                background = refit and not self._competes_with_refit(run.main_model.model)
                scheduler.add_stage("evaluate", run_evaluation, background=background, use_all_threads=True)
            if refit:
                refitted = scheduler.get_result("refit")
                run = replace(run, main_model=refitted.calibrated_model)
                if self._has_reference:
                    run = replace(run, no_graph_model=scheduler.get_result("refit reference").calibrated_model)
            return replace(run, evaluation=scheduler.get_result("evaluate") if evaluate else {})

    def create_input_builder(self, options: Options, input_type: InputType) -> InputBuilder:
        """Create the input builder of a run, with node features if the model reads ego networks.

        Args:
            options: The run's options.
            input_type: The type of input that the model receives.

        Returns:
            The builder that training and prediction both use.

        Raises:
            InputError: If the inputs of the task's instances do not fit in memory.
        """
        require_training_memory(self.task, input_type, options.ego_size)
        node_features = self._stage_cache.get_node_features() if input_type.uses_ego_networks else None
        return InputBuilder(options, self.task.feature_plan, node_features)

    def _add_training_stages(
        self, scheduler: Scheduler, examples: ExampleBuilder, input_type: InputType, refit: bool, overlap: bool
    ) -> None:
        """Declare the stages that train. With `overlap`, all but the main model's run in the background."""
        options = examples.input_builder.options
        fit_model = partial(self._stage_cache.get_fitted_model, examples)
        refit_model = partial(self._stage_cache.get_refitted_model, examples)
        needs_reference = input_type is InputType.EGOS_AND_HISTORY

        scheduler.add_stage("fit sizes", self._stage_cache.get_size_model, background=overlap)
        if overlap:  # Build the shared features with all threads, before the stages that read them start.
            self._feature_cache.get_or_build(examples.input_builder, input_type)
        if self._has_reference:
            scheduler.add_stage("fit reference", partial(fit_model, get_no_graph_options(options)), background=overlap)
        scheduler.add_stage("fit", partial(fit_model, options), ["fit reference"] if needs_reference else [])
        if refit and self._has_reference:
            scheduler.add_stage("refit reference", refit_model, ["fit reference"], background=overlap)
        if refit:
            scheduler.add_stage("refit", refit_model, ["fit", "refit reference"] if needs_reference else ["fit"])

    def _assemble_run(self, scheduler: Scheduler, input_builder: InputBuilder) -> Run:
        """Collect the results of the fit stages into a run that is neither evaluated nor refitted."""
        task = self.task
        fitted = scheduler.get_result("fit")
        manifest = build_manifest(task, input_builder.options, fitted.learning_curve)
        reference = scheduler.get_result("fit reference").calibrated_model if self._has_reference else None
        size_model = scheduler.get_result("fit sizes")
        run = Run(
            input_builder,
            fitted.calibrated_model,
            reference,
            fitted.threshold,
            manifest,
            evaluation={},
            cascade_size_model=size_model,
        )
        if task.tables is None:
            return run
        return replace(
            run,
            time_encoding=task.tables.time_encoding,
            end_time=task.end_time,
            training_sample=build_training_sample(task.tables),
        )

    def _competes_with_refit(self, model: Model) -> bool:
        """Return whether scoring `model` would compete with its refit for the GPU or for torch's thread pool."""
        network = getattr(model, "network", None)
        return self.device != "cpu" or (network is not None and not getattr(network, "fused", False))
