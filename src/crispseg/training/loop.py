"""The training loop. It runs any job on one or more processes, and can resume at any step."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, gather_object, send_to_device
from torch.utils.tensorboard import SummaryWriter

from crispseg.training.checkpoint import RunState, read_run_state, restore_checkpoint, write_checkpoint
from crispseg.training.job import TrainingJob
from crispseg.training.optimizers import compute_lr_factor, create_optimizer
from crispseg.training.prefetch import prefetch_batches
from crispseg.training.run_directory import LOG_DIRECTORY, LOG_SUFFIX, prepare_run_directory
from crispseg.training.session import TrainingSession
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.parallel import get_cpu_count

_MAX_DEFAULT_WORKERS = 8


def start_or_resume_run(
    session: TrainingSession, create_job: Callable[[], TrainingJob[Any]], resume_signature: dict[str, Any]
) -> None:
    """Start the run in `config.out`, or resume it if it has `resume_signature`. The caller holds the directory lock."""
    directory, accelerator = session.config.out, session.accelerator
    if accelerator.is_main_process:
        prepare_run_directory(directory, RunState(resume_signature, session.step_count), restart=session.restart)
    accelerator.wait_for_everyone()
    state = read_run_state(directory)
    if state is None or len(set(gather_object([state.step]))) > 1:
        raise InputError(f"Every process must see the same out={directory}. Use shared storage.", parameter="out")
    if state.finished:
        session.listener.note(f"The run in {directory} is already finished.")
        return
    if state.step:
        session.listener.note(f"Resuming at step {state.step} of {state.steps}.")
    state.identity |= resume_signature  # Adds the keys that a checkpoint of an earlier release lacks.
    _run_job(create_job(), state)
    accelerator.wait_for_everyone()


def _get_worker_count(session: TrainingSession) -> int:
    if session.config.workers is not None:
        return session.config.workers
    if session.accelerator.device.type == "cpu":
        return 0
    return min(_MAX_DEFAULT_WORKERS, get_cpu_count() // session.accelerator.num_processes)


def _run_job(job: TrainingJob[Any], state: RunState) -> None:
    """Train from `state.step` to the end, and write the checkpoints, the logs, and the best and last models."""
    session = job.session
    config, accelerator, listener = session.config, session.accelerator, session.listener
    optimizer = create_optimizer(job.objective, job.model.network.get_backbone_parameters(), config)
    scaler = torch.amp.GradScaler(accelerator.device.type, enabled=config.precision == "fp16")
    if state.step:
        restore_checkpoint(config.out, job.objective, optimizer)
        if state.scaler:
            scaler.load_state_dict(state.scaler)
    objective = accelerator.prepare_model(job.objective)
    worker_count = _get_worker_count(session) if job.uses_workers else 0
    update_times, checkpoint_time = _create_timer(state), time.monotonic()
    recent_losses = deque[float](maxlen=50)
    with ExitStack() as stack:
        log_writer = None
        if accelerator.is_main_process:
            # purge_step hides the events that a killed run logged after its last checkpoint.
            log_writer = SummaryWriter(
                config.out / LOG_DIRECTORY, purge_step=state.step + 1, filename_suffix=LOG_SUFFIX
            )
            stack.enter_context(log_writer)
        batches = prefetch_batches(job.load_batch, range(state.step, state.steps), worker_count)
        for batch in stack.enter_context(closing(batches)):
            # Reseeding makes dropout a function of the step, like the batch.
            seeds = np.random.SeedSequence([config.seed, 2, state.step, accelerator.process_index])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
            lr_factor = compute_lr_factor(config, state.step, state.steps, len(session.data.training))
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
            loss = objective.train()(send_to_device(batch, accelerator.device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state.step += 1
            update_times()

            mean_loss = accelerator.reduce(loss.detach(), "mean").item()
            if not math.isfinite(mean_loss):
                raise CrispsegError(
                    f"The loss became {mean_loss} at step {state.step}. Restart with a lower lr than {config.lr}."
                )
            scalars = {"train/loss": mean_loss, "train/lr": config.lr * lr_factor}
            recent_losses.append(mean_loss)
            listener.advance("Training", state.step, state.steps)
            is_validation_step = state.finished or state.step % job.validation_interval == 0
            if is_validation_step:
                scalars |= _validate_and_save(job, state)
                score = f", validation {job.metric_title} {100 * state.history[-1][1]:.1f}" if state.history else ""
                listener.note(f"Step {state.step} of {state.steps}: loss {fmean(recent_losses):.3f}{score}")
            if log_writer is None:
                continue
            for name, value in scalars.items():
                log_writer.add_scalar(name, value, state.step)
            # The checkpoint is written last, so a resumed run repeats any write that was interrupted.
            if is_validation_step or time.monotonic() - checkpoint_time >= config.save_every:
                log_writer.flush()
                state.scaler = scaler.state_dict()
                write_checkpoint(config.out, state, job.objective, optimizer)
                checkpoint_time = time.monotonic()


def _create_timer(state: RunState) -> Callable[[], None]:
    """Return a function that updates the wall time and the CPU time in `state`."""
    wall_start, cpu_start = time.monotonic() - state.seconds, time.process_time() - state.cpu_seconds

    def update_times() -> None:
        state.seconds, state.cpu_seconds = time.monotonic() - wall_start, time.process_time() - cpu_start

    return update_times


def _validate_and_save(job: TrainingJob[Any], state: RunState) -> dict[str, float]:
    session, validation = job.session, job.session.data.validation
    job.update_model()
    scalars, directory_names = {}, ["last"]
    job.model.info |= {"step": state.step, "steps": state.steps, "cpu_seconds": round(state.cpu_seconds, 1)}
    if validation is not None:
        broadcast(list(job.objective.buffers()))  # Each process has its own batch normalization statistics.
        scalars = job.validate(validation)
        score = scalars[f"val/{job.metric}"]
        # A tie selects the later model: AP50 saturates at 1 while the boxes are still improving.
        if all(score >= previous_score for _, previous_score in state.history):
            directory_names.append("best")
        state.history.append((state.step, score))
        job.model.info |= {"validation": validation.description, job.metric: score}
    if session.accelerator.is_main_process:
        for name in directory_names:
            job.model.save(session.config.out / name)
    return scalars
