"""Puts the driver's parts together on a running Ray, and takes them apart again."""

import asyncio
from typing import Any

import ray

from actors.classes import ActorClasses
from actors.placement import RoleContext, RoleError
from actors.worker import SetupError, WorkerEnvironment
from cluster.console import Console
from cluster.data.curriculum import Curriculum
from cluster.data.prompt_context import PromptContext
from cluster.errors import RunError, UsageError
from cluster.runs import provenance
from cluster.runs.ancestors import write_ancestors
from cluster.runs.reports import write_best_kernels, write_reward_curve
from cluster.runs.run_dir import RunDirectory, write_json
from cluster.runs.tracking import Tracker
from cluster.stopping import Stop, StoppedError
from cluster.train.driver import Driver
from cluster.train.episode_runner import EpisodeRunner
from cluster.train.evaluation import Evaluator
from cluster.train.judge_client import JudgeClient
from cluster.train.learner_client import LearnerClient
from cluster.train.monitor import Monitor
from cluster.train.novelty import Novelty
from cluster.train.operator_tasks import OperatorTasks
from cluster.train.recipe import Recipe
from cluster.train.recorder import Recorder
from cluster.train.roles import RoleResources, Roles
from cluster.train.system_metrics import record_system_metrics
from configs.schema import Config
from reward.archive import Archive


async def drive(
    config: Config,
    run: RunDirectory,
    curriculum: Curriculum,
    *,
    archive: Archive,
    console: Console,
    tracker: Tracker,
    stop: Stop,
    environment: dict[str, str],
    embedded: bool,
    facts: dict[str, Any],
    classes: ActorClasses,
) -> str:
    """Returns `finished` or `stopped`."""
    context = RoleContext(WorkerEnvironment(run.logs, environment), config.cluster, console.warn, console.fault)
    needs = RoleResources.of(config, embedded=embedded)
    roles = Roles(config, context, needs, classes, curriculum.replay, run.manifest().get("card"))
    judge = JudgeClient(roles, archive, console.fault)
    runner = EpisodeRunner(roles, judge, config.rollout.turns, console.fault, config.cluster.share_gpu)
    prompt_context, learner = PromptContext(config, curriculum, archive), LearnerClient(config, run, roles, console)
    recipe = Recipe(
        config=config,
        run=run,
        curriculum=curriculum,
        runner=runner,
        learner=learner,
        operators=OperatorTasks(config, run, curriculum.general, prompt_context, runner, console),
        evaluator=Evaluator(config, run, curriculum, runner, archive, console, prompt_context),
        novelty=Novelty(config, run, curriculum, archive, roles),
        console=console,
    )
    recorder = Recorder(config, run, roles, judge, console)
    driver = Driver(config, recipe, roles, runner, prompt_context, learner, recorder, console, stop)

    async def note_hardware() -> None:
        card = (await asyncio.shield(roles.card)).name
        write_json(run.manifest_file, run.manifest() | {"card": card})
        totals = ray.cluster_resources()
        nodes = sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
        cluster = f"{nodes} nodes, {totals.get('CPU', 0):g} CPUs, {totals.get('GPU', 0):g} GPUs"
        hardware = {"hardware.card": card, "hardware.ray": "embedded" if embedded else cluster}
        tracker.tags = provenance.record(run, tracker.tags | hardware)
        await asyncio.Future()

    # All but the first run for ever, so whichever task ends first decides how the run ends. None fails unseen.
    work = [driver.run(), Monitor(driver, run, facts).run(), note_hardware(), record_system_metrics(run)]
    work += [pool.supervise() for pool in roles.pools.values()]
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
        state = "finished"
    except StoppedError:
        state = "stopped"
    except SetupError as error:
        raise UsageError(str(error)) from None
    except RoleError as error:
        raise RunError(str(error)) from None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        try:
            judge.close()
        finally:
            await roles.close()
    if roles.card.done():
        recorder.write_tables()
        write_best_kernels(run, archive)
        write_ancestors(run, archive)
        write_reward_curve(run, roles.card.result().name)
    return state
