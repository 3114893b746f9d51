"""A ring buffer of simulated examples in device memory, which worker processes keep refilling."""

import concurrent.futures
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from experiments.bundle.workers import Workers, allocate_shared
from jaxsure import compiler, devices

# Each worker has this many chunks queued, so that it never waits for the training loop.
_CHUNKS_PER_WORKER = 6


class Pool[Example](NamedTuple):
    """Examples along the first axis, and the number that were ever written."""

    examples: Example
    written_count: jax.Array


def sample_pool[Example](key: jax.Array, pool: Pool[Example]) -> Example:
    capacity = len(jax.tree.leaves(pool.examples)[0])
    index = jax.random.randint(key, (), 0, jnp.minimum(pool.written_count, capacity))
    return jax.tree.map(lambda array: array[index], pool.examples)


class PoolWriter[Example]:
    """Runs `simulate` in `worker_count` processes, and copies finished chunks to a `Pool`.

    Training never waits for the workers, so the order of examples depends on timing. Their seeds
    are drawn from the operating system, so that a resumed run does not repeat its examples.
    """

    def __init__(
        self, simulate: Callable[[Generator], Example], worker_count: int, chunk_size: int
    ) -> None:
        self._simulate, self._chunk_size = simulate, chunk_size
        example = simulate(np.random.default_rng(0))
        self._chunks = [
            jax.tree.map(lambda x: allocate_shared((chunk_size, *x.shape), x.dtype), example)
            for _ in range(_CHUNKS_PER_WORKER * worker_count)
        ]
        self._workers = Workers(self._fill_chunk, worker_count)
        self._jobs = {self._workers.submit_call(i): i for i in range(len(self._chunks))}
        self._write_chunk = compiler.jit(_write_chunk, donate_argnums=0)

    def create_pool(self, capacity: int, initial_count: int) -> Pool[Example]:
        """Waits for `initial_count` examples. `capacity` is rounded down to whole chunks."""
        capacity = max(capacity // self._chunk_size, 1) * self._chunk_size
        empty = jax.tree.map(
            lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), self._chunks[0]
        )
        pool = devices.replicate_tree(Pool(empty, jnp.zeros((), jnp.int32)))
        while pool.written_count < initial_count:
            concurrent.futures.wait(self._jobs, return_when=concurrent.futures.FIRST_COMPLETED)
            pool = self.update_pool(pool, 1)
        return pool

    def update_pool(self, pool: Pool[Example], max_chunks: int) -> Pool[Example]:
        """Overwrites the oldest examples with finished chunks. It donates `pool`."""
        for job in [job for job in self._jobs if job.done()][:max_chunks]:
            job.result()
            index = self._jobs.pop(job)
            pool = self._write_chunk(pool, jax.tree.map(np.array, self._chunks[index]))
            self._jobs[self._workers.submit_call(index)] = index
        return pool

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _fill_chunk(self, index: int) -> None:
        rng, arrays = np.random.default_rng(), jax.tree.leaves(self._chunks[index])
        for row, example in enumerate(map(self._simulate, itertools.repeat(rng, self._chunk_size))):
            for array, field in zip(arrays, jax.tree.leaves(example), strict=True):
                array[row] = field


def _write_chunk[Example](pool: Pool[Example], chunk: Example) -> Pool[Example]:
    def write(array: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, pool.written_count % len(array), 0)

    row_count = len(jax.tree.leaves(chunk)[0])
    return Pool(jax.tree.map(write, pool.examples, chunk), pool.written_count + row_count)
