from contextlib import closing

from nbdist.net.loop import BUG_NOTICE, Loop


def test_a_bug_is_reported_once_and_the_loop_goes_on(caplog):
    reports = []

    def report_badly(text):
        reports.append(text)
        raise OSError("the reporter is broken too")

    with closing(Loop()) as loop:
        loop.on_bug = report_badly
        for _ in range(3):
            loop.post(lambda: 1 / 0)
        loop.post(lambda: loop.post(lambda: loop.post(loop.stop)))
        loop.run()

    first, second = reports
    assert first.startswith(BUG_NOTICE)
    assert "ZeroDivisionError" in first
    assert "the reporter is broken too" in second
    assert caplog.messages == reports
