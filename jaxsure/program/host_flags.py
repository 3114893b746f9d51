"""The flags of a job that runs on several hosts."""

from absl import flags

from jaxsure.jobs.hosts import HostConfig
from jaxsure.program.flag_access import get_explicit_flags, reject_flags

_ADDRESS_FLAGS = ("coordinator", "processes", "process_id")
HOST_FLAGS = ("distributed", *_ADDRESS_FLAGS, "join_seconds")


def define_host_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_boolean(
        "distributed", False, "Discover the hosts of a Slurm or TPU job.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0, without discovery.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "processes", None, "With --coordinator: the process count.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "process_id", None, "With --coordinator: this process's index.", flag_values=flag_values
    )
    flags.DEFINE_float(
        "join_seconds",
        HostConfig.join_seconds,
        "The timeout for all hosts to connect.",
        flag_values=flag_values,
    )


def parse_host_config(flag_values: flags.FlagValues) -> HostConfig | None:
    """Returns None for a single-process run."""
    if "distributed" not in flag_values:
        return None
    address = get_explicit_flags(flag_values, _ADDRESS_FLAGS)
    if not (flag_values.distributed or address):
        reject_flags(flag_values, ["join_seconds"], "needs --distributed or --coordinator")
        return None
    return HostConfig(**address, join_seconds=flag_values.join_seconds)
