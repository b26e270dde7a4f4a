"""Times calls that take microseconds."""

from ds_rocm_compat.cli import timing


def microseconds(calls, before=None, count=40, rounds=5):
    """The times of one call, or of two that alternate. The slower of the host and the GPU sets each.

    Two are from the round with the median ratio: the host's speed drifts, and their own medians might miss each other.
    """

    def time_of(name):
        if before:
            before(name)
        call = calls[name]

        def repeat():
            for _ in range(count):
                call()

        return timing.seconds(repeat) / count * 1e6

    _warm_up, *timed = ([time_of(name) for name in calls] for _ in range(1 + rounds))
    timed.sort(key=lambda times: (times[0] / times[-1], times[0]))
    return dict(zip(calls, timed[rounds // 2]))
