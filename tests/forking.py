import multiprocessing


def succeeds(work):
    """In a forked child, which is ended if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    child.join()
    assert child.exitcode == 0
