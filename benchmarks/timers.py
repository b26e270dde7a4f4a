"""Times calls that take microseconds."""

import functools

from ds_rocm_compat.cli import timing


def microseconds(calls, before=None, count=40, rounds=5):
    """Medians of rounds in which the contestants alternate. The slower of the host and the GPU sets each."""

    def one_round(name):
        if before:
            before(name)
        call = calls[name]

        def repeat():
            for _ in range(count):
                call()

        return timing.seconds(repeat) / count

    return {
        name: time * 1000
        for name, time in timing.contest({name: functools.partial(one_round, name) for name in calls}, rounds).items()
    }
