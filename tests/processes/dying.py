"""examples/many_hosts.py, whose last process is killed within a later round of its third step."""

import os
import signal

import jax
import many_hosts

from jax_megamoe.moe.exchange.all_to_all import AllToAll

sent, batch_of = AllToAll._sent, many_hosts.batch_of
steps_begun = []


def counted_batch_of(text, step):
    steps_begun.append(step)
    return batch_of(text, step)


def die_in_a_later_round(start, ids):
    if len(steps_begun) == 3 and start > 0 and jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return ids


def sent_unless_dead(hop, work, queues, start):
    """The round's tokens have arrived by then, and the others will wait for their sums."""
    work = sent(hop, work, queues, start)
    ids = work.operands.tokens.ids
    shape = jax.ShapeDtypeStruct(ids.shape, ids.dtype)
    ids = ids | jax.pure_callback(die_in_a_later_round, shape, start, ids)
    return work.on(work.operands.tokens._replace(ids=ids), work.dy)


AllToAll._sent, many_hosts.batch_of = sent_unless_dead, counted_batch_of
many_hosts.main()
