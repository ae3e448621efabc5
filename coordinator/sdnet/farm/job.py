from sdnet.jobs import Job as Job  # noqa: F401 MOVED


def parts_of(request):  # type: ignore  # MOVED
    return request.tasks
