"""The loop that trains every network: shuffled batches, averaged weights, early stopping and checkpoints."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import numpy as np

from influence.errors import OptionError
from influence.models.base import BatchBuilder, Examples, State, TrainingDefaults, extract_state, flatten_states
from influence.models.learner import Learner, TrainingStep
from influence.options import Options
from influence.runtime import track_progress
from influence.training.checkpoints import CheckpointStore, defer_sigterm

logger = logging.getLogger("influence")

SEED_MULTIPLIER = 2654435761  # Knuth's multiplicative hash, which spreads consecutive step numbers over the seeds.


class TrainingLoop:
    """The implementation of `Trainer`. Every step has its own seed, so a resumed fit equals an uninterrupted one.

    Except with Adagrad, the weights that are validated and returned are an exponential moving average over about one
    epoch. That replaces learning rate decay, which needs the number of steps in advance. Workers split each batch.

    Args:
        options: The job's options.
        name: The training stage, for logs and checkpoint names.
        checkpoints: Where the state is saved after each epoch and on SIGTERM.
    """

    def __init__(self, options: Options, name: str, checkpoints: CheckpointStore) -> None:
        self.options = options
        self.name = name
        self.checkpoints = checkpoints
        self.cluster = checkpoints.cluster
        self.learning_curve: list[list[float]] = []  # the training and validation loss of each finished epoch
        self.step = 0  # within the current epoch
        # The current epoch's weighted loss. On a GPU it is a tensor, so that steps do not synchronize with the host.
        self.loss_sum: Any = 0.0

    def fit_network(
        self,
        build_network: Callable[[], Any],
        build_batch: BatchBuilder,
        defaults: TrainingDefaults,
        train: Examples,
        stopping_rule: Examples | int,
    ) -> tuple[Any, int]:
        """See `Trainer.fit_network`. Raises `OptionError` if the network has no parameters or diverges."""
        # Importing torch takes seconds, and the default model does not need it.
        from influence.models.network import use_torch_threads
        from influence.models.neural import set_weights
        from influence.training.torch_learner import TorchLearner

        settings = self._apply_options(defaults)
        learner = TorchLearner(build_network, build_batch, self.options, settings)
        if settings.capturable and learner.device.type == "cuda":
            rows = np.arange(min(settings.batch_size, len(train.label)))[:: self.cluster.world_size]
            learner.capture_step(train.inputs, rows, self.options.seed)
        with use_torch_threads(learner.network, learner.device):
            weights, epoch_count = self.fit_learner(lambda *_: learner, settings, train, stopping_rule)
        return set_weights(learner.averaged_network, weights), epoch_count

    def fit_learner(
        self,
        build_learner: Callable[[Options, TrainingDefaults], Learner],
        defaults: TrainingDefaults,
        train: Examples,
        stopping_rule: Examples | int,
    ) -> tuple[State, int]:
        """See `Trainer.fit_learner`. Raises `OptionError` if the network diverges."""
        checkpoint_name = f"{self.name} epoch"
        self.settings = self._apply_options(defaults)
        self.step = 0
        self.loss_sum = 0.0
        self.learning_curve = []
        with defer_sigterm() as terminated:
            learner = build_learner(self.options, self.settings)
            self.best_weights = learner.get_weights()
            saved_state = self.checkpoints.load_state(checkpoint_name)
            if saved_state:
                self._load_state(learner, saved_state)
                logger.info("%s: resuming at epoch %d, step %d", self.name, len(self.learning_curve) + 1, self.step)
            try:
                while not self._should_stop(stopping_rule) and not terminated.is_set():
                    self._train_epoch(learner, train, stopping_rule, terminated)
                    self.checkpoints.save_state(checkpoint_name, self._get_state(learner))
            except CancelledError:  # This is a background stage, and the main stage has stopped.
                self.checkpoints.save_state(checkpoint_name, self._get_state(learner))
                raise
        if not isinstance(stopping_rule, Examples):
            return self.best_weights, stopping_rule
        return self.best_weights, self._find_best_epoch()

    def _apply_options(self, defaults: TrainingDefaults) -> TrainingDefaults:
        """Return `defaults` with the hyperparameters that the options set."""
        options = self.options
        return replace(
            defaults,
            batch_size=options.batch_size or defaults.batch_size,
            learning_rate=options.learning_rate or defaults.learning_rate,
            weight_decay=defaults.weight_decay if options.weight_decay is None else options.weight_decay,
        )

    def _train_epoch(
        self, learner: Learner, train: Examples, stopping_rule: Examples | int, terminated: threading.Event
    ) -> None:
        """Run the remaining steps of the current epoch. Return early, leaving it unfinished, if `terminated` is set."""
        start_time = time.perf_counter()
        epoch = len(self.learning_curve)
        batch_size = self.settings.batch_size
        steps_per_epoch = math.ceil(len(train.label) / batch_size)
        order = np.arange(len(train.label))
        if self.options.recipe != "paper":  # The authors use the same batches in every epoch.
            np.random.default_rng([self.options.seed, epoch]).shuffle(order)
        for step in track_progress(range(self.step, steps_per_epoch), f"{self.name}, epoch {epoch + 1}"):
            if terminated.is_set():
                return
            rows = order[step * batch_size : (step + 1) * batch_size]
            self._train_step(learner, train, rows, epoch * steps_per_epoch + step, steps_per_epoch)
        self.loss_sum = float(self.loss_sum)
        self._finish_epoch(learner, train, stopping_rule, time.perf_counter() - start_time)

    def _train_step(
        self, learner: Learner, train: Examples, rows: np.ndarray, global_step: int, steps_per_epoch: int
    ) -> None:
        worker_step = global_step * self.cluster.world_size + self.cluster.rank
        seed = (self.options.seed << 32) + worker_step * SEED_MULTIPLIER + self.options.seed
        worker_rows = rows[self.cluster.rank :: self.cluster.world_size]
        batch_weight = train.weight[rows].sum()
        targets = (train.label[worker_rows], train.weight[worker_rows] / batch_weight, train.offset[worker_rows])
        # The first steps get more weight, so that the average soon forgets the initialization.
        average_fraction = max(1 / steps_per_epoch, 4 / (global_step + 4))
        step = TrainingStep(train.inputs, worker_rows, targets, seed % 2**63, average_fraction)
        self.loss_sum = self.loss_sum + learner.train_step(step, self.cluster) * float(batch_weight)
        self.step += 1

    def _finish_epoch(self, learner: Learner, train: Examples, stopping_rule: Examples | int, seconds: float) -> None:
        """Record the epoch's losses, and store the weights if they are the best so far."""
        epoch = len(self.learning_curve) + 1
        valid = stopping_rule if isinstance(stopping_rule, Examples) else None
        losses = np.array([self.loss_sum / train.weight.sum(), math.nan], np.float64)
        if not np.isfinite(losses[0]):
            raise OptionError(f"{self.name} diverged in epoch {epoch}: give a lower `learning_rate`")
        if valid is not None:
            losses[1] = valid.compute_loss(learner.compute_logits(valid.inputs))
        self.cluster.all_reduce_sum(losses)  # All workers need the same values, so that they stop together.
        train_loss, valid_loss = (losses / self.cluster.world_size).tolist()
        self.learning_curve.append([train_loss, valid_loss])
        self.step = 0
        self.loss_sum = 0.0
        if valid is None or self._find_best_epoch() == epoch:
            self.best_weights = learner.get_weights()
        valid_text = "" if valid is None else f", validation {valid_loss:.4f}"
        throughput = len(train.label) / seconds
        logger.debug("%s epoch %d: loss %.4f%s, %.0f instances/s", self.name, epoch, train_loss, valid_text, throughput)

    def _find_best_epoch(self) -> int:
        """Return the last epoch, from 1, that lowered the validation loss by the fraction `min_improvement`.

        Without early stopping, that is the last epoch.
        """
        best_index = 0
        min_decrease = self.settings.min_improvement
        for index, (_, loss) in enumerate(self.learning_curve):
            if not self.options.patience or loss < self.learning_curve[best_index][1] * (1 - min_decrease):
                best_index = index
        return best_index + 1

    def _should_stop(self, stopping_rule: Examples | int) -> bool:
        epoch_count = len(self.learning_curve)
        if not isinstance(stopping_rule, Examples):
            return epoch_count >= stopping_rule
        epochs_without_progress = epoch_count - self._find_best_epoch()
        return epoch_count >= self.options.epochs or 0 < self.options.patience <= epochs_without_progress

    def _get_state(self, learner: Learner) -> State:
        progress = {
            "step": np.array(self.step),
            "loss": np.array(float(self.loss_sum)),
            "curve": np.array(self.learning_curve),
        }
        return progress | learner.get_state() | flatten_states(best=self.best_weights)

    def _load_state(self, learner: Learner, state: State) -> None:
        self.step = int(state["step"])
        self.loss_sum = float(state["loss"])
        self.learning_curve = state["curve"].tolist()
        self.best_weights = extract_state(state, "best")
        learner.load_state(state)
