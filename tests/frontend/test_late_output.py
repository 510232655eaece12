from nbdist.frontend.late_output import as_one
from nbdist.output.merge import Bundle


def test_late_text_stays_plain():
    assert as_one([Bundle.of_text("a"), Bundle.of_text("b")]) == Bundle.of_text("a\nb")


def test_a_late_picture_shares_one_display_with_text_that_stays_text():
    picture = Bundle({"text/plain": "a figure", "image/png": "AAAA"}, {})

    joined = as_one([Bundle.of_text("\x1b[31m<b>"), picture])

    before, _, after = joined.data["text/html"].partition("&lt;b&gt;")
    assert "\x1b" not in before
    assert '<img src="data:image/png;base64,AAAA">' in after
    assert joined.text.endswith("\na figure")
