"""The flow that `sortline retrain` runs. It is yours to edit."""

from prefect import flow

from sortline.project import tasks


@flow(name="retrain", on_failure=[tasks.announce_failure], on_crashed=[tasks.announce_failure])
def retrain(scheduled: bool = False) -> dict[str, object]:
    """Bring the pipeline up to date. DVC decides what must rerun, and `register` whether to promote."""
    with tasks.only_run() as champion_before:
        if scheduled:
            tasks.require_committed_settings()
        tasks.run_stage("scan", scheduled)
        tasks.track_photos(commit_them=scheduled)
        stages = tasks.stages_to_run()
        for stage in stages:
            tasks.run_stage(stage, scheduled)
        if scheduled:
            tasks.commit_and_push()
        summary = tasks.summarise(stages, champion_before, tasks.check_drift())
        if summary["promoted"]:
            tasks.call_webhook("promoted", summary, return_state=True)  # a deaf listener fails no run
        return summary
