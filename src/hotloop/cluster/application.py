"""The replicas as an application of Ray Serve: deploys it, watches it and removes it."""

import logging
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from hotloop.cluster.options import ClusterOptions
from hotloop.cluster.placement import Nodes, Share
from hotloop.cluster.replica import Replica
from hotloop.cluster.serve_hook import ServeRouter
from hotloop.cluster.wire import CAUSE_BEGINS, CAUSE_ENDS, Setup
from hotloop.core.errors import HotloopError, brief, reason
from hotloop.core.logging import notice

RAY_ERRORS = RayError, RayServeException
_RETIRE_SECONDS = 300  # for a spare replica to finish its requests
_NOTICE_SECONDS = 30
_CAUSE = re.compile(f"{re.escape(CAUSE_BEGINS)}(.*){re.escape(CAUSE_ENDS)}")
_REPLICA_SETTINGS = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # a replica never blocks, and each hop costs time
    "RAY_USAGE_STATS_ENABLED": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


class State(NamedTuple):
    running: int
    failure: str | None  # why a replica could not start
    remark: str  # Ray's


def connect(address: str) -> None:
    for name in "ray", "ray.serve":  # they would repeat, with tracebacks, what the front door says in a line
        logging.getLogger(name).disabled = True
    warnings.filterwarnings("ignore", module=r"ray\b")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (*RAY_ERRORS, ConnectionError, RuntimeError, ValueError) as error:
        remedy = "this machine must be one of its nodes, with the same Ray, Python and token"
        cause = reason(error).partition(". ")[0]  # Ray's own advice is for its own commands
        raise HotloopError(f"cannot join the Ray at {brief(address)}: {cause}; {remedy}") from error


def free_resources() -> Nodes:
    return list(available_resources_per_node().values())  # type: ignore[no-untyped-call]


def deploy(name: str, setup: Setup, share: Share, cluster: ClusterOptions) -> None:
    """Returns before the replicas are ready."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        scaling = AutoscalingConfig(
            min_replicas=cluster.least,
            max_replicas=cluster.most,
            target_ongoing_requests=cluster.target_requests,
            metrics_interval_s=1,
            look_back_period_s=5,
            upscale_delay_s=3,
            downscale_delay_s=cluster.scale_down_seconds,
        )
    size: dict[str, Any] = (
        {"autoscaling_config": scaling} if cluster.most > cluster.least else {"num_replicas": cluster.least}
    )
    deployment = serve.deployment(
        Replica,
        ray_actor_options={
            "num_cpus": share.cpus,
            "num_gpus": share.gpus,
            "runtime_env": {"env_vars": _REPLICA_SETTINGS},
        },
        max_ongoing_requests=1 << 24,  # each replica has its own queue, and refuses what does not fit
        request_router_config=RequestRouterConfig(request_router_class=ServeRouter),  # type: ignore[arg-type]
        health_check_period_s=1,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_RETIRE_SECONDS,
        logging_config={"enable_access_log": False},
        **size,
    )
    serve.start(proxy_location="Disabled")  # a Serve that already runs stays as it is
    serve.run_many([serve.RunTarget(deployment.bind(setup), name, None)], wait_for_applications_running=False)


def handle_of(name: str) -> DeploymentHandle[Any]:
    return serve.get_deployment_handle(Replica.__name__, name, _check_exists=False)


def state_of(name: str) -> State | None:
    """None if the application is gone."""
    application = serve.status().applications.get(name)
    if not application or application.status == "DELETING":
        return None
    if not (deployment := application.deployments.get(Replica.__name__)):
        return State(0, None, application.message)
    failure, message = None, deployment.message
    if found := _CAUSE.search(message):
        failure = found[1]
    elif "failed to start" in message:
        failure = f"a replica could not start: {message.strip().splitlines()[-1][:300]}"
    running = sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")
    return State(running, failure, message)


def wait_until_running(name: str, count: int, logs: str, check_ray: Callable[[], None]) -> None:
    told = time.monotonic()
    while True:
        check_ray()
        if not (state := state_of(name)):
            raise HotloopError(f"the application {name} was removed from Ray Serve")
        if state.failure:
            raise HotloopError(state.failure)
        if state.running >= count:
            return
        if time.monotonic() - told > _NOTICE_SECONDS:
            told, unplaced = time.monotonic(), "to be scheduled" in state.remark
            why = "the others wait for resources that something else has taken" if unplaced else f"see {logs}"
            notice(f"{state.running} of {count} replicas have loaded the model; {why}")
        time.sleep(0.1)


def remove(name: str) -> None:
    """Serve itself stays, since others may have begun to use it."""
    with suppress(TimeoutError, *RAY_ERRORS):
        serve.delete(name)
