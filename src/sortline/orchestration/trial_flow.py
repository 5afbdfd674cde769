"""The Prefect flow of `sortline compare`, which runs the trials locally or on a Ray cluster."""

from collections.abc import Sequence

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from sortline.errors import SortlineError
from sortline.orchestration.trials import Trial, run_trial
from sortline.system.logs import configure_logging, hide_tracebacks


@task(name="trial", cache_policy=NO_CACHE)
def train_trial(trial: Trial) -> None:
    configure_logging()  # a Ray worker is a separate process
    run_trial(trial)


@flow(name="compare", validate_parameters=False)
def run_trials(trials: Sequence[Trial], on_cluster: bool) -> None:
    hide_tracebacks()
    tasks_and_trials = [
        (train_trial.with_options(task_run_name=trial.name.replace("{", "(").replace("}", ")")), trial)
        for trial in trials
    ]
    if on_cluster:
        for future in [trial_task.submit(trial) for trial_task, trial in tasks_and_trials]:
            future.result()
    else:
        for trial_task, trial in tasks_and_trials:  # sequentially, because each trial uses every core
            trial_task(trial)


def run_on_ray(trials: Sequence[Trial], address: str, cpus_per_trial: int) -> None:
    try:
        from prefect_ray import RayTaskRunner
        from prefect_ray.context import remote_options
    except ImportError:
        raise SortlineError("--ray needs prefect-ray. Install Sortline with its `ray` extra.") from None
    # Ray retries the trial of a lost worker on another worker.
    with remote_options(num_cpus=cpus_per_trial, max_retries=5):
        run_trials.with_options(task_runner=RayTaskRunner(address))(trials, on_cluster=True)
