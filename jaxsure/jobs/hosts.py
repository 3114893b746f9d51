"""Connecting the hosts of a job through JAX's distributed runtime."""

import dataclasses
import logging
import math
import os
import sys
import threading
from collections.abc import Mapping

from jaxsure.errors import JaxsureError, require_count, require_positive

# The job fails if a host sends no heartbeat for this long.
_HEARTBEAT_TIMEOUT_SECONDS = 20
# JAX's timeout aborts with a native stack trace, so it is set to expire this long after ours.
_NATIVE_TIMEOUT_MARGIN_SECONDS = 30
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HostConfig:
    """How a process finds the others. Without an address, JAX discovers a Slurm or TPU job.

    Attributes:
      coordinator: "HOST:PORT" of process 0.
      processes: The process count.
      process_id: The index of this process, from 0.
      join_seconds: The timeout for all processes to connect.
    """

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None
    join_seconds: float = 60.0

    def __post_init__(self) -> None:
        require_positive("join_seconds", self.join_seconds)
        if (self.coordinator, self.processes, self.process_id) == (None, None, None):
            return
        port = (self.coordinator or "").rpartition(":")[2]
        if self.processes is None or self.process_id is None or not port.isdecimal():
            raise JaxsureError(
                "coordinator=HOST:PORT, processes and process_id must be given together, not "
                f"{self.coordinator}, {self.processes} and {self.process_id}"
            )
        require_count("process_id", self.process_id, minimum=0)
        require_count("processes", self.processes, minimum=self.process_id + 1)


def join_hosts(config: HostConfig) -> None:
    """Connects to the other processes. On timeout, it logs an error and ends this process."""
    import jax  # The command line imports this module before it needs JAX.

    def abort_on_timeout() -> None:
        _logger.error(
            "not all processes connected to %s within join_seconds=%g",
            config.coordinator or "the coordinator",
            config.join_seconds,
        )
        os._exit(1)

    # The preemption service would intercept SIGTERM and wait for the program to poll for it.
    jax.config.update("jax_enable_preemption_service", False)
    bind_address, detection_method = None, None
    if config.coordinator:
        # Otherwise JAX listens on every interface, and queries a cloud's metadata server.
        bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", config.coordinator)
        detection_method = "deactivate"
    timer = threading.Timer(config.join_seconds, abort_on_timeout)
    timer.start()
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.processes,
            config.process_id,
            local_device_ids=get_slurm_device_ids(os.environ),
            cluster_detection_method=detection_method,
            initialization_timeout=int(config.join_seconds) + _NATIVE_TIMEOUT_MARGIN_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=bind_address,
        )
    except (ValueError, RuntimeError) as error:
        raise JaxsureError(f"cannot join the other hosts: {error}") from error
    finally:
        timer.cancel()


def abort_if_distributed(status: int) -> None:
    """Ends a process of a multi-host job immediately, as JAX's exit hook waits five minutes."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)


def get_slurm_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this Slurm task's share of the visible GPUs, of which JAX would assign it only one.

    Returns None outside Slurm, and if JAX_LOCAL_DEVICE_IDS is set.
    """
    visible_ids = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if (
        not visible_ids
        or "SLURM_STEP_NUM_NODES" not in environment
        or "JAX_LOCAL_DEVICE_IDS" in environment
    ):
        return None
    device_count = len(visible_ids.split(","))
    node_count = int(environment["SLURM_STEP_NUM_NODES"])
    tasks_per_node = math.ceil(int(environment["SLURM_NTASKS"]) / node_count)
    if "SLURM_GPUS_PER_TASK" in environment or device_count < tasks_per_node:
        return list(range(device_count))  # Slurm has already restricted the visible devices.
    devices_per_task = device_count // tasks_per_node
    first_id = int(environment["SLURM_LOCALID"]) * devices_per_task
    return list(range(first_id, first_id + devices_per_task))
