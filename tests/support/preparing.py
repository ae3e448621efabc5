"""Reads models and requests through the public interface, with no worker."""

from sdnet import Events, Options, Pipeline
from sdnet.context import Context


def first_task(pipeline=None, **options):
    """The task of the first picture that these options ask for."""
    if pipeline is None:
        with Pipeline(discover=False) as own:
            return first_task(own, **options)
    return pipeline.prepare(Options(**options)).tasks[0]


def reporting_to(callback):
    """Inside this context, slow work on files calls `callback(task, done, total)`."""
    events = Events()
    events.reading = callback
    return Context(events).active()
